"""The mma.sync kernel for a few rows times a 4-bit weight."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..distribution import Pattern, require
from ..document import Value
from ..tile import Tile, constants, read_integer

_WAVE_SIZE = 32
_STEP = (8, 16, 64)  # What a wave multiplies for one ldmatrix of codes.
_SPAN_PIECES = 16
PAIR_TABLE_BYTES = 256 * _WAVE_SIZE * 4  # Two values for each byte of codes, in every bank.


@dataclass(frozen=True, kw_only=True)
class DecodingTile(Tile):
    family = "decoding"
    header = "cuda/decoding_gemm.h"
    keys = ("wave", "stages", "blocks_per_sm")
    allowed_types = ("float16", "bfloat16")
    merit = 1

    wave: tuple[int, int, int]

    @classmethod
    def read(cls, entry: Value, patterns: Mapping[str, Pattern]) -> dict[str, Any]:
        return {
            "wave": entry["wave"].integers("mnk"),
            "stages": entry["stages"].integer(2, 12),
            "blocks_per_sm": read_integer(entry, "blocks_per_sm", 1, 4),
            "decoders": 1,
        }

    def check(self) -> None:
        m, n, k = self.block
        self.require_instructions("mma")
        require(
            all(extent & (extent - 1) == 0 for extent in self.block),
            "each extent of its block must be a power of two",
        )
        require(self.wave[0] == m, "each wave takes all the rows: the wave's m is the block's")
        require(k in (256, 512), "the block's k must be 256 or 512")
        self.require_multiple("block", "wave", *zip(self.block, self.wave, strict=True))
        self.require_multiple("wave", "step", *zip(self.wave, _STEP, strict=True))
        require(
            k // 8 <= self.threads <= min(m, _SPAN_PIECES) * n,
            "it needs a thread for each 8 of the block's k, and a result and a scale for each "
            "thread",
        )
        self.require_registers(self.wave[0] * self.wave[1] // _WAVE_SIZE, most=64)

    @property
    def kernel(self) -> str:
        return "DecodingKernel"

    @property
    def launcher(self) -> str:
        return "launch_decoding"

    @property
    def k_major_only(self) -> bool:
        return True

    @property
    def fused_products(self) -> int:
        return int(self._walks_programs)

    def for_program(self, types: tuple[str, ...], products: int) -> Tile:
        return dataclasses.replace(self, types=types)

    @property
    def threads(self) -> int:
        return self.block[1] // self.wave[1] * self._waves_k * _WAVE_SIZE

    @property
    def shared_bytes(self) -> int:
        """The table, two spans' scales and the stages, and later the sums of the waves along K."""
        m, n, k = self.block
        scales = 2 * _SPAN_PIECES * (n + 2) * 4
        stage = n * (k // 2 + 16) + m * (2 * k + 64)
        return max(PAIR_TABLE_BYTES + scales + self.stages * stage, self._waves_k * m * (n + 4) * 4)

    @property
    def _waves_k(self) -> int:
        return self.block[2] // self.wave[2]

    def members(self) -> list[str]:
        return constants(kWaveN=self.wave[1], kWaveK=self.wave[2])
