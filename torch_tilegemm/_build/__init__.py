"""The one build routine, behind `pip install`, the `build` command and the automatic rebuild.

recipes    what goes into the binding and into a kernel library
request    what the environment asks for, and installing it
targets    which GPU architectures to build for
toolchain  the compilers, and how many of them may run at once
driver     locks a work folder, fills it and follows the build
worker     the child process that runs torch.utils.cpp_extension
launcher   stands in front of each GPU compiler call
store      finished libraries and the manifests that describe them
"""

from .driver import build
from .recipes import Binding, Kernels
from .store import Library
from .toolchain import BuildError

__all__ = ["Binding", "BuildError", "Kernels", "Library", "build"]
