"""What a profiler sees of gradwire train."""

import re

import pytest
from conftest import CPU
from images import make_arrays, write


@pytest.mark.parametrize("exchange", ["gather", "sharded"])
def test_nvtx_ranges_name_the_phases(gradwire, info, exchange):
    if info["cuda"]["version"] is None:
        pytest.skip("this build has no CUDA back end")
    data = write(gradwire.folder / "data", make_arrays())
    profiler = {"NVTX_INJECTION64_PATH": str(gradwire.path.parent / "tests/libprofiler.so")}
    result = gradwire.run(
        "train", *CPU, "--data", data, "--epochs", 1, "--exchange", exchange, ranks=3, env=profiler
    )
    assert result.returncode == 0, result.stderr
    phases = {f"gradwire bucket > gradwire {phase}" for phase in ("encode", "exchange", "decode")}
    others = {f"gradwire {name}" for name in ("bucket", "wait", "review")}
    assert set(re.findall(r"range: (.+)", result.stderr)) == phases | others
