"""Writes a spec's C++: one source for each tile, and the table that the planner reads."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from .document import SpecError
from .elements import ELEMENTS
from .loader import Spec
from .tile import Tile, constants

_BANNER = "// Generated from a torch_tilegemm spec. Edit the spec, not this file.\n"
_SUFFIXES = {"cuda": ".cu", "hip": ".hip"}
_SIGNATURE = "const KernelHandle& kernel_of_{name}(int variant)"
_ABILITIES = (
    *("merit", "takes_any_strides", "k_major_only", "loads_chunks", "loads_pairs", "realigns"),
    *("mixes_float8", "reads_a_itself", "takes_groups", "splits_k", "persistent", "pingpong"),
    *("matrices_at_once", "store_run_bytes", "fused_products", "reduced_rows"),
    *("takes_block_scales", "quantizes_results", "takes_wide_terms", "decoders", "decodes_a"),
)


@dataclass(frozen=True)
class Source:
    path: Path
    tile: Tile | None  # None for the table, which is plain host C++.

    @property
    def architectures(self) -> tuple[str, ...]:
        """Those that this file must be compiled for."""
        return self.tile.architectures if self.tile else ()


def generate(
    spec: Spec,
    folder: str | os.PathLike[str],
    *,
    null_launchers: Collection[str] = (),
    emulated: bool = False,
) -> list[Source]:
    """Brings `folder` up to date with a selection, leaving unchanged files untouched.

    The families in `null_launchers` get rows in the table but no kernel, for testing the planner.
    `emulated` writes .cpp files, and may mix the vendors.
    """
    vendors = {architecture.vendor for architecture in spec.architectures.values()}
    if len(vendors) > 1 and not emulated:
        raise SpecError(spec.path, None, "one build is for NVIDIA or for AMD; select architectures")
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)

    sources = []
    for tile in spec.tiles:
        if tile.family not in null_launchers:
            suffix = ".cpp" if emulated else _SUFFIXES[tile.hardware[0].vendor]
            sources.append(Source(folder / f"tile_{tile.name}{suffix}", tile))
            _write_if_changed(sources[-1].path, tile_source(tile))
    sources.append(Source(folder / "table.cpp", None))
    _write_if_changed(sources[-1].path, _table_source(spec, null_launchers))

    current = {source.path for source in sources}
    for path in folder.glob("tile_*"):
        if path not in current and path.is_file() and _is_generated(path):
            path.unlink()
    return sources


def _is_generated(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_BANNER)) == _BANNER.encode()


def _write_if_changed(path: Path, text: str) -> None:
    if path.is_file() and path.read_bytes() == text.encode():
        return
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_bytes(text.encode())
    partial.replace(path)


def _type_mask(tile: Tile) -> str:
    return " | ".join(f"type_bit(DType::{ELEMENTS[name].enumerator})" for name in tile.types)


def config_source(tile: Tile, majors: tuple[str, str] | None = None) -> str:
    """The tile's namespace, with its config struct: for every order of the operands, or for one."""
    of_b = "K" if tile.k_major_only else "Both"
    a, b = majors or ("Both" if tile.reads_a_itself else of_b, of_b)
    m, n, k = tile.block
    members = [
        f"static constexpr uint32_t kTypes = {_type_mask(tile)};",
        f"static constexpr Math kMath = Math::k{tile.math.title()};",
        f"static constexpr Majors kMajorsOfA = Majors::k{a}, kMajorsOfB = Majors::k{b};",
        *constants(kBlockM=m, kBlockN=n, kBlockK=k, kStages=tile.stages, kThreads=tile.threads),
        *constants(kSharedBytes=tile.shared_bytes, kBlocksPerSm=tile.blocks_per_sm),
        *constants(kSums=tile.tail is not None),
        *tile.members(),
    ]
    body = textwrap.indent("\n".join(members), "  ")
    on_target = " || ".join(architecture.device_pass for architecture in tile.hardware)
    return f"""\
namespace tile_{tile.name} {{

struct Config {{
#if !(defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)) || defined(TILEGEMM_EMULATOR) || \\
    {on_target}
  static constexpr bool kOnTarget = true;
#else
  static constexpr bool kOnTarget = false;
#endif
{body}
}};

}}  // namespace tile_{tile.name}
"""


def tile_source(tile: Tile) -> str:
    *others, last = (
        f"return built_kernel<{tile.kernel}<tile_{tile.name}::Config, Formula<>{variant}>>();"
        for variant in tile.variants()
    )
    choices = "".join(f"  if (variant == {index}) {line}\n" for index, line in enumerate(others))
    return f"""{_BANNER}
#include "{tile.header}"
#include "launch/built_kernel.h"

namespace tilegemm::detail {{
{config_source(tile)}
{_SIGNATURE.format(name=tile.name)} {{
{choices}  {last}
}}

}}  // namespace tilegemm::detail
"""


def _table_row(tile: Tile, has_kernel: bool) -> str:
    fields = {
        "name": f'"{tile.name}"',
        "family": f"Family::k{tile.family.title()}",
        "architectures": f'"{" ".join(tile.architectures)}"',
        "types": _type_mask(tile),
        "math": f"Math::k{tile.math.title()}",
        **dict(zip(("block_m", "block_n", "block_k"), tile.block, strict=True)),
        "stages": tile.stages,
        "threads": tile.threads,
        "shared_bytes": tile.shared_bytes,
        "blocks_per_sm": tile.blocks_per_sm,
        **{name: str(getattr(tile, name)).lower() for name in _ABILITIES},
        "launch": tile.launcher if has_kernel else "nullptr",
        "kernel": f"kernel_of_{tile.name}" if has_kernel else "nullptr",
    }
    listed = ",\n       ".join(f".{name} = {value}" for name, value in fields.items())
    return f"      {{{listed}}},\n"


def _table_source(spec: Spec, null_launchers: Collection[str]) -> str:
    launchers = "".join(
        _SIGNATURE.format(name=tile.name) + ";\n"
        for tile in spec.tiles
        if tile.family not in null_launchers
    )
    rows = "".join(_table_row(tile, tile.family not in null_launchers) for tile in spec.tiles)
    body = f"static constexpr Tile kTiles[] = {{\n{rows}  }};\n  return kTiles;"
    return f"""{_BANNER}
#include "launch/tile.h"

namespace tilegemm::detail {{

{launchers}
std::span<const Tile> built_tiles() {{
  {body if rows else "return {};"}
}}

}}  // namespace tilegemm::detail
"""
