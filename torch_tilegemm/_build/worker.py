"""Builds library.so from job.json, in the current folder, with torch.utils.cpp_extension.

The driver runs this as a script. It uses CppExtension for GPU sources too: CUDAExtension would link
torch's libraries into the kernels, and would run hipify over sources that are HIP already.
"""

import json
import logging
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any


def stop_with_driver() -> None:
    """No compiler may go on writing here once the driver, and so its lock, is gone."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGTERM)


def build(job: dict[str, Any]) -> None:
    import setuptools

    logging.disable()  # Its import warns wherever there is no GPU, which a build doesn't need.
    from torch.utils import cpp_extension

    logging.disable(logging.NOTSET)

    extension = cpp_extension.CppExtension(
        "library",
        job["sources"],
        include_dirs=[os.path.abspath("csrc")],
        extra_compile_args={"cxx": job["host_flags"], "nvcc": job["device_flags"]},
        extra_link_args=job["link_flags"],
    )
    if job["vendor"] is None:
        extension.libraries.remove("torch_python")
    else:
        extension.libraries = []
        extension.library_dirs = []
        extension.include_dirs = [os.path.abspath("csrc")]
        if job["toolkit"] != "/usr":
            extension.include_dirs.append(os.path.join(job["toolkit"], "include"))
        # cpp_extension looks only for its own torch's toolkit, and any torch can build kernels.
        cpp_extension.IS_HIP_EXTENSION = job["vendor"] == "hip"
        cpp_extension.CUDA_HOME = cpp_extension.ROCM_HOME = job["toolkit"]

    class Command(cpp_extension.BuildExtension):
        def get_ext_fullpath(self, ext_name: str) -> str:
            return os.path.abspath("library.so")

        def finalize_options(self) -> None:
            super().finalize_options()
            self.include_dirs: list[str] = []  # Not Python's: objects then serve every Python.

    command = Command(setuptools.Distribution({"ext_modules": [extension]}))
    command.build_temp = "objects"
    command.ensure_finalized()
    command.run()


def main() -> None:
    threading.Thread(target=stop_with_driver, daemon=True).start()
    job = json.loads(Path("job.json").read_text())
    sys.path[:] = job["python_path"]
    try:
        build(job)
    except Exception as error:  # The compiler has spoken; a traceback would bury it.
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
