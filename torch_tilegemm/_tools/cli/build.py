"""Builds the binding and the kernels ahead of their first use."""

import argparse
import dataclasses
import shlex
import sys
from pathlib import Path

from ... import _library
from ..._build import Binding, BuildError, Kernels, build, request, targets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", choices=[Binding.kind, Kernels.kind], help="default: both")
    add(
        "--architectures",
        default="",
        metavar="LIST",
        help="such as 8.0,9.0 or gfx942 (default: TORCH_CUDA_ARCH_LIST, PYTORCH_ROCM_ARCH, "
        "or the GPUs present)",
    )
    add("--spec", type=Path, metavar="FILE", help="a spec of your own (default: TILEGEMM_SPEC)")
    add(
        "--tiles",
        type=request.split_names,
        default=(),
        metavar="LIST",
        help="names, patterns or families (default: TILEGEMM_TILES, or all)",
    )
    add("--sample", action="store_true", help="only one tile of each family and atom")
    add("--flags", default="", help="more for nvcc or hipcc, such as --flags=-lineinfo")
    add(
        "--strict", action="store_true", help="fail if a tensor-core kernel spills or is serialised"
    )
    add(
        "--output",
        type=Path,
        metavar="FOLDER",
        help="copy the libraries from the cache to here, for TILEGEMM_LIBRARIES",
    )


def run(args: argparse.Namespace) -> int:
    recipes: list[Binding | Kernels] = []
    if args.only != Binding.kind:
        if architectures := targets.parse(args.architectures) or targets.from_environment():
            recipes.append(_kernels(architectures, args))
        elif args.only:
            raise BuildError("there is no GPU here: name some with --architectures")
    if args.only != Kernels.kind:
        recipes.append(Binding())

    notes: list[str] = []
    for recipe in recipes:
        if args.output:
            library = request.install(recipe, args.output)
        else:
            library = _library.find_current(recipe) or build(recipe)
        print(library.path)
        notes += library.notes
    for note in notes:
        print(f"{'error' if args.strict else 'warning'}: {note}", file=sys.stderr)
    return int(args.strict and bool(notes))


def _kernels(architectures: list[str], args: argparse.Namespace) -> Kernels:
    """What a first product would build, but for the options that are given."""
    flags = tuple(shlex.split(args.flags))
    options = {"spec": args.spec, "selection": args.tiles, "sample": args.sample, "flags": flags}
    given = {name: value for name, value in options.items() if value}
    return dataclasses.replace(_library.kernel_recipe(*architectures), **given).supported()
