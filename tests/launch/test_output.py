"""The launchers' output, and what becomes of a job when it cannot be written."""

import pytest
from launching import cluster, on_this_host


@pytest.fixture(params=["mpirun", "cluster"])
def launcher(request, mpi, tmp_path):
    if request.param == "mpirun":
        return on_this_host(tmp_path)
    request.getfixturevalue("namespaces")
    return cluster(1)


@pytest.mark.parametrize(
    ("script", "status"), [("echo a report", 1), ("echo a report; exit 7", 7), ("true", 0)]
)
def test_a_full_disk_is_a_failure(launcher, start, script, status):
    job = start(["sh", "-c", 'exec "$@" >/dev/full', "sh", *launcher, "sh", "-c", script])
    assert job.wait() == status, job.stderr
    assert ("No space left on device" in job.stderr) == (status != 0)


def test_a_closed_stdout_is_a_failure(launcher, start):
    job = start(["sh", "-c", 'exec "$@" >&-', "sh", *launcher, "echo", "a report"])
    assert job.wait() != 0
    assert "cannot write" in job.stderr


@pytest.mark.parametrize("script", ["echo a report", "while echo more; do sleep 0.1; done"])
def test_a_closed_pipe_ends_the_job_with_a_failure(launcher, start, script):
    pipeline = '"$@" | { exec <&-; touch closed; }; exit ${PIPESTATUS[0]}'
    rank = f"until [ -e closed ]; do sleep 0.1; done; {script}"
    job = start(["bash", "-c", pipeline, "bash", *launcher, "sh", "-c", rank])
    assert job.wait() != 0
    assert "cannot write" in job.stderr


def test_a_full_disk_does_not_stop_the_ranks_of_mpirun(mpi, start, tmp_path):
    rank = ["sh", "-c", "seq 200000 && touch finished"]
    assert start(["sh", "-c", 'exec "$@" >/dev/full', "sh", *on_this_host(tmp_path), *rank]).wait() == 1
    assert (tmp_path / "finished").exists()


def test_input_and_output_pass_whole(mpi, start, tmp_path):
    text = "".join(f"{number}\n" for number in range(2000))
    assert start([*on_this_host(tmp_path), "cat"], stdin=text).output() == text
