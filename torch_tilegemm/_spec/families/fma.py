"""The kernel of plain fused multiply-adds, for every type and both vendors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..distribution import Distribution, Factor, Pattern, require
from ..document import Value
from ..elements import ELEMENTS
from ..shared import VECTOR_BYTES, Operand, SharedLayout, fit_copy, require_every_thread
from ..tile import Tile, constants, read_choice, read_integer, read_pattern

_LANES_ALONG_K = 8


@dataclass(frozen=True, kw_only=True)
class FmaTile(Tile):
    family = "fma"
    header = "kernels/fma.h"
    keys = ("threads", "stages", "copy", "shared_a", "shared_b", "blocks_per_sm")
    allowed_types = tuple(ELEMENTS)
    tensor_cores = False
    merit = 1
    takes_any_strides = True

    thread_grid: tuple[int, int]
    copy: Pattern
    shared_a: str  # The contiguous axis in shared memory, whatever the operand's own.
    shared_b: str

    @classmethod
    def read(cls, entry: Value, patterns: Mapping[str, Pattern]) -> dict[str, Any]:
        return {
            "thread_grid": entry["threads"].integers("mn"),
            "stages": entry["stages"].integer(2, 8),
            "copy": read_pattern(entry["copy"], patterns),
            "shared_a": read_choice(entry, "shared_a", ("k", "m")),
            "shared_b": read_choice(entry, "shared_b", ("n", "k")),
            "blocks_per_sm": read_integer(entry, "blocks_per_sm", 1, 8),
        }

    def check(self) -> None:
        require(
            len({ELEMENTS[name].sum_cpp for name in self.types}) == 1,
            "its types are summed in different types; give each of those a tile of its own",
        )
        self.require_multiple("block", "threads", *zip(self.block, self.thread_grid, strict=False))
        m, n, k = self.block
        require(
            min(self.thread_grid) >= 2
            and all(v & (v - 1) == 0 for v in (*self.block, self.threads)),
            "the block and the threads must be powers of two, from 2 on",
        )
        require(
            k >= _LANES_ALONG_K and min(m, n) * _LANES_ALONG_K >= self.threads >= _LANES_ALONG_K,
            f"threads copy {_LANES_ALONG_K} elements of k side by side, and the block is too small "
            "to give each of them one",
        )
        self.require_registers(self.block[0] * self.block[1] // self.threads, most=128)
        require(
            "thread" in self.copy.owners or len({a.wave_size for a in self.hardware}) == 1,
            f"its architectures differ in wave size, so {self.copy.name} must use thread factors",
        )
        for operand in self.operands():
            require_every_thread(operand.copy, self.threads)

    @property
    def kernel(self) -> str:
        return "FmaKernel"

    @property
    def threads(self) -> int:
        return self.thread_grid[0] * self.thread_grid[1]

    @property
    def shared_bytes(self) -> int:
        a, b = (operand.layout.size_bytes for operand in self.operands())
        return self.stages * (a + self.products * b)

    def operands(self) -> list[Operand]:
        # Narrow types are widened on their way to shared memory.
        size = ELEMENTS[self.types[0]].sum_size
        banks, wave_size = self.hardware[0].banks, self.hardware[0].wave_size
        orders = {"a": self.shared_a, "b": self.shared_b}
        operands = []
        for name, major, shape in self.stored_shapes():
            if orders[name] in major:
                layout = SharedLayout(*shape, size, banks, "none", padding_bytes=VECTOR_BYTES)
                copy = fit_copy(self.copy, layout, self.threads, wave_size)
                operands.append(Operand(name, major, layout, copy, self._step_read(name, major)))
        return operands

    def _step_read(self, name: str, major: str) -> Distribution:
        """For the layout analyser: Side::Step of the kernel, as stored. A test ties the two."""
        vector = VECTOR_BYTES // ELEMENTS[self.types[0]].sum_size
        rows, columns = self.thread_grid
        if name == "a":
            threads = Factor("thread", rows // 2, 2 * columns), Factor("thread", 2, 2)
            mine = self.block[0] // rows
        else:
            threads = Factor("thread", columns // 2, 4), Factor("thread", 2, 1)
            mine = self.block[1] // columns
        if major == "k":
            lines = Factor("register", mine, vector), *threads
            return Distribution(lines, (Factor("register", vector, 1),))
        run = min(vector, mine)
        return Distribution(
            (), (Factor("register", mine // run, run), *threads, Factor("register", run, 1))
        )

    def members(self) -> list[str]:
        lines = [
            f"using Sum = {ELEMENTS[self.types[0]].sum_cpp};",
            *constants(kThreadsM=self.thread_grid[0], kThreadsN=self.thread_grid[1]),
        ]
        for operand in self.operands():
            name, major = operand.name.upper(), operand.major.upper()
            lines.append(f"static constexpr Major kShared{name} = Major::k{major};")
            lines.append(f"using Copy{name} = {operand.copy.cpp()};")
        return lines
