"""Reads a kernel's AMD disassembly, and counts what its main loops and its epilogue execute."""

import itertools
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

# gfx11 renamed the loads and stores, and gfx12 the barrier and the waits.
MATRIX = r"v_(mfma|wmma)"
LOAD = r"(buffer|global|flat|scratch)_load"
LDS_READ = r"ds_(read|load)"
LDS_WRITE = r"ds_(write|store)"
BARRIER = r"s_barrier(_wait|$)"
BRANCH = r"s_c?branch"
_WAIT_FOR_LOADS = r"s_waitcnt .*vmcnt\((\d+)\)|s_wait_loadcnt (\w+)|s_wait_loadcnt_dscnt (\w+)"
_STORED_BYTES = {"dword": 4, "dwordx2": 8, "dwordx4": 16, "b32": 4, "b64": 8, "b128": 16}


class Instruction(NamedTuple):
    text: str
    target: int | None = None  # Of a branch, as an index into the kernel.

    def is_a(self, pattern: str) -> bool:
        return bool(re.match(pattern, self.text))

    @property
    def loads_left(self) -> int | None:
        """How many loads a wait leaves in flight."""
        if not (match := re.match(_WAIT_FOR_LOADS, self.text)):
            return None
        return int(match[3], 0) >> 8 if match[3] else int(match[1] or match[2], 0)


def parse(listing: str) -> list[Instruction]:
    """One function of `llvm-objdump -d`."""
    lines = re.findall(r"(?m)^\t(.+?) *// (\w+):[^<\n]*(?:<\w+\+0x(\w+)>)?", listing)
    start = int(lines[0][1], 16)
    index_of = {int(address, 16) - start: index for index, (_, address, _) in enumerate(lines)}
    return [Instruction(text, index_of[int(to, 16)] if to else None) for text, _, to in lines]


@dataclass
class Loop:
    """What a wave executes for one tile of K."""

    body: list[Instruction]
    end: int  # The index of what follows it.

    def count(self, pattern: str) -> int:
        return sum(instruction.is_a(pattern) for instruction in self.body)

    @property
    def gap(self) -> int:
        """The longest run with no matrix instruction."""
        runs = itertools.groupby(self.body * 2, lambda instruction: instruction.is_a(MATRIX))
        return max((len(list(run)) for multiplies, run in runs if not multiplies), default=0)

    @property
    def cover(self) -> int:
        """The fewest matrix instructions between a load and the wait for it."""
        in_flight: deque[int] = deque()
        multiplied, covers = 0, []
        for instruction in self.body * 3:
            multiplied += instruction.is_a(MATRIX)
            if instruction.is_a(LOAD):
                in_flight.append(multiplied)
            if (left := instruction.loads_left) is not None:
                covers += [multiplied - in_flight.popleft() for _ in range(len(in_flight) - left)]
        return min(covers, default=multiplied)

    def reads_have_landed(self, barriers: int) -> bool:
        """Whether all direct loads but one tile's were waited for, `barriers` before each read."""
        started = landed = 0
        landed_at_barrier = [0] * barriers
        for instruction in self.body * 3:
            started += instruction.is_a(LOAD)
            if (left := instruction.loads_left) is not None:
                landed = max(landed, started - left)
            if instruction.is_a(BARRIER):
                landed_at_barrier.append(landed)
            if instruction.is_a(LDS_READ) and (
                started - landed_at_barrier[-barriers] > self.count(LOAD)
            ):
                return False
        return True

    @property
    def turns(self) -> str:
        """A letter for each stretch between barriers: Multiplies, moves Data, Both or Neither."""
        first = next((i for i, it in enumerate(self.body) if it.is_a(BARRIER)), 0)
        stretches: list[Loop] = []
        for instruction in self.body[first:] + self.body[:first]:
            if instruction.is_a(BARRIER) or not stretches:
                stretches.append(Loop([], 0))
            stretches[-1].body.append(instruction)
        return "".join(
            "NMDB"[bool(it.count(MATRIX)) + 2 * bool(it.count(f"{LOAD}|ds_"))] for it in stretches
        )


def main_loops(code: list[Instruction]) -> Iterator[Loop]:
    """The shortest loop round each matrix instruction."""
    spans = [
        range(instruction.target, index + 1)
        for index, instruction in enumerate(code)
        if instruction.target is not None and instruction.target <= index
    ]
    shortest = {
        min((span for span in spans if index in span), key=len, default=range(len(code)))
        for index, instruction in enumerate(code)
        if instruction.is_a(MATRIX)
    }
    for span in sorted(shortest, key=lambda span: span.start):
        yield Loop(code[span.start : span.stop], span.stop)


def plain_epilogue(code: list[Instruction], start: int, stored_bytes: int) -> int | None:
    """The shortest way from `start` to the end on which a lane stores so many bytes of bfloat16.

    All its lanes lie inside the matrix, so no branch is taken for want of active ones. None if each
    way has a loop, or passes through LDS.
    """
    queue, seen = deque([(start, 0, 0)]), set()
    while queue:
        index, stored, length = queue.popleft()
        if (index, stored) in seen or stored > stored_bytes or index >= len(code):
            continue
        seen.add((index, stored))
        instruction = code[index]
        if instruction.is_a("s_endpgm"):
            if stored == stored_bytes:
                return length + 1
        elif not instruction.is_a(r"ds_|v_cvt_(pk_)?f16"):
            if match := re.match(r"(?:global|flat)_store_(\w+)", instruction.text):
                stored += _STORED_BYTES.get(match[1], 2)
            if not instruction.is_a("s_branch|s_cbranch_execnz"):
                queue.append((index + 1, stored, length + 1))
            if instruction.target is not None and not instruction.is_a("s_cbranch_execz"):
                queue.append((instruction.target, stored, length + 1))
    return None
