"""Checks the AMD machine code in a kernel library: python tools/check_code_objects.py LIBRARY."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from amd_listing import (
    BRANCH,
    LDS_READ,
    LDS_WRITE,
    LOAD,
    MATRIX,
    Instruction,
    Loop,
    main_loops,
    parse,
    plain_epilogue,
)

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "torch_tilegemm"))
import _spec  # type: ignore[import-not-found]  # On its own: the package would load the binding.

LLVM_SUFFIX = "-22"

# gfx90a leaves out an underscore.
MATRIX_INSTRUCTIONS = {
    "m16n16k16": "v_mfma_f32_16x16x16_?{type}(_1k)?",
    "m16n16k32": "v_mfma_f32_16x16x32_{type}",
    "m16n16k4_f32": "v_mfma_f32_16x16x4_?f32",
    "m16n16k8_tf32": "v_mfma_f32_16x16x8_xf32",
    "m16n16k4_f64": "v_mfma_f64_16x16x4_?f64",
    "m16n16k16_i8": "v_mfma_i32_16x16x16i8",
    "m16n16k32_i8": "v_mfma_i32_16x16x32_i8",
    "m16n16k64_i8": "v_mfma_i32_16x16x64_i8",
    "m16n16k32_f8": "v_mfma_f32_16x16x32_{type}_[fb][pf]8",
    "m16n16k128_f8": "v_mfma_f32_16x16x128_f8f6f4",
    "m16n16k16_gfx11": "v_wmma_f32_16x16x16_{type}",
    "m16n16k16_gfx11_i8": "v_wmma_i32_16x16x16_iu8",
    "m16n16k16_gfx12": "v_wmma_f32_16x16x16_{type}",
    "m16n16k16_gfx12_i8": "v_wmma_i32_16x16x16_iu8",
    "m16n16k16_gfx12_f8": "v_wmma_f32_16x16x16_{type}_[fb][pf]8",
}
TYPE_SUFFIXES = {
    **{"float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "fp8", "float8_e5m2": "bf8"},
    **{"float8_e4m3fnuz": "fp8", "float8_e5m2fnuz": "bf8"},
}
LEAST_WAVES = 2  # On each SIMD.
LONGEST_GAP = 50  # In ping-pong.
MOST_OTHER_VECTOR_INSTRUCTIONS = 32  # In a loop whose operands need no turning, rounding or scales.
# For a plain bfloat16 result of 128 sums a lane. gfx950 rounds two with one instruction.
LONGEST_EPILOGUE = {"gfx90a": 1200, "gfx942": 1200, "gfx950": 500}


@dataclass
class Kernel:
    architecture: str
    symbol: str
    notes: dict[str, Any]
    code: list[Instruction]

    @property
    def tile_name(self) -> str | None:
        """A mangled name gives each part's length first."""
        match = re.search(r"(\d+)tile_", self.symbol)
        if not match:
            return None
        return self.symbol[match.end(1) :][: int(match[1])].removeprefix("tile_")

    @property
    def is_k_major(self) -> bool:
        """In both operands. The second Major is mangled as a reference to the first."""
        return bool(re.search(r"5MajorE0ELS[0-9A-Z]*_0E", self.symbol))


def llvm(tool: str, *arguments: str | Path) -> str:
    return subprocess.check_output([f"llvm-{tool}{LLVM_SUFFIX}", *arguments], text=True)


