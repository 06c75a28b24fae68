"""Each way to install, into a new environment, tried outside the checkout.

Every install shares this environment's build cache, so each binding is compiled only once.
"""

import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import pytest
import torch

from torch_tilegemm import _spec, _version
from torch_tilegemm._build import store, toolchain

pytestmark = pytest.mark.spawns

ROOT = Path(__file__).parents[2]
SOURCES = ["csrc", "specs", "tools", "torch_tilegemm"]
SOURCES += ["LICENSE", "MANIFEST.in", "pyproject.toml", "setup.py"]
OLDEST_TORCH = "torch==2.11.*"
NEWEST_TORCH = "torch=={}.{}.*".format(*_version.NEWEST_TESTED_TORCH)

FOR_HOPPER = {"TORCH_CUDA_ARCH_LIST": "9.0", "TILEGEMM_TILES": "wgmma_64x16"}
BUILD_KERNELS = ("-m", "torch_tilegemm", "build", "--only", "kernels")
# Loads each library in turn. The last is ours, and every symbol of it must resolve.
LOAD = "import ctypes, sys; assert [*map(ctypes.CDLL, sys.argv[1:])][-1].tilegemm_backend()"

release = pytest.mark.release

# The main job: a training step through the op, and the files that a rebuild needs.
USE = """
import json, pathlib, torch, torch_tilegemm
from torch_tilegemm import _library
from torch_tilegemm import _spec
a = torch.ones(4, 8, requires_grad=True)
torch.ops.tilegemm.gemm(a, torch.ones(8, 2), activation="relu").sum().backward()
assert a.grad.eq(2).all()
include = pathlib.Path(torch_tilegemm.get_include())
assert all((include / name).exists() for name in ("tile/gemm.h", "torch/ops.cpp", "hip/arch"))
assert _spec.load().tiles
binding = _library.load_binding()
print(json.dumps({"include": str(include), "binding": str(binding.path), "torch": binding.torch}))
"""


def run(*command, cwd, status=0, **variables):
    own = ("TILEGEMM_LIBRARIES", "PYTHONPATH", "TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH")
    environment = {name: value for name, value in os.environ.items() if name not in own}
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment | {"CUDA_VISIBLE_DEVICES": "", "PIP_NO_COMPILE": "0"} | variables,
        capture_output=True,
        text=True,
        timeout=3600,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stderr if status else result.stdout


class Environment:
    def __init__(self, folder, has_torch=True):
        """With torch, it sees the packages of the Python that runs the tests."""
        self.folder, self.python = folder, folder / "bin" / "python"
        creator = [ROOT / "tools/create_venv.py"] if has_torch else ["-m", "venv"]
        run(sys.executable, *creator, folder, cwd=folder.parent)
        (self.site,) = folder.glob("lib/*/site-packages")
        for link in self.site.glob("outer-environment.pth"):
            # As plain paths, which leave out an editable install of this very package.
            paths = [line.split("'")[1] for line in link.read_text().splitlines()]
            link.write_text(
                "\n".join(dict.fromkeys([*paths, str(Path(torch.__file__).parents[1])]))
            )

    def run(self, *arguments, **variables):
        return run(self.python, *arguments, cwd=self.folder, **variables)

    def pip(self, *arguments, **variables):
        return self.run("-m", "pip", "--disable-pip-version-check", *arguments, **variables)

    def use(self, **variables):
        facts = json.loads(self.run("-c", USE, **variables))
        assert facts["torch"].startswith(
            self.run("-c", "import torch; print(torch.__version__)").strip()
        )
        return facts

    def assert_ready(self, home=None):
        """Works as installed, with no rebuild."""
        facts = self.use(TILEGEMM_REBUILD="0")
        assert Path(facts["include"]).is_relative_to(home or self.folder)
        assert Path(facts["binding"]).is_relative_to(home or self.folder)

    def kernels(self):
        (library,) = self.site.glob("torch_tilegemm/_lib/kernels-*.so")
        return library

    def pose_torch(self, cuda=None, hip=None):
        """Gives it a torch of its own, made of links, that claims to be for another back end."""
        real, own = Path(torch.__file__).parent, self.site / "torch"
        for folder in (".", "lib"):
            (own / folder).mkdir()
            for path in (real / folder).iterdir():
                if path.name not in ("lib", "version.py", "__pycache__"):
                    (own / folder / path.name).symlink_to(path)
        claim = f"\ncuda, hip = {cuda!r}, {hip!r}\n"
        (own / "version.py").write_text((real / "version.py").read_text() + claim)


