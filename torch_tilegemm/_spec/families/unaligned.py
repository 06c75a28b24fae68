"""The mma.sync kernel that moves elements or pairs, for small products with unaligned rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..distribution import Pattern, require
from ..document import Value
from ..tile import Tile, constants, read_integer

_WAVE_SIZE = 32
_ATOM = (16, 8, 16)
_PADDING = 8  # Elements after each line in shared memory.


@dataclass(frozen=True, kw_only=True)
class UnalignedTile(Tile):
    family = "unaligned"
    parking_bytes = 64  # Behind the stages, for the work item.
    header = "cuda/unaligned_gemm.h"
    keys = ("wave", "stages", "blocks_per_sm")
    allowed_types = ("float16", "bfloat16")
    merit = 0
    loads_chunks = False

    wave: tuple[int, int]

    @classmethod
    def read(cls, entry: Value, patterns: Mapping[str, Pattern]) -> dict[str, Any]:
        return {
            "wave": entry["wave"].integers("mn"),
            "stages": read_integer(entry, "stages", 1, 8),
            "blocks_per_sm": read_integer(entry, "blocks_per_sm", 1, 16),
        }

    def check(self) -> None:
        m, n, k = self.block
        self.require_instructions("mma")
        require(
            all(extent in (16, 32, 64, 128, 256) for extent in self.block),
            "each extent of its block must be a power of two from 16 to 256",
        )
        self.require_multiple("block", "wave", *zip(self.block, self.wave, strict=False))
        self.require_multiple("wave", "atom", *zip(self.wave, _ATOM, strict=False))
        require(
            all(lines * min(length, _WAVE_SIZE) >= self.threads for lines, length in self._copies),
            "some of its threads would have nothing to copy; use larger waves or a deeper block",
        )
        self.require_registers((m * n + m * k + n * k) // self.threads, most=160)
        self.require_parking()

    @property
    def kernel(self) -> str:
        return "UnalignedKernel"

    @property
    def loads_pairs(self) -> bool:
        return self.stages > 1

    @property
    def takes_groups(self) -> bool:
        return False

    @property
    def fused_products(self) -> int:
        return 0

    @property
    def realigns(self) -> bool:
        return True

    @property
    def waves(self) -> tuple[int, int]:
        return self.block[0] // self.wave[0], self.block[1] // self.wave[1]

    @property
    def threads(self) -> int:
        return self.waves[0] * self.waves[1] * _WAVE_SIZE

    @property
    def shared_bytes(self) -> int:
        """For both operands in either order, and later for a float32 result."""
        m, n, k = self.block
        operands = sum(extent * k + max(extent, k) * _PADDING for extent in (m, n))
        return max(self.stages * operands * self.element_bytes, m * (n + _PADDING) * 4)

    @property
    def _copies(self) -> list[tuple[int, int]]:
        """Lines, and accesses in a line. With more than one stage, operands arrive in pairs."""
        width = min(self.stages, 2)
        operands = [(lines, length // width) for _, _, (lines, length) in self.stored_shapes()]
        return [self.block[:2], *operands]

    def members(self) -> list[str]:
        return constants(
            kWavesM=self.waves[0], kWavesN=self.waves[1], kParkingBytes=self.parking_bytes
        )
