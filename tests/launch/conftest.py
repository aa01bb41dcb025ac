import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from launching import DEADLINE, SECOND_MPI, Job, cluster

sys.path.append(str(Path(__file__).parents[1] / "cli"))
from skipping import pytest_runtest_setup  # noqa: F401


def pytest_addoption(parser):
    parser.addoption(
        "--starting-mpirun", action="store_true", help="leave out the cases that start no mpirun"
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--starting-mpirun"):
        items[:] = [item for item in items if "mpi" in item.fixturenames]


@pytest.fixture(scope="session")
def mpi():
    """For cases that start Open MPI. Returns its major version, which is 5 under GRADWIRE_SECOND_MPI."""
    if SECOND_MPI:
        assert Path(SECOND_MPI, "bin/mpirun").exists(), (
            f"there is no Open MPI in {SECOND_MPI}; run .ci/openmpi5"
        )
        os.environ["PATH"] = f"{SECOND_MPI}/bin:{os.environ['PATH']}"
    version = int(re.search(r"\) (\d+)\.", _run("mpirun", "--version").stdout)[1])
    assert version == 5 or not SECOND_MPI
    return version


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
def namespaces(mpi):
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