class BareMachine:
    """Hides every GPU toolkit of the real one from a copy of the sources."""

    def __init__(self, folder, source):
        self.bin, self.cache = folder / "bin", folder / "cache"
        self.bin.mkdir()
        for program in Path("/usr/bin").iterdir():
            if program.name not in ("nvcc", "hipcc"):
                (self.bin / program.name).symlink_to(program)
        finder = source / "torch_tilegemm/_build/toolchain.py"
        for home in ('"/usr/local/cuda"', '"/opt/rocm"'):
            assert home in finder.read_text()
            finder.write_text(finder.read_text().replace(home, '"/nonexistent"'))
        # Bindings are shared with other tests. Kernels are not, or no compiler would be needed.
        (self.cache / "libraries").mkdir(parents=True)
        for library in store.libraries(store.cache_folder(), "binding"):
            for path in (library.path, library.manifest):
                shutil.copy(path, self.cache / "libraries")
        self.variables = dict.fromkeys(["CUDA_HOME", "CUDA_PATH", "ROCM_HOME", "ROCM_PATH"], "")
        self.variables |= {"PATH": str(self.bin), "TILEGEMM_CACHE": str(self.cache)}

    def job(self, architecture):
        """What the build was told to do."""
        (file,) = self.cache.glob(f"work/kernels-{architecture}-*/job.json")
        return json.loads(file.read_text())


@pytest.fixture
def bare(tmp_path, source):
    return BareMachine(tmp_path, source)


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    folder.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            skipped = shutil.ignore_patterns("_lib", "__pycache__")
            shutil.copytree(ROOT / name, folder / name, ignore=skipped)
        else:
            shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path / "environment")
    shutil.rmtree(tmp_path / "environment")


@pytest.fixture
def empty(tmp_path):
    yield Environment(tmp_path / "empty", has_torch=False)
    shutil.rmtree(tmp_path / "empty")  # With a CUDA torch it holds several gigabytes.


