"""Runs the gradwire program as a user would, alone or under mpirun."""

import functools
import json
import os
import subprocess
from pathlib import Path

import pytest

PROGRAM = Path(os.environ.get("GRADWIRE_PROGRAM", Path(__file__).parents[2] / "build/bin/gradwire")).resolve()
MPIRUN = os.environ.get("GRADWIRE_MPIRUN", "mpirun")
SKIPPED_STATUS = 77

# Any user, any number of cores, and no traffic beyond loopback.
ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_osc": "^ucx",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_DEBUG": "WARN",  # It prints to stdout, which must stay one JSON document.
}


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


class Program:
    """`ranks=None` runs without mpirun. In `env`, None removes a variable."""

    def __init__(self, folder):
        self.folder = folder
        self.path = PROGRAM

    def run(self, *args, ranks=None, mpirun=(), env=None, timeout=120):
        """Returns the CompletedProcess, whatever its status."""
        launcher = [] if ranks is None else [MPIRUN, "-np", ranks, *mpirun]
        command = [str(word) for word in (*launcher, self.path, *args)]
        variables = {**os.environ, **ENVIRONMENT, **(env or {})}
        with subprocess.Popen(
            command,
            cwd=self.folder,
            env={name: value for name, value in variables.items() if value is not None},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="surrogateescape",
        ) as process:
            try:
                stdout, stderr = process.communicate(timeout=timeout)
            except subprocess.TimeoutExpired:
                process.terminate()  # Unlike SIGKILL, this lets mpirun end its ranks.
                raise
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def text(self, *args, **options):
        """Expects success, and returns stdout."""
        result = self.run(*args, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def json(self, *args, **options):
        """Adds --json, and expects success and exactly one strict JSON document."""
        text = self.text(*args, "--json", **options)
        return json.loads(text.encode("utf-8"), parse_constant=_not_json)

    def error(self, *args, **options):
        """Expects a failure that is no crash, with empty stdout and one message, which it returns."""
        result = self.run(*args, **options)
        assert result.returncode in (1, 2), result
        assert result.stdout == ""
        messages = [line for line in result.stderr.splitlines() if line.startswith("gradwire: ")]
        assert len(messages) == 1, result.stderr
        return messages[0].removeprefix("gradwire: ")


@pytest.fixture
def gradwire(tmp_path):
    """The program, with the test's tmp_path as its working directory."""
    return Program(tmp_path)


@functools.cache
def _info():
    return Program(None).json("info")


@pytest.fixture
def info():
    """The document of `gradwire info`."""
    return _info()


def pytest_runtest_setup(item):
    """Skips a case that has "cuda" or "nccl" in its name, where that is missing."""
    for component in ("cuda", "nccl"):
        if component in item.name and not _info()[component]["available"]:
            pytest.skip(_info()[component]["why_unavailable"])


def pytest_sessionfinish(session, exitstatus):
    """A run in which nothing passed is not a pass."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if (
        exitstatus == pytest.ExitCode.OK
        and not session.config.option.collectonly
        and "passed" not in reporter.stats
    ):
        session.exitstatus = SKIPPED_STATUS
