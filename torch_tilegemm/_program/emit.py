"""Writes a program's kernel in C++. csrc/epilogue/program.h has the contract that it keeps.

Nothing of the user's reaches the source as text: a graph holds numbers and the table's names.
"""

import dataclasses
import math
import struct
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from .graph import Graph, Node, Result
from .table import FLOATS, NARROW_FLOATS, OPERATIONS, TYPES
from .variant import Slot, Variant

if TYPE_CHECKING:
    from .._spec import Spec

_STORED_TYPES = TYPES | NARROW_FLOATS
_REDUCERS = {
    "sum": "kSum",
    "mean": "kMean",
    "amax": "kAmax",
    "amin": "kAmin",
    "logsumexp": "kLogSumExp",
}
# Unrolled, a longer program would overflow the instruction cache, and take minutes to compile.
_MOST_UNROLLED_COST = 400
_MOST_STAGED = 3  # 16-bit matrices, each of 16 registers in a wgmma kernel. float32 counts twice.
_EPILOGUE_KERNEL_BYTES = 8 * 256  # For each byte of a value, as in csrc/kernels/epilogue_kernel.h.


class KernelSource(NamedTuple):
    text: str
    shared_bytes: int


def kernel_source(graph: Graph, variant: Variant, spec: "Spec") -> KernelSource:
    """A whole translation unit, whose kernel is `tilegemm_program`."""
    vectors, matrices = _stageable(graph, variant)
    runs_program = bool(variant.outputs)
    if variant.tile == "epilogue":
        header, config = "kernels/epilogue_kernel.h", ""
        kernel = f"EpilogueKernel<{TYPES[variant.operands[0].dtype]}, Program>"
        shared_bytes = _EPILOGUE_KERNEL_BYTES * (8 if graph.arithmetic == "float64" else 4)
    else:
        from .._spec.generator import config_source

        a, b = variant.operands
        tile = spec.select([variant.architecture]).tile(variant.tile)
        types = tuple(dict.fromkeys([a.dtype, b.dtype]))
        tile = tile.for_program(types, graph.products if runs_program else 1)
        tile = dataclasses.replace(tile, tail=variant.tail)
        outputs = sum(not result.reducer for result in graph.results) if runs_program else 1
        tile, *room = tile.with_room_for(len(vectors), _halves(variant, matrices), outputs)
        vectors, matrices = vectors[: room[0]], _as_many_as_fit(variant, matrices, room[1])
        header, config = tile.header, config_source(tile, (a.form, b.form))
        (arguments,) = tile.variants((a.form, b.form))
        kernel = f"{tile.kernel}<tile_{tile.name}::Config, Program{arguments}>"
        shared_bytes = tile.shared_bytes + tile.parking_bytes
    program = (
        program_source(graph, variant, vectors, matrices)
        if runs_program
        else "using Program = StoringSums;"
    )
    text = f"""\
#include <cstdint>

#include "{header}"
#include "epilogue/math.h"
#include "kernels/entry.h"

namespace tilegemm::detail {{

{program}
{config}
using Kernel = {kernel};
static_assert(Kernel::kSharedBytes <= {shared_bytes});
extern "C" TILEGEMM_ENTRY(tilegemm_program, Kernel, Kernel::Params)

}}  // namespace tilegemm::detail
"""
    return KernelSource(text, shared_bytes)


def program_source(
    graph: Graph, variant: Variant, vectors: Sequence[int] = (), matrices: Sequence[int] = ()
) -> str:
    """The struct that a kernel runs on each subtile. It stages those inputs."""
    reductions = "".join(
        f"slot == {slot} ? Reduction{{Reducer::{_REDUCERS[result.reducer]}, "
        f"{str(result.dim == -2).lower()}}} : "
        for slot, result in enumerate(graph.results)
        if result.reducer
    )
    # Where rows can't be stored in runs, neighbouring lanes should have neighbouring elements.
    sums_only_columns = not graph.products and all(it.dim != -1 for it in graph.results)
    by_elements = (not reductions or sums_only_columns) and any(
        slot.form == "Any" for slot in variant.outputs
    )
    quantizes = any(slot.dtype == "float8_e4m3fn" for slot in variant.outputs)
    staged = [*vectors, *matrices]
    wide = [slot for slot in matrices if _halves(variant, [slot]) > 1]
    body = [*_blank_rows(graph, variant), *_arguments(graph, variant, staged), *_loop(graph)]
    for slot, result in enumerate(graph.results):
        if result.reducer:
            body.append(f"subtile.reduce(Output<{slot}>{{}}, result{slot});")
        else:
            body.append(f"subtile.write({_slot(variant.outputs[slot], slot)}, result{slot});")
    statements = textwrap.indent("\n".join(body), "    ")
    return f"""\
struct Program : ProgramBase {{
  using Value = {TYPES[graph.arithmetic]};
  static constexpr int kProducts = {graph.products};
  static constexpr uint32_t kStagedVectors = {sum(1 << slot for slot in vectors)};
  static constexpr uint32_t kStagedMatrices = {sum(1 << slot for slot in matrices)};
  static constexpr uint32_t kWideMatrices = {sum(1 << slot for slot in wide)};
  static constexpr bool kQuantizes = {str(quantizes).lower()};
  static constexpr int kRun = {int(by_elements)};
  static constexpr bool kHasGroups = {str(variant.grouped).lower()};

  static constexpr Reduction reduction([[maybe_unused]] int slot) {{
    return {reductions}Reduction{{}};
  }}

  template <class Subtile>
  static TILEGEMM_DEVICE void run(Subtile& subtile) {{
{statements}
  }}
}};
"""