def files_in(folder):
    return (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def test_folder(source, environment):
    expected = {*files_in(source / "torch_tilegemm")}
    expected |= {
        name / it for name in map(Path, ["csrc", "specs"]) for it in files_in(source / name)
    }
    environment.pip("install", source)
    shutil.rmtree(source)
    environment.assert_ready()
    assert expected <= {*files_in(environment.site / "torch_tilegemm")}
    (installed,) = importlib.metadata.distributions(
        name="torch_tilegemm", path=[str(environment.site)]
    )
    assert installed.version == _version.__version__
    assert "torch>=2.11" in installed.requires  # With no upper bound.
    assert "binding" in environment.run("-m", "torch_tilegemm", "info")
    assert "1x2x3" in environment.run("-m", "torch_tilegemm", "bench", "1x2x3", "--seconds", "0")


def test_wheel_from_an_sdist(source, environment, tmp_path):
    hook = "import sys; sys.path.insert(0, 'tools'); import build_backend as b; b.build_sdist('..')"
    environment.pip("install", "setuptools>=70.1")
    run(environment.python, "-c", hook, cwd=source)
    shutil.rmtree(source)
    environment.pip(
        "wheel", "--no-deps", "--no-cache-dir", "-w", tmp_path, *tmp_path.glob("*.tar.gz")
    )
    (wheel,) = tmp_path.glob("*-py3-none-linux_*.whl")
    environment.pip("install", wheel)
    environment.assert_ready()


@release
def test_editable(source, environment):
    environment.pip("install", "--editable", source)
    environment.assert_ready(home=source)


@release
def test_git_url(source, environment):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Test")):
        run("git", *command, cwd=source)
    environment.pip("install", f"git+{source.as_uri()}")
    environment.assert_ready()


@release
def test_no_network(source, environment):
    environment.pip("install", "setuptools>=70.1")
    environment.pip("install", "--no-index", source)
    environment.assert_ready()


@release
def test_no_torch_yet_then_both_ends_of_the_range(source, empty):
    """The build gets the newest torch, a CUDA build, while the same command installs the oldest."""
    empty.pip("install", source, OLDEST_TORCH)
    assert empty.use()["torch"].startswith("2.11.")
    run_op_tests(empty)
    empty.pip("install", "--upgrade", NEWEST_TORCH)
    assert empty.use()["torch"].startswith(NEWEST_TORCH.removeprefix("torch==").rstrip("*"))
    run_op_tests(empty)
    empty.pip("install", "--force-reinstall", "--no-deps", source)  # Now beside a CUDA torch.
    empty.assert_ready()


def run_op_tests(environment):
    environment.pip("install", "expecttest", "hypothesis", "pytest-xdist", "peft", "transformers")
    tests = [ROOT / "tests" / name for name in ("ops", "program", "blocks", "compiler", "patch")]
    environment.run("-m", "pytest", "-p", "no:cacheprovider", "-k", "not emulat", *tests)


@release
def test_wheel_built_for_another_torch(source, environment, empty, tmp_path):
    """`python -m build` sees no target, and a cached wheel may come from any environment."""
    empty.pip("install", "build")
    other = OLDEST_TORCH if torch.__version__ >= "2.12" else NEWEST_TORCH
    (tmp_path / "constraints").write_text(other)
    constraints = dict.fromkeys(
        ["PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"], str(tmp_path / "constraints")
    )
    empty.run("-m", "build", "--wheel", "--outdir", tmp_path, source, **constraints)
    environment.pip("install", *tmp_path.glob("*.whl"))
    assert not Path(environment.use()["binding"]).is_relative_to(environment.folder)


@release
def test_uv(source, environment):
    """uv builds in an environment of its own, with the newest torch."""
    environment.pip("install", "uv")
    environment.run(
        "-m", "uv", "pip", "install", "--python", environment.python, "--no-deps", source
    )
    assert Path(environment.use()["include"]).is_relative_to(environment.folder)


@release
def test_docker_build_compiles_every_tile_once(source, environment):
    """No GPU, and TORCH_CUDA_ARCH_LIST. sm_90 has nearly every tile, and the rest are added."""
    environment.pip("install", source, TORCH_CUDA_ARCH_LIST="9.0")
    environment.assert_ready()
    built = json.loads(environment.kernels().with_suffix(".json").read_text())
    assert any(name.startswith("wgmma") for name in built["tiles"])
    assert built["notes"] == [] and built["size"] <= 30e6

    for tile in _spec.load().tiles:
        if tile.name not in built["tiles"] and tile.architectures[0].startswith("sm_"):
            options = ("--architectures", tile.architectures[0], "--tiles", tile.name)
            environment.run(*BUILD_KERNELS, "--strict", *options)


@release
@pytest.mark.parametrize("requirement", [OLDEST_TORCH, NEWEST_TORCH])
def test_cuda_torch_and_no_toolkit(source, empty, bare, requirement):
    """The install borrows a compiler, and a rebuild says how to get one for good."""
    empty.pip("install", requirement)
    before = set(empty.pip("freeze").splitlines())
    empty.pip("install", source, **bare.variables, **FOR_HOPPER)
    empty.assert_ready()
    empty.run("-c", LOAD, empty.kernels())
    assert "pip-build-env" in bare.job("sm_90")["device_compiler"]

    rebuild = (*BUILD_KERNELS, "--architectures", "8.0", "--tiles", "mma_64x64")
    advice = empty.run(*rebuild, status=1, **bare.variables).splitlines()[-1]
    run(*shlex.split(advice), cwd=empty.folder)
    empty.run("-c", LOAD, empty.run(*rebuild, **bare.variables).strip())
    assert bare.job("sm_80")["device_compiler"] == str(empty.site / "nvidia/cu13/bin/nvcc")
    # torch 2.16 brings CCCL's headers at any version, and the advice takes the compiler's.
    changed = before - set(empty.pip("freeze").splitlines())
    assert {line.partition("==")[0] for line in changed} <= {"nvidia-cuda-cccl"}
    empty.pip("check")


@release
def test_no_torch_and_no_toolkit(source, empty, bare):
    """As for any builder that sees no target, such as uv."""
    empty.pip("install", "--no-deps", source, **bare.variables, **FOR_HOPPER)
    empty.run("-c", LOAD, empty.kernels())
    assert "pip-build-env" in bare.job("sm_90")["device_compiler"]


@release
def test_oldest_cuda_as_the_error_says_to_install_it(source, environment, bare, tmp_path):
    version = ".".join(map(str, toolchain.OLDEST_CUDA))
    environment.pose_torch(cuda=version)
    error = environment.pip("install", source, status=1, **bare.variables, **FOR_HOPPER)
    (packages,) = re.findall(r"conda install (.*)", error)
    run("micromamba", "create", "-y", "-p", tmp_path / "conda", *packages.split(), cwd=tmp_path)
    (bare.bin / "nvcc").symlink_to(tmp_path / "conda/bin/nvcc")
    environment.pip("install", source, **bare.variables, **FOR_HOPPER)
    environment.run("-c", LOAD, environment.kernels())
    info = environment.run("-m", "torch_tilegemm", "info", **bare.variables)
    assert f"{tmp_path}/conda/bin/nvcc {version}" in info


@release
@pytest.mark.parametrize(
    "runtime", ["torch/lib/libamdhip64.so", "_rocm_sdk_core/lib/libamdhip64.so.7"]
)
def test_rocm_wheel_layouts(source, environment, bare, runtime):
    """Either torch holds the runtime and the system hipcc, or AMD's SDK wheel holds both."""
    rocm = ROOT / "build/rocm"
    with filelock.FileLock(ROOT / "build/rocm.lock"):
        run(ROOT / ".ci/rocm-toolchain", rocm, cwd=ROOT, PYTHON=sys.executable)
    environment.pose_torch(hip="7.1.0")
    if runtime.startswith("torch"):
        (bare.bin / "hipcc").symlink_to(rocm / "bin/hipcc")
    else:
        sdk = environment.site / "_rocm_sdk_core"
        shutil.copytree(rocm / "conda/lib/amdgcn", sdk / "lib/llvm/amdgcn")
        for name in ("bin", "include", "share"):
            shutil.copytree(rocm / name, sdk / name)
    real_runtime = (rocm / "lib/libamdhip64.so").resolve()
    (environment.site / runtime).symlink_to(real_runtime)

    wanted = {"PYTORCH_ROCM_ARCH": "gfx942", "TILEGEMM_TILES": "mfma_128x64"}
    environment.pip("install", source, **bare.variables, **wanted)
    environment.assert_ready()
    assert str(environment.site / runtime) in bare.job("gfx942")["link_flags"]
    environment.run("-c", LOAD, real_runtime, environment.kernels())
