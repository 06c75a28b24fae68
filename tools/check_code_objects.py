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

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "torch_tilegemm"))
import _spec  # type: ignore[import-not-found]  # On its own: the package would load the binding.

LLVM_SUFFIX = "-22"

# gfx90a leaves out an underscore, and gfx11 renamed the loads and stores.
MATRIX_INSTRUCTIONS = {
    "m16n16k16": "v_mfma_f32_16x16x16_?{type}(_1k)?",
    "m16n16k32": "v_mfma_f32_16x16x32_{type}",
    "m16n16k4_f32": "v_mfma_f32_16x16x4_?f32",
    "m16n16k4_f64": "v_mfma_f64_16x16x4_?f64",
    "m16n16k16_gfx11": "v_wmma_f32_16x16x16_{type}",
    "m16n16k16_gfx12": "v_wmma_f32_16x16x16_{type}",
}
TYPE_SUFFIXES = {"float16": "f16", "bfloat16": "bf16"}
WIDE_GLOBAL_LOAD = "global_load_(dwordx4|b128)"
WIDE_LDS_WRITE = "ds_(write|store)_b128"
WIDE_LDS_READ = "ds_(read|load)_b128"


@dataclass
class Kernel:
    architecture: str
    symbol: str
    notes: dict[str, Any]
    code: str  # One mnemonic a line.

    @property
    def tile_name(self) -> str | None:
        """A mangled name gives each part's length first."""
        match = re.search(r"(\d+)tile_", self.symbol)
        if not match:
            return None
        return self.symbol[match.end(1) :][: int(match[1])].removeprefix("tile_")

    @property
    def multiplying_blocks(self) -> list[str]:
        """The stretches between branches that hold matrix instructions: the main loops' work."""
        blocks = re.split(r"s_c?branch\w*", self.code)
        return [block for block in blocks if re.search("v_mfma|v_wmma", block)]


def llvm(tool: str, *arguments: str | Path) -> str:
    return subprocess.check_output([f"llvm-{tool}{LLVM_SUFFIX}", *arguments], text=True)


def kernels_of(library: Path) -> Iterator[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        llvm("objdump", "--offloading", shutil.copy(library, folder))
        for path in sorted(Path(folder).glob("*amdgcn*")):
            notes = llvm("readelf", "--notes", path)
            metadata = yaml.safe_load(notes[notes.index("amdhsa.kernels") : notes.rindex("...")])
            functions = re.split(r"(?m)^\w+ <(\w+)>:$", llvm("objdump", "-d", path))
            code = dict(zip(functions[1::2], functions[2::2], strict=True))
            for entry in metadata["amdhsa.kernels"]:
                mnemonics = "\n".join(re.findall(r"(?m)^\t(\w+)", code[entry[".name"]]))
                yield Kernel(path.name.rsplit("-", 1)[1], entry[".name"], entry, mnemonics)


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
    expected = {instruction.format(type=TYPE_SUFFIXES.get(name)) for name in tile.types}
    for pattern in (*expected, WIDE_GLOBAL_LOAD, WIDE_LDS_WRITE):
        if not re.search(f"(?m)^{pattern}$", kernel.code):
            yield f"has no {pattern}"
    has_k_major_operand = re.search("2[AB]K", kernel.symbol)
    for block in kernel.multiplying_blocks:
        if has_k_major_operand and not re.search(WIDE_LDS_READ, block):
            yield f"its main loop has no {WIDE_LDS_READ}"
        if re.search("v_(read|write)lane", block):
            yield "its main loop spills scalar registers"


def main(library: Path) -> int:
    spec = _spec.load()
    manifest = json.loads(library.with_suffix(".json").read_text())
    problems = []
    found = defaultdict(list)
    for kernel in kernels_of(library):
        name = kernel.tile_name or llvm("cxxfilt", kernel.symbol).strip()
        problems += [f"{name} on {kernel.architecture}: {fault}" for fault in faults(kernel, spec)]
        found[kernel.architecture, kernel.tile_name or "(other kernels)"].append(kernel.notes)

    built = spec.select(manifest["architectures"], manifest["tiles"])
    for architecture in built.architectures:
        kinds = {(tile.family, tile.atom) for tile in spec.select([architecture]).tiles}
        kinds -= {(t.family, t.atom) for t in built.tiles if (architecture, t.name) in found}
        problems += [f"{architecture} has no kernel of {family}, {atom}" for family, atom in kinds]

    print(f"{'target':9}{'tile':22}{'kernels':>8}{'vector registers':>18}{'scalars in lanes':>18}")
    for (architecture, name), notes in sorted(found.items()):
        vector, parked = (
            max(n[key] for n in notes) for key in (".vgpr_count", ".sgpr_spill_count")
        )
        print(f"{architecture:9}{name:22}{len(notes):8}{vector:18}{parked:18}")
    print(*dict.fromkeys(problems) or ["The code objects pass."], sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
