"""Hopper's persistent, warp-specialised TMA and wgmma kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..distribution import Pattern, require
from ..document import Value
from ..tile import Tile, constants, read_choice, read_integer
from .wgmma_assembly import PTX_TYPES, Stage

_WARPGROUP = 128
_INSTRUCTION_M = 64
_SLAB_ROWS = 16
_CONTROL_BYTES = 2816  # Bias, tasks and barriers.
_RESERVED_BYTES = 1024  # What CUDA keeps of each block's shared memory.


@dataclass(frozen=True, kw_only=True)
class WgmmaTile(Tile):
    family = "wgmma"
    header = "cuda/wgmma_kernel.cuh"
    launcher = "launch_wgmma"
    keys = ("wave", "stages", "schedule", "math", "blocks_per_sm")
    allowed_types = tuple(PTX_TYPES)

    wave: tuple[int, int]  # One consumer warpgroup's share of the block.
    schedule: str

    @classmethod
    def read(cls, entry: Value, patterns: Mapping[str, Pattern]) -> dict[str, Any]:
        return {
            "wave": entry["wave"].integers("mn"),
            "stages": entry["stages"].integer(2, 24),
            "schedule": read_choice(entry, "schedule", ("cooperative", "pingpong")),
            "math": read_choice(entry, "math", ("native", "tf32", "split")),
            "blocks_per_sm": read_integer(entry, "blocks_per_sm", 1, 2),
        }

    def check(self) -> None:
        m, n, k = self.block
        self.require_instructions("wgmma")
        self.require_multiple("block", "wave", *zip(self.block, self.wave, strict=False))
        self.require_multiple(
            "wave", "instruction", (self.wave[0], _INSTRUCTION_M), (self.wave[1], 16)
        )
        require(m <= 256 and n <= 256, "TMA copies at most 256 rows, so m and n can't be more")
        require(self.wave[1] == n, "warpgroups share a block by rows: the wave's n is the block's")
        require(not self.pingpong or self.wave[0] == m, "in ping-pong, the wave is the whole block")
        require(self.consumers <= 3, "at most three warpgroups can share a block")
        require(
            self.blocks_per_sm == 1 or self.consumers == 1,
            "only blocks of one consumer warpgroup leave registers for a second block",
        )
        for element in self.types:
            require(
                (element == "float32") == (self.math != "native"),
                "float32, and no other type, needs `math: tf32` or `math: split`",
            )
        require(self.types == ("int8",) or "int8" not in self.types, "int8 needs a tile of its own")
        require(
            self._line_bytes in (64, 128),
            f"the block's k ({k}) must make a swizzled line, of 64 or 128 bytes",
        )
        self.require_registers(self._live_sums, most=self._registers - 40)

    @property
    def pingpong(self) -> bool:
        return self.schedule == "pingpong"

    @property
    def k_major_only(self) -> bool:
        return self._stored_bytes != 2

    @property
    def consumers(self) -> int:
        return 2 if self.pingpong else self.block[0] // self.wave[0]

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * _WARPGROUP

    @property
    def shared_bytes(self) -> int:
        return self._ring_bytes + self._slab_buffers * self._slab_bytes + _CONTROL_BYTES

    @property
    def _stored_bytes(self) -> int:
        return 2 if self.math == "split" else self.element_bytes

    @property
    def _line_bytes(self) -> int:
        return self.block[2] * self._stored_bytes

    @property
    def _stored_n(self) -> int:
        """An N-major b arrives in whole spans of 64 columns."""
        n = self.block[1]
        return n if self.k_major_only or n <= 32 else -(-n // 64) * 64

    @property
    def _ring_bytes(self) -> int:
        planes = 3 if self.math == "split" else 1
        return self.stages * planes * (self.block[0] + self._stored_n) * self._line_bytes

    @property
    def _promotes(self) -> bool:
        return self.math == "split" or self.types[0].startswith("float8")

    @property
    def _registers(self) -> int:
        return {1: 256 // self.blocks_per_sm, 2: 232, 3: 160}[self.consumers]

    @property
    def _sums(self) -> int:
        return self.wave[0] * self.wave[1] // _WARPGROUP

    @property
    def _live_sums(self) -> int:
        return self._sums + (self.wave[1] // 2 if self._promotes else 0)

    @property
    def _slab_columns(self) -> int:
        """As wide as the registers allow: the epilogue holds a slab, its c, and their addresses."""
        widest = 64 if self._sums + 104 <= self._registers else 32
        return next(width for width in (widest, 32, 16) if width <= self.block[1])

    @property
    def _slab_bytes(self) -> int:
        """Of one buffer for each consumer warp."""
        return self.consumers * 4 * _SLAB_ROWS * self._slab_columns * 2

    @property
    def _slab_buffers(self) -> int:
        """Enough to hold a whole tile, if the stages leave the room."""
        whole = self.wave[0] // _INSTRUCTION_M * -(-self.block[1] // self._slab_columns)
        limit = min(architecture.shared_bytes for architecture in self.hardware)
        limit = (limit + _RESERVED_BYTES) // self.blocks_per_sm - _RESERVED_BYTES
        room = (limit - self._ring_bytes - _CONTROL_BYTES) // self._slab_bytes
        return max(1, min(max(whole, 2), room))

    def members(self) -> list[str]:
        stage = Stage(
            self.types, self.math, self.block[0], self.block[1], self._stored_n, self._line_bytes
        )
        return [
            f"using Sum = {'int32_t' if self.types == ('int8',) else 'float'};",
            *constants(kWaveM=self.wave[0], kPingpong=self.pingpong, kPromotes=self._promotes),
            *constants(kElementBytes=self._stored_bytes, kStoredN=self._stored_n),
            *constants(kSlabColumns=self._slab_columns, kSlabBuffers=self._slab_buffers),
            *constants(kKMajorOnly=self.k_major_only),
            *stage.form_function(),
            *stage.issue_function(),
        ]
