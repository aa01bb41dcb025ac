"""Installs the package with pip, as a user would, and uses it from a new virtual environment.

One wheel is built, offline. GRADWIRE_ALL_INSTALLS=1 adds the other routes, which use pip's index and compile
the library anew; that from git takes the last commit. They hide nvcc in a mount namespace of their own.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SET_BY_HAND = ("GRADWIRE_LIBRARY", "PYTHONPATH")

AVERAGE = """
from concurrent.futures import ThreadPoolExecutor
import gradwire
import numpy as np

gradients = np.random.default_rng(1).standard_normal((3, 200_000), np.float32)

def rank(transport, gradient):
    tensors = [gradwire.TensorSpec("w", gradient.size)]
    with gradwire.Sharer(transport, tensors, exchange="gather", threads=2) as sharer:
        sharer.average([gradient])
        return sharer.residual("w")

results = gradients.copy()
with ThreadPoolExecutor(3) as pool:
    residuals = np.stack(list(pool.map(rank, gradwire.in_process_transports(3, timeout=60), results)))
assert results.any() and residuals.any() and (results == results[0]).all()
np.testing.assert_allclose(results[0] + residuals.mean(0), gradients.mean(0), atol=1e-5)
"""

WITH_TORCH = """
torch.set_num_threads(2)
assert torch.ones(1 << 22).sum() == 1 << 22
mapped = {line.split()[-1] for line in open("/proc/self/maps")}
assert len([path for path in mapped if path.rpartition("/")[2].startswith("libgomp.so")]) <= 1, mapped
"""

ASK_FOR_A_GPU = """
import gradwire
try:
    gradwire.Codec([gradwire.TensorSpec("w", 1000)], device="cuda:0")
except gradwire.Error as error:
    print(error)
"""

HIDE_THE_TOOLKIT = """
for toolkit in /usr/local/cuda*/; do [[ ! -d $toolkit ]] || mount -t tmpfs none "$toolkit"; done
type -aP nvcc | while read -r nvcc; do mount --bind /dev/null "$nvcc"; done
exec "$@"
"""
WITHOUT_NVCC = ("unshare", "--map-root-user", "--mount", "bash", "-ec", HIDE_THE_TOOLKIT, "-")

all_routes = pytest.mark.skipif(
    not os.environ.get("GRADWIRE_ALL_INSTALLS"), reason="set GRADWIRE_ALL_INSTALLS=1"
)


def run(*command, cwd=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in SET_BY_HAND} | variables
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Environment:
    def __init__(self, folder):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.folder = folder
        self.python = folder / "bin" / "python"
        self.packages = next(folder.glob("lib/python*/site-packages"))

    def install(self, *arguments, under=(), **variables):
        run(*under, sys.executable, "-m", "pip", "--python", self.python, "install", *arguments, **variables)

    def run(self, code, **variables):
        return run(self.python, "-c", code, cwd=self.folder, **variables)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    pytest.importorskip("scikit_build_core")
    folder = tmp_path_factory.mktemp("wheel")
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "wheel", *offline, "--wheel-dir", folder, ROOT)
    (wheel,) = folder.iterdir()
    return wheel


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """It has the wheel and this interpreter's NumPy, and nothing else."""
    environment = Environment(tmp_path_factory.mktemp("environment"))
    environment.install("--no-index", "--no-deps", wheel)
    for folder in Path(find_spec("numpy").origin).parents[1].glob("numpy*"):
        (environment.packages / folder.name).symlink_to(folder)
    return environment


def test_the_wheel_serves_any_python_3_and_has_the_librarys_version(wheel, installed):
    version = installed.run("import gradwire; print(gradwire.version())").strip()
    assert wheel.name == f"gradwire-{version}-py3-none-{sysconfig.get_platform().replace('-', '_')}.whl"


def test_the_wheel_holds_the_package_and_one_library(wheel):
    sources = {str(path.relative_to(ROOT / "python")) for path in ROOT.glob("python/gradwire/**/*.py")}
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    assert names == sources | {"gradwire/libgradwire.so", "gradwire/py.typed"}


