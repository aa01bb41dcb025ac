"""Dependencies point down only. docs/design.md has the same table."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]

USES = {
    "core": [],
    "memory": ["core"],
    "arrays": ["memory"],
    "linalg": ["arrays"],
    "encode": ["memory"],
    "comm": ["memory"],
    "share": ["encode", "comm"],
    "commands": ["share"],
    "capi": ["commands"],
    "cli": ["commands", "linalg"],
}
PUBLIC_HEADERS = {
    "core": "device dtype error",
    "memory": "buffer view",
    "arrays": "allocators array_file constant_cache mirrored_buffer shared_buffer workspace",
    "linalg": "linalg",
    "encode": "codec nd4j",
    "comm": "mpi nccl transport",
    "share": "sharer",
    "capi": "detail gradwire",
}
# The program uses the public API, and of the insides only these helpers.
OPEN_TO_THE_PROGRAM = (
    "gradwire/",
    "cli/",
    "commands/",
    "core/",
    "linalg/cuda/libraries.hpp",
    "memory/file.hpp",
)
# Where other projects' headers may be included.
FOREIGN = {
    r"mpi(-ext)?\.h": r"src/comm/mpi/|src/cli/|include/gradwire/mpi\.hpp",
    r"nccl\.h": r"src/comm/nccl/",
    r"cuda_(bf|fp)16\.h": r"src/.*/cuda/|src/core/floats\.hpp",  # It is shared with kernels.
    r"cu(da|blas|solver)\w*\.h|(cub|cuda|thrust|nvtx3)/": r"src/.*/(cuda|nccl)/",
    r"cblas\.h|lapacke\.h": r"src/(cli/bench/)?linalg/cpu/",
}


def below(module):
    return {module}.union(*map(below, USES[module]))


def module_of(name):
    """Of a file, by the name under which it is included."""
    folder, first = re.match(r"(\w+)/(\w+)", name).groups()
    if folder != "gradwire":
        return folder
    (module,) = [module for module, headers in PUBLIC_HEADERS.items() if first in headers.split()]
    return module


def may_include(path, header):
    for pattern, places in FOREIGN.items():
        if re.match(pattern, header):
            return bool(re.match(places, path))
    if not re.match(r"(gradwire|{})/".format("|".join(USES)), header):
        return not header.endswith((".hpp", ".cuh")) or header.startswith(("CLI/", "nlohmann/"))
    module = module_of(path.partition("/")[2])
    if path.startswith("include/") and not header.startswith("gradwire/"):
        return False
    if module == "cli" and not header.startswith(OPEN_TO_THE_PROGRAM):
        return False
    return module_of(header) in below(module)


def test_c_and_cpp():
    includes = [
        (str(path.relative_to(ROOT)), header)
        for folder in ("include", "src")
        for path in (ROOT / folder).rglob("*.[ch]*")
        for header in re.findall(r'^#include ["<](.+?)[">]', path.read_text(), re.MULTILINE)
    ]
    assert len(includes) > 1000
    assert [pair for pair in includes if not may_include(*pair)] == []


@pytest.mark.parametrize(
    ("path", "header"),
    [
        ("src/encode/codec.cpp", "gradwire/transport.hpp"),
        ("src/comm/add.cpp", "encode/layout.hpp"),
        ("src/comm/add.cpp", "gradwire/gradwire.h"),
        ("src/core/floats.hpp", "cuda_runtime.h"),
        ("src/core/device.cpp", "gradwire/view.hpp"),
        ("src/share/sharer.cpp", "gradwire/linalg/blas.hpp"),
        ("src/share/sharer.cpp", "gradwire/workspace.hpp"),
        ("src/share/sharer.cpp", "../cli/job.hpp"),
        ("src/share/sharer.cpp", "mpi.h"),
        ("src/share/sharer.cpp", "cuda_runtime.h"),
        ("src/cli/main.cpp", "share/plan/route.hpp"),
        ("include/gradwire/codec.hpp", "gradwire/sharer.hpp"),
        ("include/gradwire/codec.hpp", "core/fail.hpp"),
    ],
)
def test_an_include_that_points_up_or_across_is_caught(path, header):
    assert not may_include(path, header)


def test_the_python_package_needs_pytorch_only_in_its_subpackage():
    sources = {path.name: path.read_text() for path in (ROOT / "python/gradwire").glob("*.py")}
    upward = re.compile(r"^(import|from) (\.|gradwire\.)?torch\b", re.MULTILINE)
    assert sources
    assert [name for name, text in sources.items() if upward.search(text)] == []
