"""Puts the libraries, and the sources to rebuild them from, into the package."""

import os
import shutil
import sys
import tempfile
import types
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


def build_libraries(folder: Path) -> None:
    # An empty stand-in for the package, whose __init__ would load the libraries yet to be built.
    package = types.ModuleType("torch_tilegemm")
    package.__path__ = [str(ROOT / "torch_tilegemm")]
    sys.modules["torch_tilegemm"] = package
    from torch_tilegemm._build import Binding, BuildError, request
    from torch_tilegemm._paths import cache

    scratch = tempfile.TemporaryDirectory()
    try:
        cache().mkdir(parents=True, exist_ok=True)
    except OSError:  # As for a user with no home in a container.
        os.environ["TILEGEMM_CACHE"] = scratch.name

    try:
        kernels = request.kernels_from_environment()
        shutil.rmtree(folder, ignore_errors=True)
        if kernels:
            request.install(kernels, folder)
        request.install(Binding(), folder)
    except (BuildError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    finally:
        scratch.cleanup()


class BuildPackage(build_py):
    def run(self) -> None:
        if self.editable_mode:
            package = ROOT / "torch_tilegemm"
        else:
            package = Path(self.build_lib) / "torch_tilegemm"
            shutil.rmtree(package, ignore_errors=True)
            super().run()
            for name in ("csrc", "specs"):
                shutil.copytree(ROOT / name, package / name)
        # setuptools turns any Exception here into a warning in an editable install; an exit counts.
        build_libraries(package / "_lib")


class BinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):
    """Neither library uses Python's C API."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    distclass=BinaryDistribution,
    cmdclass={"build_py": BuildPackage, "bdist_wheel": WheelForAnyPython},
)
