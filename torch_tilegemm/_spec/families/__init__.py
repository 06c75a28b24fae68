"""One module for each kernel family: its keys, its checks, its derived numbers and its config."""

from ..tile import Tile
from .amd import MfmaTile, WmmaTile
from .decoding import DecodingTile
from .fma import FmaTile
from .mma import MmaTile
from .small import SmallTile
from .unaligned import UnalignedTile
from .wgmma import WgmmaTile

_CLASSES: tuple[type[Tile], ...] = (
    FmaTile,
    SmallTile,
    MmaTile,
    UnalignedTile,
    DecodingTile,
    WgmmaTile,
    MfmaTile,
    WmmaTile,
)
FAMILIES = {tile_class.family: tile_class for tile_class in _CLASSES}
