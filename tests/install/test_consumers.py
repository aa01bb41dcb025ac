"""Builds the compatibility clients outside the checkout, by each route that a user has, and runs them."""

import os
import re
import shlex
import shutil

import pytest
from tools import CMAKE, GREETING, ROOT, VERSION, build_project, info, library_folder, need, run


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


@pytest.fixture
def fetching(tmp_path):
    """Options that fetch the working tree's files from a repository, for a quick debug build for the CPU."""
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

    quick = ["-DGRADWIRE_CUDA=OFF", "-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_CXX_FLAGS_DEBUG="]
    return [f"-DGRADWIRE_URL={origin.as_uri()}", *quick]


def reduce_to_c(project):
    lists = project / "CMakeLists.txt"
    lines = lists.read_text().replace("LANGUAGES C CXX", "LANGUAGES C").splitlines(keepends=True)
    lists.write_text("".join(line for line in lines if "cpp_client" not in line))


def test_fetch_content_compiles_a_module_and_a_client_and_plans_one_library(user, fetching):
    project, build = user / "fetch", user / "fetch/build"
    run(CMAKE, "-S", project, "-B", build, "-G", "Ninja", *fetching)
    planned = run("ninja", "-C", build, "-n")
    assert re.findall(r"shared library \S*?(\w+)\.so", planned) == ["libgradwire"]
    run("ninja", "-C", build, "gradwire_core", f"{user / 'client.c'}^")

    reduce_to_c(project)
    run(CMAKE, build)
    assert "Linking C executable c_client" in run("ninja", "-C", build, "-n")


@pytest.mark.skipif(not os.environ.get("GRADWIRE_ALL_INSTALLS"), reason="set GRADWIRE_ALL_INSTALLS=1")
def test_fetch_content_builds_clients_that_run(user, fetching):
    """No compiler cache has this library's objects, since its paths differ."""
    build = build_project(user / "fetch", *fetching)
    for language in ("c", "cpp"):
        assert run(build / f"{language}_client", user / f"{language} files") == GREETING

    # The same library serves a parent in C alone, so it is not compiled again.
    reduce_to_c(user / "fetch")
    (build / "c_client").unlink()
    assert run(build_project(user / "fetch") / "c_client", user / "more files") == GREETING