def _stageable(graph: Graph, variant: Variant) -> tuple[list[int], list[int]]:
    """The vectors and the matrices that could wait in shared memory, those that gain most first."""
    loads = [(_index(node), node.dtype) for node in graph.nodes if node.operation == "tensor"]

    def slots(form: str, staged_types: dict[str, str]) -> list[int]:
        return [
            index
            for index, slot in enumerate(variant.inputs)
            if slot.form == form
            and [dtype for it, dtype in loads if it == index] == [staged_types.get(slot.dtype)]
        ]

    halves = {"float16": "float32", "bfloat16": "float32"}
    words = halves | {"float32": "float32", "int32": "int32"}
    matrices = slots("Aligned", halves) + slots("Aligned", {"float32": "float32"})
    vectors = slots("PerColumn", words) + slots("PerRow", words)
    return vectors, _as_many_as_fit(variant, matrices, _MOST_STAGED)


def _halves(variant: Variant, matrices: Sequence[int]) -> int:
    return sum(1 + (variant.inputs[it].dtype == "float32") for it in matrices)


def _as_many_as_fit(variant: Variant, matrices: list[int], room: int) -> list[int]:
    return [it for at, it in enumerate(matrices) if _halves(variant, matrices[: at + 1]) <= room]


def _blank_rows(graph: Graph, variant: Variant) -> list[str]:
    if not variant.grouped:
        return []
    writes = [
        f"  subtile.write({_slot(variant.outputs[slot], slot)}, Array<float, Subtile::kCount>{{}});"
        for slot, result in enumerate(graph.results)
        if not result.reducer
    ]
    return ["if (subtile.blank) [[unlikely]] {", *writes, "  return;", "}"]


def _arguments(graph: Graph, variant: Variant, staged: list[int]) -> list[str]:
    """All loads come first: they overlap, and an output may then be an input's own memory."""
    lines = []
    arguments = [(place, node) for place, node in enumerate(graph.nodes) if not node.arguments]
    for place, node in sorted(
        arguments, key=lambda it: it[1].operation == "tensor" and _index(it[1])
    ):
        cpp = TYPES[node.dtype]
        if node.operation == "product":
            lines.append(f"const auto& x{place} = subtile.sums({cpp}{{}}, {node.value});")
        elif node.operation == "tensor":
            slot = _slot(variant.inputs[_index(node)], _index(node), node.value in staged)
            lines.append(f"const auto x{place} = load<{cpp}>(subtile, {slot});")
        elif node.operation == "number":
            number = f"value_of<{cpp}>(subtile.epilogue.numbers[{node.value}])"
            lines.append(f"const {cpp} v{place} = {number};")
        elif node.operation == "constant":
            lines.append(f"const {cpp} v{place} = {_literal(node)};")
    return lines


def _loop(graph: Graph) -> list[str]:
    steps = []
    for place, node in enumerate(graph.nodes):
        if node.operation in OPERATIONS:
            value = OPERATIONS[node.operation].source(
                node.dtype, *(f"v{x}" for x in node.arguments)
            )
        elif node.operation in ("product", "tensor"):
            value = f"x{place}[i]"
        else:
            continue
        steps.append(f"const {TYPES[node.dtype]} v{place} = {value};")
    arrays = []
    for slot, result in enumerate(graph.results):
        cpp = _written_type(graph, result)
        arrays.append(f"Array<{cpp}, Subtile::kCount> result{slot};")
        steps.append(f"result{slot}[i] = static_cast<{cpp}>(v{result.node});")
    return [
        *arrays,
        "TILEGEMM_UNROLL" if graph.cost <= _MOST_UNROLLED_COST else "TILEGEMM_NO_UNROLL",
        "for (int i = 0; i < Subtile::kCount; ++i) {",
        *(f"  {step}" for step in steps),
        "}",
    ]


def _written_type(graph: Graph, result: Result) -> str:
    """The store rounds to a floating type. It may know an integer type only by its size."""
    is_floating = result.dtype in FLOATS or result.dtype in NARROW_FLOATS
    return TYPES[graph.nodes[result.node].dtype if is_floating or result.reducer else result.dtype]


def _slot(slot: Slot, index: int, is_staged: bool = False) -> str:
    return f"Slot<{_STORED_TYPES[slot.dtype]}, Form::k{slot.form}{', true' * is_staged}>{{{index}}}"


def _index(argument: Node) -> int:
    return int(argument.value or 0)


def _literal(constant: Node) -> str:
    value, cpp = constant.value, TYPES[constant.dtype]
    if not isinstance(value, float):
        return f"static_cast<{cpp}>({int(value or 0) % 2**64}ull)"
    if math.isfinite(value):
        return f"static_cast<{cpp}>({value!r})"
    (bits,) = struct.unpack("Q", struct.pack("d", value))
    return f"static_cast<{cpp}>(bit_cast<double>({bits:#x}ull))"
