import functools
import json
import subprocess

import pytest
from launching import DEADLINE, PROGRAM, Job, cluster

SKIPPED_STATUS = 77


@pytest.fixture
def start(tmp_path):
    """Starts a Job in the test's tmp_path. Those that outlast the test are killed."""
    jobs = []

    def start_job(command, folder=tmp_path, **options):
        jobs.append(Job(command, folder, **options))
        return jobs[-1]

    yield start_job
    for job in jobs:
        job.process.kill()
        job.process.wait()


def _run(*command):
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=DEADLINE)


@pytest.fixture(scope="session")
def namespaces():
    """Skips where the kernel makes none, which is found without the script under test."""
    probe = [
        "--mount",
        "--net",
        "--pid",
        "--fork",
        "--mount-proc",
        "mount",
        "-t",
        "sysfs",
        "sysfs",
        "/sys/class",
    ]
    if _run("unshare", *probe).returncode != 0:
        result = _run("unshare", "--map-root-user", *probe)
        if result.returncode != 0:
            pytest.skip(f"namespaces cannot be made: {result.stderr.strip()}")
    result = _run(*map(str, cluster(1, "true")))
    lacks = ("packages are missing", "Unknown device type", "qdisc kind is unknown")
    if result.returncode == 125 and any(words in result.stderr for words in lacks):
        pytest.skip(result.stderr.strip())


@functools.cache
def _info():
    return json.loads(_run(PROGRAM, "info", "--json").stdout)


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
