"""Where the program is, and pytest's hook for cases that it cannot run here. For tests/launch too."""

import functools
import json
import os
import subprocess
from pathlib import Path

import pytest

PROGRAM = Path(os.environ.get("GRADWIRE_PROGRAM", Path(__file__).parents[2] / "build/bin/gradwire")).resolve()
ON_THIS_HOST = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader", "OMPI_MCA_osc": "^ucx"}


@functools.cache
def _info():
    command = [PROGRAM, "info", "--json"]
    return json.loads(subprocess.check_output(command, env=os.environ | ON_THIS_HOST, timeout=120))


@pytest.fixture
def info():
    """The document of `gradwire info`."""
    return _info()


def pytest_runtest_setup(item):
    """Skips a case that has "cuda" or "nccl" in its name, where that is missing."""
    for component in ("cuda", "nccl"):
        if component in item.name and not _info()[component]["available"]:
            pytest.skip(_info()[component]["why_unavailable"])
