"""What cmake --install and CPack deliver."""

import re
from pathlib import Path

import pytest
from tools import BUILD, CMAKE, ROOT, VERSION, info, library_folder, need, run

COMPONENTS = ["gradwire_linalg", "gradwire_mpi", "gradwire_nccl"]


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()}


def symbols(binary, *options, kinds="A-Za-z"):
    listing = run("nm", "--defined-only", "--demangle", *options, binary)
    return set(re.findall(rf"^\w+ [{kinds}] (.+)$", listing, re.MULTILINE))


def dynamic(binary, tag):
    return re.findall(rf"\({tag}\).*\[(.+)\]", run("readelf", "--dynamic", binary))


@pytest.mark.parametrize("name", ["gradwire", *COMPONENTS])
def test_a_library_is_versioned_and_exports_only_what_the_headers_declare(prefix, name):
    library = library_folder(prefix) / f"lib{name}.so"
    assert library.resolve().name == f"lib{name}.so.{VERSION}"
    assert dynamic(library, "SONAME") == [f"lib{name}.so.0"]

    code = re.sub(r"//.*", "", "".join(path.read_text() for path in prefix.glob("include/**/*.h*")))
    declared = set(re.findall(r"\w+", code)) - set(re.findall(r'"hidden"\)\]\] (\w+)', code))
    exported = symbols(library, "--dynamic")
    assert exported
    for symbol in exported:
        qualified = re.search(r"(?:^| )(gradwire[\w:~]*)", symbol)
        assert qualified and set(re.findall(r"\w+", qualified[1])) <= declared, symbol


def test_every_function_of_the_c_header_is_exported(prefix):
    code = "".join(path.read_text() for path in prefix.glob("include/gradwire/*.h"))
    declared = set(re.findall(r"\b(gradwire_\w+)\(", code))
    exported = symbols(library_folder(prefix) / "libgradwire.so", "--dynamic")
    assert {symbol for symbol in exported if symbol.startswith("gradwire_")} == declared


def test_each_public_function_exists_once(prefix):
    """A second copy, in a component or the program, would have state of its own."""
    libraries = list(library_folder(prefix).glob("*.so"))
    for library in libraries:
        functions = symbols(library, "--dynamic", kinds="T")
        for other in {*libraries, prefix / "bin/gradwire"} - {library}:
            assert not functions & symbols(other), other.name


def test_the_main_library_loads_without_mpi_nccl_blas_or_a_driver(prefix):
    needed = {name.split(".")[0] for name in dynamic(library_folder(prefix) / "libgradwire.so", "NEEDED")}
    runtime = {"libc", "libdl", "libgcc_s", "libgomp", "libm", "libomp", "libpthread", "librt", "libstdc++"}
    assert {name for name in needed if not name.startswith("ld-")} <= runtime


def test_the_program_uses_the_installed_libraries(prefix):
    assert info(prefix)["version"] == VERSION
    loaded = re.findall(r"libgradwire\S* => (.+) \(", run("ldd", prefix / "bin/gradwire"))
    assert [Path(path).resolve().parent for path in loaded] == [library_folder(prefix)] * 4


@pytest.mark.parametrize("name", ["cluster", "mpirun", "slurm"])
def test_a_launcher_runs_through_its_link(prefix, name):
    assert run(prefix / f"bin/gradwire-{name}", "--help", cwd="/").startswith("Usage:")
    assert files_in(prefix / "share/gradwire/launch/parts") == files_in(ROOT / "launch/parts")


def test_the_deb_and_the_tarball_hold_the_installed_files(prefix, tmp_path):
    need("dpkg-shlibdeps", "file")
    run(Path(CMAKE).with_name("cpack"), "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path)
    (deb,), (tarball,) = tmp_path.glob("*.deb"), tmp_path.glob("*.tar.gz")
    run("dpkg-deb", "--extract", deb, tmp_path / "deb")
    run("tar", "--extract", "--file", tarball, "--one-top-level=tar", "--strip-components=1", cwd=tmp_path)
    for unpacked in (tmp_path / "deb/usr", tmp_path / "tar"):
        assert files_in(unpacked) == files_in(prefix)
        assert info(unpacked)["version"] == VERSION
    assert run("dpkg-deb", "--field", deb, "Version") == f"{VERSION}\n"
    assert re.search("libopenblas.*libopenmpi", run("dpkg-deb", "--field", deb, "Depends"))
    links_nccl = "libnccl.so.2" in dynamic(library_folder(prefix) / "libgradwire_nccl.so", "NEEDED")
    assert ("libnccl2" in run("dpkg-deb", "--field", deb, "Recommends")) == links_nccl
