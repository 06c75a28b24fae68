"""Hopper's persistent, warp-specialised TMA and wgmma kernel."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..distribution import Pattern, require
from ..document import Value
from ..elements import ELEMENTS
from ..tile import Tile, constants, read_choice, read_integer
from .decoding import PAIR_TABLE_BYTES

_WARPGROUP = 128
_INSTRUCTION_M = 64
_INSTRUCTION_K_BYTES = 32
_SLAB_LINE_BYTES = 128
_SLAB_BYTES = 16 * _SLAB_LINE_BYTES
_CONTROL_BYTES = 768  # Tasks and barriers.
_VECTOR_ENTRIES = 256  # Twice as many still fit the registers of the warp that stages them.
_FEWEST_PROGRAM_STAGES = 4
_BLOCK_REGISTERS = 512  # For each thread of one warpgroup.
_PRODUCER_REGISTERS, _DECODER_REGISTERS = 40, 56  # In a tile that decodes.
_RESERVED_BYTES = 1024  # What CUDA keeps of each block's shared memory.
_PTX_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "tf32",
    "int8": "s8",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}


@dataclass(frozen=True, kw_only=True)
class WgmmaTile(Tile):
    family = "wgmma"
    header = "cuda/wgmma/kernel.h"
    keys = (
        "wave",
        "stages",
        "schedule",
        "unaligned",
        "math",
        "blocks_per_sm",
        "decoders",
        "decodes_a",
    )
    allowed_types = tuple(_PTX_TYPES)
    merit = 3
    persistent = True

    wave: tuple[int, int]  # One consumer warpgroup's share of the block.
    schedule: str
    unaligned: str  # What becomes of an operand whose lines TMA can't load.
    vector_entries: int = _VECTOR_ENTRIES

    @classmethod
    def read(cls, entry: Value, patterns: Mapping[str, Pattern]) -> dict[str, Any]:
        return {
            "wave": entry["wave"].integers("mn"),
            "stages": entry["stages"].integer(2, 24),
            "schedule": read_choice(entry, "schedule", ("cooperative", "pingpong")),
            "unaligned": read_choice(entry, "unaligned", ("pack", "realign")),
            "math": read_choice(entry, "math", ("native", "tf32", "split")),
            "blocks_per_sm": read_integer(entry, "blocks_per_sm", 1, 2),
            "decoders": read_integer(entry, "decoders", 0, 3),
            "decodes_a": entry.flag("decodes_a"),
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
            self._line_bytes in (64, 128) or self.decodes_a,
            f"the block's k ({k}) must make a swizzled line, of 64 or 128 bytes",
        )
        require(
            self.math != "split" or (k == 32 and self.wave[0] == _INSTRUCTION_M),
            "with `math: split`, the block's k must be 32 and the wave's m 64",
        )
        require(
            not self.realigns or (self.element_bytes == 2 and k == 64),
            "`unaligned: realign` needs 16-bit types and a block whose k is 64",
        )
        if self.decoders:
            require(
                (n, k, self.element_bytes, self.blocks_per_sm) == (_WARPGROUP, 64, 2, 1)
                and not self.realigns,
                "`decoders` need 16-bit types, a block whose n is 128 and k 64, and a "
                "multiprocessor to themselves, and can't realign",
            )
            require(
                self.consumers + self.decoders <= 4,
                "consumers and decoders may be four warpgroups at most: wgmma needs 90 registers",
            )
            require(self.stages % self.decoders == 0, "the decoders must share the stages evenly")
        if self.decodes_a:
            require(
                (self.wave[0], self.element_bytes) == (_INSTRUCTION_M, 2) and k in (64, 128),
                "`decodes_a` needs 16-bit types, a wave whose m is 64, and a k of 64 or 128",
            )
            require(
                not (self.decoders or self.pingpong or self.realigns),
                "`decodes_a` goes with no decoders, ping-pong or realigning",
            )
        require(
            self._holds_sums,
            "the stages must hold the block's sums, for a cluster to add them up: add stages",
        )
        self.require_registers(
            self._live_sums, most=self._registers - (32 if self._promotes else 40)
        )

    @property
    def kernel(self) -> str:
        return "WgmmaKernel"

    @property
    def launcher(self) -> str:
        return "launch_wgmma"

    @property
    def kind(self) -> tuple[object, ...]:
        return *super().kind, bool(self.decoders), self.decodes_a

    @property
    def mixes_float8(self) -> bool:
        return True

    @property
    def takes_block_scales(self) -> bool:
        """A stage must be one block deep, and lie within one block's columns."""
        _, n, k = self.block
        return self._is_float8 and k == 128 and 128 % n == 0 and self.wave[0] <= 2 * _INSTRUCTION_M

    @property
    def quantizes_results(self) -> bool:
        return self.takes_block_scales and self.block[1] == 128 and self.fused_products > 0

    @property
    def takes_wide_terms(self) -> bool:
        return self.takes_block_scales

    @property
    def reads_a_itself(self) -> bool:
        """For tf32, only where a second consumer has the tensor cores meanwhile."""
        takes_turns = (*self.block[::2], self.wave[0]) == (128, 32, _INSTRUCTION_M)
        return self.math == "split" or (self.math == "tf32" and takes_turns)

    @property
    def fused_products(self) -> int:
        """Programs take whole subtiles of 64 columns, and need registers beside the sums."""
        n, spare = self.block[1], self._registers - self._sums
        is_busy = self.math == "split" or self.realigns or self.decodes_a
        if is_busy or n % 64 or spare < (80 if self.decoders else 96):
            return 0
        return 1 if n % 128 else 2

    @property
    def reduced_rows(self) -> int:
        return _SLAB_BYTES // _SLAB_LINE_BYTES

    def for_program(self, types: tuple[str, ...], products: int) -> Tile:
        """One instruction multiplies both halves of a pair, so the block stays whole."""
        return dataclasses.replace(self, types=types, products=products)

    def with_room_for(self, vectors: int, inputs: int, outputs: int) -> tuple[Tile, int, int]:
        """Staged matrices take `inputs` slab buffers, and outputs take turns with the others."""
        length, can_shrink = self._vector_length, self.stages > _FEWEST_PROGRAM_STAGES
        vectors = min(vectors, _VECTOR_ENTRIES * (1 + can_shrink) // length)
        tile = dataclasses.replace(self, vector_entries=vectors * length)
        while tile._slab_room < max(inputs + min(outputs, 2), inputs + 1):
            shorter = dataclasses.replace(tile, stages=tile.stages - max(1, self.decoders))
            # Inputs that wait for the L2 cache cost more than one stage less does.
            fewest = _FEWEST_PROGRAM_STAGES - (tile._slab_room <= inputs)
            if shorter.stages < fewest or not shorter._holds_sums:
                break
            tile = shorter
        return tile, vectors, min(inputs, tile._slab_buffers - 1)

    @property
    def pingpong(self) -> bool:
        return self.schedule == "pingpong"

    @property
    def realigns(self) -> bool:
        return self.unaligned == "realign"

    @property
    def k_major_only(self) -> bool:
        return self._stored_bytes != 2 or self.decodes_a

    @property
    def takes_groups(self) -> bool:
        return super().takes_groups and not self.decodes_a

    @property
    def store_run_bytes(self) -> int:
        return self._slab_buffers * _SLAB_LINE_BYTES

    @property
    def consumers(self) -> int:
        return 2 if self.pingpong else self.block[0] // self.wave[0]

    @property
    def threads(self) -> int:
        return (self.consumers + 1 + self.decoders) * _WARPGROUP

    @property
    def shared_bytes(self) -> int:
        return self._ring_bytes + self._slab_buffers * self._slab_bytes + self._other_bytes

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
        """Of split float32, a stage holds a as it is, and three planes of b."""
        m, n, k = self.block
        a, b = (2 * m, 3) if self.math == "split" else (m // 4 if self.decodes_a else m, 1)
        overhangs = 16 * k * (m // 64 + -(-n // 64)) if self.realigns else 0
        return self.stages * ((a + b * self._stored_n) * self._line_bytes + overhangs)

    @property
    def _other_bytes(self) -> int:
        """Staged vectors have 4 bytes an entry: two tiles', or one tile's bias and scales."""
        entries = max(2 * self.vector_entries, 3 * self._vector_length * self._stages_scales)
        return self.decodes_a * PAIR_TABLE_BYTES + 4 * entries + _CONTROL_BYTES

    @property
    def _vector_length(self) -> int:
        return -(-max(self.block[0], self.block[1] // self.products) // 32) * 32

    @property
    def _stages_scales(self) -> bool:
        """float8 nearly always has them. Longer ones would cost a tile a slab buffer."""
        return self._is_float8 and not self.pingpong and self._vector_length <= 192

    @property
    def _is_float8(self) -> bool:
        return self.types[0].startswith("float8")

    @property
    def _holds_sums(self) -> bool:
        return self.pingpong or 4 * self.block[0] * self.block[1] <= self._ring_bytes

    @property
    def _promotes(self) -> bool:
        return self.math == "split" or self._is_float8

    @property
    def _registers(self) -> int:
        if self.decoders:  # Registers are dealt out, and traded, in eights.
            groups = self.threads // _WARPGROUP
            others = _PRODUCER_REGISTERS + self.decoders * _DECODER_REGISTERS
            left = _BLOCK_REGISTERS // groups // 8 * 8 * groups - others
            return min(232, left // self.consumers // 8 * 8)
        of_one, of_three = 256 if self.blocks_per_sm == 1 else 200, 160 if self._promotes else 152
        return {1: of_one, 2: 232, 3: of_three}[self.consumers]

    @property
    def _sums(self) -> int:
        return self.wave[0] * self.wave[1] // _WARPGROUP

    @property
    def _live_sums(self) -> int:
        parts_of_a = 24 if self.math == "split" else 16 * self.decodes_a
        return self._sums + (self.wave[1] // 2 if self._promotes else 0) + parts_of_a

    @property
    def _slab_bytes(self) -> int:
        """Of one buffer for each consumer warp."""
        return self.consumers * 4 * _SLAB_BYTES

    @property
    def _slab_room(self) -> int:
        """How many buffers for each warp the stages leave room for."""
        limit = min(architecture.shared_bytes for architecture in self.hardware)
        limit = (limit + _RESERVED_BYTES) // self.blocks_per_sm - _RESERVED_BYTES
        return (limit - self._ring_bytes - self._other_bytes) // self._slab_bytes

    @property
    def _slab_buffers(self) -> int:
        """Enough to hold a whole float32 tile, if there is room."""
        whole = self.wave[0] // _INSTRUCTION_M * -(-self.block[1] // 32)
        return max(1, min(whole, self._slab_room, 8))

    @property
    def _forms(self) -> list[tuple[str, str]]:
        """The pairs of operand types that the instruction is needed for."""
        if self.math == "split":
            return [("bfloat16", "bfloat16")]
        if self._promotes:
            return list(itertools.product(self.types, self.types))
        return [(name, name) for name in self.types]

    def members(self) -> list[str]:
        is_wide = self.tail is not None and ELEMENTS[self.tail].size > self._stored_bytes
        wide_forms = [(self.tail, self.tail)] if self.tail and is_wide else []
        first, last = (ELEMENTS[self.types[it]].cpp for it in (0, -1))
        form = "".join(
            f"a == DType::{ELEMENTS[a].enumerator} && b == DType::{ELEMENTS[b].enumerator}"
            f" ? {index} : "
            for index, (a, b) in enumerate(self._forms[:-1])
        )
        return [
            f"using Sum = {'int32_t' if self.types == ('int8',) else 'float'};",
            *constants(kWaveM=self.wave[0], kPingpong=self.pingpong, kPromotes=self._promotes),
            *constants(kElementBytes=self._stored_bytes, kStoredN=self._stored_n),
            *constants(kSlabBuffers=self._slab_buffers, kTakesBlockScales=self.takes_block_scales),
            *constants(kForms=len(self._forms), kRealigns=self.realigns),
            *constants(kDecoders=self.decoders, kRegisters=self._registers, kHasWideTerms=is_wide),
            *constants(kDecodesA=self.decodes_a, kStagesScales=self._stages_scales),
            f"template <int kForm> using Element = std::conditional_t<!kForm, {first}, {last}>;",
            "static TILEGEMM_DEVICE int form_of(DType a, DType b) {",
            f"  return {form}{len(self._forms) - 1};",
            "}",
            "template <int kForm, bool kTransposeA, bool kTransposeB>",
            "static TILEGEMM_DEVICE void wgmma(Sum* d, auto a, uint64_t b, bool accumulate) {",
            *(
                f"  if constexpr (kForm == {index} && sizeof(a) {'>' if held else '=='} 8) "
                + self._instruction(*types, a_in_registers=held)
                for index, types in enumerate(self._forms + wide_forms)
                for held in {"split": [True], "tf32": [False, True]}.get(
                    self.math, [self.decodes_a]
                )
            ),
            "}",
        ]

    def _instruction(self, a: str, b: str, a_in_registers: bool) -> str:
        """The inline assembly for d = a * b, or d += a * b."""
        n = self.wave[1]
        count, size = n // 2, ELEMENTS[a].size
        sums, constraint = ("s32", "+r") if a == "int8" else ("f32", "+f")
        name = (
            f"wgmma.mma_async.sync.aligned.m64n{n}k{_INSTRUCTION_K_BYTES // size}"
            f".{sums}.{_PTX_TYPES[a]}.{_PTX_TYPES[b]}"
        )
        # The inputs follow the sums: b, whether to accumulate, the transposes, and a.
        b_at, accumulate, transpose_a, transpose_b, *a_at = (f"%{count + i}" for i in range(8))
        if a_in_registers:  # Then it can't be transposed.
            a_inputs = [f'"r"(a[{index}])' for index in range(4)]
            operands = [f"{{{', '.join(a_at)}}}", b_at, "p, 1, 1"]
            operands += [transpose_b] if size == 2 else []
        else:
            a_inputs = ['"l"(a)']
            operands = [a_at[0], b_at, "p" if a == "int8" else "p, 1, 1"]
            operands += [transpose_a, transpose_b] if size == 2 else []
        registers = ", ".join(f"%{index}" for index in range(count))
        outputs = ", ".join(f'"{constraint}"(d[{index}])' for index in range(count))
        flags = '"r"(int(accumulate)), "n"(int(kTransposeA)), "n"(int(kTransposeB))'
        return (
            f'asm volatile("{{.reg .pred p; setp.ne.b32 p, {accumulate}, 0; {name} '
            f'{{{registers}}}, {", ".join(operands)};}}" '
            f': {outputs} : "l"(b), {flags}, {", ".join(a_inputs)});'
        )
