"""Hopper's persistent, warp-specialised TMA and wgmma kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..distribution import Pattern, require
from ..document import Value
from ..tile import Tile, constants, read_choice

_WARPGROUP = 128
_INSTRUCTION_M = 64


@dataclass(frozen=True, kw_only=True)
class WgmmaTile(Tile):
    family = "wgmma"
    header = "cuda/wgmma_kernel.cuh"
    launcher = "launch_wgmma"
    keys = ("wave", "stages", "schedule", "math")
    allowed_types = ("float16", "bfloat16", "float32", "int8", "float8_e4m3fn", "float8_e5m2")

    wave: tuple[int, int]  # One consumer warpgroup's share of the block.
    schedule: str

    @classmethod
    def read(cls, entry: Value, patterns: Mapping[str, Pattern]) -> dict[str, Any]:
        return {
            "wave": entry["wave"].integers("mn"),
            "stages": entry["stages"].integer(2, 16),
            "schedule": read_choice(entry, "schedule", ("cooperative", "pingpong")),
            "math": read_choice(entry, "math", ("native", "tf32", "split")),
        }

    def check(self) -> None:
        self.require_instructions("wgmma")
        self.require_multiple("block", "wave", *zip(self.block, self.wave, strict=False))
        self.require_multiple(
            "wave", "instruction", (self.wave[0], _INSTRUCTION_M), (self.wave[1], 8)
        )
        self.require_registers(self.wave[0] * self.wave[1] // _WARPGROUP, most=208)
        for element in self.types:
            require(
                (element == "float32") == (self.math != "native"),
                "float32, and no other type, needs `math: tf32` or `math: split`",
            )

    @property
    def pingpong(self) -> bool:
        return self.schedule == "pingpong"

    @property
    def consumers(self) -> int:
        per_tile = self.block[0] // self.wave[0] * (self.block[1] // self.wave[1])
        return per_tile * (2 if self.pingpong else 1)

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * _WARPGROUP

    @property
    def shared_bytes(self) -> int:
        m, n, k = self.block
        return self.stages * (m + n) * k * self.element_bytes

    def members(self) -> list[str]:
        return constants(kWaveM=self.wave[0], kWaveN=self.wave[1], kPingpong=self.pingpong)