def kernels_of(library: Path) -> Iterator[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        llvm("objdump", "--offloading", shutil.copy(library, folder))
        for path in sorted(Path(folder).glob("*amdgcn*")):
            yield from kernels_in(path, architecture=path.name.rsplit("-", 1)[1])


def kernels_in(code_object: Path, architecture: str) -> Iterator[Kernel]:
    notes = llvm("readelf", "--notes", code_object)
    metadata = yaml.safe_load(notes[notes.index("amdhsa.kernels") : notes.rindex("...")])
    functions = re.split(r"(?m)^\w+ <(\w+)>:$", llvm("objdump", "-d", code_object))
    listings = dict(zip(functions[1::2], functions[2::2], strict=True))
    for entry in metadata["amdhsa.kernels"]:
        yield Kernel(architecture, entry[".name"], entry, parse(listings[entry[".name"]]))


def faults(kernel: Kernel, spec: Any) -> Iterator[str]:
    architecture = spec.architecture(kernel.architecture)
    tile = spec.tile(kernel.tile_name) if kernel.tile_name else None
    notes = kernel.notes
    if "tilegemm" not in kernel.symbol:
        yield "its name lacks 'tilegemm'"
    if notes[".private_segment_fixed_size"] or notes.get(".uses_dynamic_stack"):
        yield f"uses {notes['.private_segment_fixed_size']} bytes of scratch, or a dynamic stack"
    if notes[".vgpr_spill_count"]:
        yield f"spills {notes['.vgpr_spill_count']} vector registers"
    if notes[".wavefront_size"] != architecture.wave_size:
        yield f"has waves of {notes['.wavefront_size']} lanes"
    # A tile's LDS is dynamic: the launch asks for it.
    lds_bytes = notes[".group_segment_fixed_size"] + (tile.shared_bytes if tile else 0)
    if lds_bytes > architecture.shared_bytes:
        yield f"needs {lds_bytes} bytes of LDS"
    if tile and tile.tensor_cores:
        yield from matrix_faults(kernel, tile)


def matrix_faults(kernel: Kernel, tile: Any) -> Iterator[str]:
    instruction = MATRIX_INSTRUCTIONS[tile.atom]
    for pattern in {instruction.format(type=TYPE_SUFFIXES.get(name)) for name in tile.types}:
        if not any(it.is_a(f"{pattern} ") for it in kernel.code):
            yield f"has no {pattern}"
    if (waves := waves_per_simd(kernel, tile)) < LEAST_WAVES:
        yield f"has room for {waves:g} waves on a SIMD"
    for loop in main_loops(kernel.code):
        yield from (
            f"its main loop {fault}" for fault in loop_faults(loop, tile, kernel.is_k_major)
        )
        if has_epilogue_limit(tile):
            length = epilogue_length(kernel, loop, tile)
            if length is None:
                yield "has no plain epilogue that stores from the registers"
            elif length > LONGEST_EPILOGUE[kernel.architecture]:
                yield f"its plain epilogue takes {length} instructions"


def loop_faults(loop: Loop, tile: Any, is_k_major: bool) -> Iterator[str]:
    if (branches := loop.count(BRANCH)) != 1:
        yield f"has {branches} branches"
    if loop.count(r"\w+ exec|s_\w+saveexec|v_cmpx"):
        yield "masks lanes"
    if loop.count("v_(read|write)lane"):
        yield "spills scalar registers"
    scales = loop.count("global_load_(dword|b32) ") if tile.takes_block_scales else 0
    chunks = loop.count(LOAD) - scales
    if not 0 < loop.count("buffer_load_(dwordx4|b128)") == chunks:
        yield "does not load by 16-byte buffer loads alone"
    if loop.count(LDS_WRITE) != loop.count(f"{LDS_WRITE}_b128"):
        yield "has narrow writes to LDS"
    if is_k_major and loop.count(LDS_READ) != loop.count(f"{LDS_READ}_b128"):
        yield "has narrow reads of LDS"
    if 2 * loop.cover < loop.count(MATRIX):
        yield f"waits for a load after {loop.cover} matrix instructions"
    others = loop.count("v_") - loop.count(MATRIX)
    if (
        is_k_major
        and tile.math == "native"
        and not scales
        and others > MOST_OTHER_VECTOR_INSTRUCTIONS
    ):
        yield f"has {others} other vector instructions"
    if loop.count("v_cvt"):
        yield "converts its operands"

    if tile.load == "direct":
        if loop.count(f"{LDS_WRITE}|v_perm") or loop.count(f"{LOAD}.* lds") != chunks:
            yield "does not load straight to LDS"
        # In ping-pong, the other half of the block is one barrier further on.
        if not loop.reads_have_landed(barriers=1 + tile.pingpong):
            yield "may read a stage before it has landed"
    if tile.pingpong:
        if not re.fullmatch("(MD)+|(DM)+", loop.turns) or not loop.count("s_setprio 1"):
            yield "does not take turns at multiplying, at raised priority, and at moving data"
        if loop.gap > LONGEST_GAP:
            yield f"runs {loop.gap} instructions with no matrix instruction"


def waves_per_simd(kernel: Kernel, tile: Any) -> float:
    """That registers and LDS have room for, in a CDNA compute unit or a Radeon's pair of them."""
    lds_bytes = tile.hardware[0].shared_bytes
    registers, granule = 512, 8
    if tile.wave_size == 32:
        lds_bytes, registers, granule = 2 * lds_bytes, 1536, 24
    by_registers = min(8, registers // granule // -(-kernel.notes[".vgpr_count"] // granule))
    waves = tile.threads // tile.wave_size
    return float(min(4 * by_registers // waves, lds_bytes // tile.shared_bytes) * waves / 4)


def has_epilogue_limit(tile: Any) -> bool:
    return bool(tile.pingpong and tile.types != ("int8",))


def epilogue_length(kernel: Kernel, loop: Loop, tile: Any) -> int | None:
    sums = tile.block[0] * tile.block[1] // tile.threads
    return plain_epilogue(kernel.code, loop.end, stored_bytes=2 * sums)


COLUMNS = (
    *("registers", "parked", "waves", "matrix", "loads", "writes", "reads"),
    *("branches", "gap", "epilogue"),
)


def counts(kernel: Kernel, tile: Any) -> Iterator[tuple[float, ...]]:
    """The COLUMNS of each main loop. Parked scalar registers lie in the lanes of a vector one."""
    registers = kernel.notes[".vgpr_count"], kernel.notes[".sgpr_spill_count"]
    if not tile or not tile.tensor_cores:
        yield registers
        return
    for loop in main_loops(kernel.code):
        kinds = (loop.count(kind) for kind in (MATRIX, LOAD, LDS_WRITE, LDS_READ, BRANCH))
        epilogue = [epilogue_length(kernel, loop, tile) or 0] if has_epilogue_limit(tile) else []
        yield *registers, waves_per_simd(kernel, tile), *kinds, loop.gap, *epilogue


def print_counts(found: dict[tuple[str, str], list[tuple[float, ...]]]) -> None:
    print(f"{'target':8}{'tile':21}", *(f"{name:>9}" for name in COLUMNS))
    for (architecture, name), rows in sorted(found.items()):
        ranges = (sorted({min(column), max(column)}) for column in zip(*rows, strict=True))
        cells = ("-".join(f"{end:g}" for end in ends) for ends in ranges)
        print(f"{architecture:8}{name:21}", *(f"{cell:>9}" for cell in cells))


def main(library: Path) -> int:
    spec = _spec.load()
    manifest = json.loads(library.with_suffix(".json").read_text())
    problems = []
    found: dict[tuple[str, str], list[tuple[float, ...]]] = defaultdict(list)
    for kernel in kernels_of(library):
        name = kernel.tile_name or llvm("cxxfilt", kernel.symbol).strip()
        problems += [f"{name} on {kernel.architecture}: {fault}" for fault in faults(kernel, spec)]
        tile = spec.tile(kernel.tile_name) if kernel.tile_name else None
        found[kernel.architecture, kernel.tile_name or "(other kernels)"] += counts(kernel, tile)

    built = spec.select(manifest["architectures"], manifest["tiles"])
    for architecture in built.architectures:
        kinds = {tile.kind for tile in spec.select([architecture]).tiles}
        kinds -= {tile.kind for tile in built.tiles if (architecture, tile.name) in found}
        problems += [f"{architecture} has no kernel of the kind {kind}" for kind in kinds]

    print_counts(found)
    print(*dict.fromkeys(problems) or ["The code objects pass."], sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
