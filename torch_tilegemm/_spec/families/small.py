"""The kernels for huge batches of small matrices: a tile for each thread, or for each wave."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..distribution import Pattern, require
from ..document import Value
from ..elements import ELEMENTS
from ..shared import VECTOR_BYTES
from ..tile import Tile, constants, read_choice, read_integer

_LANES_ALONG_N = 8  # Of a wave that multiplies by FMA.
_STAGING_PADDING = 8  # Elements after each row of the result.


@dataclass(frozen=True, kw_only=True)
class SmallTile(Tile):
    """`block` is what one thread or one wave computes, as `per` says."""

    family = "small"
    header = "kernels/small.h"
    keys = ("per", "threads", "matrices", "atom", "blocks_per_sm")
    allowed_types = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
    tensor_cores = False
    merit = 0
    takes_any_strides = True
    splits_k = False

    per: str
    thread_count: int
    matrices: int  # That a thread works on at once.

    @classmethod
    def read(cls, entry: Value, patterns: Mapping[str, Pattern]) -> dict[str, Any]:
        per = entry["per"].choice("owner of a block", ("thread", "wave"))
        atom = read_choice(entry, "atom", ("fma", "matrix") if per == "wave" else ("fma",))
        return {
            "per": per,
            "thread_count": entry["threads"].integer(32, 1024),
            "matrices": read_integer(entry, "matrices", 1, 16 if per == "thread" else 1),
            "atom": atom if per == "wave" else None,
            "blocks_per_sm": read_integer(entry, "blocks_per_sm", 1, 16),
        }

    def check(self) -> None:
        m, n, k = self.block
        require(
            len({ELEMENTS[name].sum_cpp for name in self.types}) == 1,
            "its types are summed in different types; give each of those a tile of its own",
        )
        if self.per == "thread":
            require(k == 1, "a thread takes K one element at a time, so the block's k must be 1")
            self.require_registers(self.matrices * m * n, most=64)
            return
        require(
            len({architecture.wave_size for architecture in self.hardware}) == 1,
            "its architectures differ in wave size; give each size a tile of its own",
        )
        require(self.threads % self.wave_size == 0, "its threads must be whole waves")
        require(
            all(extent in (16, 32, 64) for extent in self.block),
            "each extent of a wave's block must be 16, 32 or 64",
        )
        require(
            self.atom == "fma" or self.element_bytes == 2,
            "`atom: matrix` runs only float16 and bfloat16",
        )
        self.require_registers(m * n // self.wave_size, most=128)

    @property
    def kernel(self) -> str:
        return f"SmallBy{self.per.title()}s"

    @property
    def launcher(self) -> str:
        return f"launch_by_{self.per}s"

    def variants(self, majors: tuple[str, str] | None = None) -> list[str]:
        return [", false", ", true"]

    @property
    def takes_groups(self) -> bool:
        return False

    @property
    def fused_products(self) -> int:
        return 0

    @property
    def matrices_at_once(self) -> int:
        return self.matrices if self.per == "thread" else self.threads // self.wave_size

    @property
    def threads(self) -> int:
        return self.thread_count

    @property
    def wave_size(self) -> int:
        return self.hardware[0].wave_size

    @property
    def shared_bytes(self) -> int:
        if self.per == "thread":
            return 0
        m, n, k = self.block
        # Either order of an operand must fit, with a vector of padding after each line.
        operands = sum(x * k * self.element_bytes + max(x, k) * VECTOR_BYTES for x in (m, n))
        result = m * (n + _STAGING_PADDING) * ELEMENTS[self.types[0]].sum_size
        return self.threads // self.wave_size * max(operands, result)

    def members(self) -> list[str]:
        element = ELEMENTS[self.types[0]]
        lines = [
            f"using Sum = {element.sum_cpp};",
            *constants(kMatrices=self.matrices),
        ]
        if self.per == "wave":
            atom, units = "MatrixAtom<T>", "1, 1"
            if self.atom == "fma":
                atom, units = "Fma<Sum>", f"{self.wave_size // _LANES_ALONG_N}, {_LANES_ALONG_N}"
            lines += [
                *constants(kWaveSize=self.wave_size),
                f"using Element = {element.cpp};",
                f"template <class T> using WaveTiling = Tiling<{atom}, kBlockM, kBlockN, {units}>;",
            ]
        return lines
