"""Builds the compatibility clients outside the checkout, by each route that a user has, and runs them."""

import shlex
import shutil

import pytest
from tools import GREETING, ROOT, VERSION, build_project, info, library_folder, need, run


@pytest.mark.parametrize("language", ["c", "cpp"])
def test_find_package(prefix, user, language):
    build = build_project(user / language, f"-DCMAKE_PREFIX_PATH={prefix}")
    assert run(build / f"{language}_client", user / "files") == GREETING


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_components_under_the_installed_launcher(prefix, user, device):
    found = info(prefix)
    if not found["nccl"]["version"]:
        pytest.skip("this build has no NCCL")
    if device == "cuda" and not found["cuda"]["gpus"]:
        pytest.skip("there is no GPU")
    client = build_project(user / "components", f"-DCMAKE_PREFIX_PATH={prefix}") / "components_client"
    # NCCL refuses two ranks on one GPU of one host, so each poses as a host.
    rank = ["sh", "-c", 'NCCL_HOSTID=rank$RANK exec "$0" "$1"', client, device]
    launcher = [prefix / "bin/gradwire-mpirun", "--ranks-per-host", "3", "--interface", "lo"]
    assert GREETING in run(*launcher, "--", *rank, cwd=user, NCCL_IB_DISABLE="1")


@pytest.mark.parametrize(
    ("demand", "option", "cause"),
    [
        ("COMPONENTS blas", "", "No component blas: the components are cuda, linalg, mpi and nccl"),
        (
            "COMPONENTS mpi",
            "-DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON",
            "No component mpi: MPI for C\\+\\+ was not",
        ),
        ("99", "", f"version: {VERSION}"),
    ],
    ids=["unknown", "no_mpi", "too_new"],
)
def test_what_the_package_lacks_is_named(prefix, user, demand, option, cause):
    text = f"cmake_minimum_required(VERSION 3.25)\nproject(p C)\nfind_package(gradwire {demand} REQUIRED)\n"
    (user / "CMakeLists.txt").write_text(text)
    with pytest.raises(AssertionError, match=cause.replace(" ", r"\s+")):
        build_project(user, f"-DCMAKE_PREFIX_PATH={prefix}", *option.split())


@pytest.mark.parametrize(
    ("compiler", "source", "packages"),
    [
        ("cc -std=c99 -pthread", "client.c", "gradwire"),
        (
            "mpicxx -std=c++20 -Wall -Wextra -Werror -DOMPI_SKIP_MPICXX",
            "components_client.cpp",
            "gradwire-linalg gradwire-mpi gradwire-nccl",
        ),
    ],
)
def test_pkg_config(prefix, user, compiler, source, packages):
    need("pkg-config")
    libraries = library_folder(prefix)
    search = {"PKG_CONFIG_PATH": str(libraries / "pkgconfig")}
    assert run("pkg-config", "--modversion", "gradwire", **search) == f"{VERSION}\n"
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", *packages.split(), **search))
    run(*compiler.split(), source, *flags, "-lm", "-o", "client", cwd=user)
    assert run(user / "client", "files", cwd=user, LD_LIBRARY_PATH=str(libraries)) == GREETING


def test_fetch_content(user, tmp_path):
    """From a repository with the working tree's files. It is a debug build for the CPU, to save time."""
    need("git")
    origin = tmp_path / "origin"
    for folder in ("cmake", "include", "src"):
        shutil.copytree(ROOT / folder, origin / folder)
    shutil.copy(ROOT / "CMakeLists.txt", origin)
    run("git", "init", "--initial-branch=main", cwd=origin)
    run("git", "add", ".", cwd=origin)
    run(
        "git", "-c", "user.name=test", "-c", "user.email=", "commit", "--no-gpg-sign", "-m", "Add", cwd=origin
    )

    options = ["-DGRADWIRE_CUDA=OFF", "-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_CXX_FLAGS_DEBUG="]
    build = build_project(user / "fetch", f"-DGRADWIRE_URL={origin.as_uri()}", *options)
    for language in ("c", "cpp"):
        assert run(build / f"{language}_client", user / f"{language} files") == GREETING
    assert {path.name for path in build.rglob("*.so")} == {"libgradwire.so"}, "only what is linked is built"

    # The same library serves a parent in C alone, so it is not compiled again.
    project = user / "fetch/CMakeLists.txt"
    lines = project.read_text().replace("LANGUAGES C CXX", "LANGUAGES C").splitlines(keepends=True)
    project.write_text("".join(line for line in lines if "cpp_client" not in line))
    (build / "c_client").unlink()
    assert run(build_project(user / "fetch") / "c_client", user / "more files") == GREETING