def test_the_library_needs_only_the_c_runtime_and_openmp(installed):
    dynamic = run("readelf", "--dynamic", installed.packages / "gradwire" / "libgradwire.so", LC_ALL="C")
    needed = set(re.findall(r"\(NEEDED\).*\[lib(.+)\.so", dynamic))
    assert "c" in needed
    assert needed <= {"c", "dl", "gcc_s", "gomp", "m", "pthread", "rt", "stdc++"}
    assert "PATH)" not in dynamic


def test_three_ranks_average_without_pytorch(installed):
    installed.run(f"import importlib.util\nassert not importlib.util.find_spec('torch')\n{AVERAGE}")


def test_info_and_plan_need_only_the_wheel(installed):
    module = (installed.python, "-m", "gradwire")
    assert json.loads(run(*module, "info", "--json", cwd=installed.folder))["cpu"]["threads"] > 0
    job = ("--parameters=124M", "--ranks=16", "--link=1gbit", "--step-ms=130")
    assert "sharded at 1 bit wins" in run(*module, "plan", *job, cwd=installed.folder)


@pytest.mark.parametrize("order", ["gradwire, torch", "torch, gradwire"])
def test_either_order_of_imports_works(installed, order):
    torch = pytest.importorskip("torch")
    code = f"import site\nsite.addsitedir({str(Path(torch.__file__).parents[1])!r})\nimport {order}\n"
    where = installed.run(f"{code}import gradwire.torch\n{AVERAGE}{WITH_TORCH}print(gradwire.__file__)")
    assert Path(where.strip()).is_relative_to(installed.packages)


def test_asking_for_a_gpu_that_is_not_there_names_the_cause(installed):
    message = installed.run(ASK_FOR_A_GPU, CUDA_VISIBLE_DEVICES="")
    assert re.match(r"cuda:0 is unavailable: .*(driver|GPU|CUDA|device)", message)


def build_sdist(folder):
    pytest.importorskip("scikit_build_core")
    code = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", code, folder, cwd=ROOT)
    return next(folder.glob("*.tar.gz"))


@all_routes
@pytest.mark.parametrize("route", ["checkout", "sdist", "git"])
def test_without_nvcc_pip_installs_for_the_cpu_alone(route, tmp_path):
    source = {"checkout": ROOT, "git": f"git+{ROOT.as_uri()}"}.get(route) or build_sdist(tmp_path)
    environment = Environment(tmp_path / "environment")
    environment.install("--no-cache-dir", source, under=WITHOUT_NVCC, CMAKE_ARGS="", GRADWIRE_CUDA="AUTO")
    environment.run(AVERAGE)
    assert "has no CUDA back end" in environment.run(ASK_FOR_A_GPU)


@all_routes
def test_without_nvcc_a_demand_for_cuda_fails(tmp_path):
    with pytest.raises(AssertionError, match="no nvcc 12 or newer"):
        Environment(tmp_path).install(ROOT, under=WITHOUT_NVCC, CMAKE_ARGS="", GRADWIRE_CUDA="ON")


@all_routes
@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDACXX"])
def test_a_toolkit_that_is_named_comes_before_that_on_the_path(variable, tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("there is no nvcc")
    toolkit = tmp_path / "toolkit"
    toolkit.symlink_to(Path(shutil.which("nvcc")).resolve().parents[1])
    nvcc = toolkit / "bin" / "nvcc"
    options = [f"-DGRADWIRE_{part}=OFF" for part in ("LINALG", "MPI", "NCCL", "PROGRAM", "TESTS")]
    value = str(toolkit if variable == "CUDA_HOME" else nvcc)
    output = run("cmake", "-S", ROOT, "-B", tmp_path / "build", "-LA", *options, **{variable: value})
    assert "CUDA back end ON" in output
    assert f"CUDAToolkit_NVCC_EXECUTABLE:FILEPATH={nvcc}" in output
