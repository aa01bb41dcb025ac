"""A rank dies or freezes. Every survivor must say so, and the job must end."""

import random
import signal
import time

import pytest
from conftest import CPU, CUDA_NCCL
from images import make_arrays, write

RANKS = 3
VICTIM = 1
# What each moment needs from `train`, and what a survivor says if the victim freezes then.
MOMENTS = {
    "start": (("--epochs", 1), "for its peers to start"),
    "connect": (("--epochs", 1), "MPI_Comm_idup"),
    "gather": (("--epochs", 10**6, "--exchange", "gather"), "--timeout"),
    "sharded": (("--epochs", 10**6, "--exchange", "sharded"), "--timeout"),
    "save": (("--epochs", 1, "--checkpoint", "saved"), "--timeout"),
    "exit": (("--epochs", 1), "for its peers to exit"),
}
IN_TRAINING = ("gather", "sharded")

cases = pytest.mark.parametrize(
    ("place", "timeout", "moments"),
    [(CPU, 4, list(MOMENTS)), (CUDA_NCCL, 8, ["sharded"])],
    ids=["cpu", "cuda-nccl"],
)


def strike(gradwire, moment, number, *flags):
    """Starts a job, and returns once its victim has got the signal."""
    fault = gradwire.fault(moment, number)
    job = gradwire.start("train", *flags, *MOMENTS[moment][0], ranks=RANKS, env_of={VICTIM: fault})
    if moment in IN_TRAINING:
        job.wait_for_text("epoch")
        time.sleep(random.Random(f"{moment} {number}").uniform(0, 0.05))
        job.signal_rank(VICTIM, number)
    job.wait_until(lambda: job.rank_state(VICTIM) in ("T", "gone"))
    return job


def last_words(gradwire, number, place, timeout, moments):
    """Each moment, with each survivor's error. The jobs wait for their timeouts side by side."""
    flags = (*place, "--data", write(gradwire.folder / "data", make_arrays()), "--timeout", timeout)
    jobs = {moment: strike(gradwire, moment, number, *flags) for moment in moments}
    for moment, job in jobs.items():
        result = job.finish()
        assert result.returncode != 0, (moment, result.stderr)
        for rank in set(range(RANKS)) - {VICTIM}:
            lines = [
                line for line in result.stderr.splitlines() if line.startswith(f"gradwire: rank {rank}: ")
            ]
            assert lines, (moment, rank, result.stderr)
            yield moment, lines[0]
        job.wait_until(lambda job=job: all(job.rank_state(rank) == "gone" for rank in range(RANKS)))


@cases
def test_a_frozen_rank(gradwire, place, timeout, moments):
    words = list(last_words(gradwire, signal.SIGSTOP, place, timeout, moments))
    for moment, error in words:
        assert "peer" in error, moment
    # A survivor that is late may be ended by the first before its own time is up.
    for moment in moments:
        errors = [error for at, error in words if at == moment]
        assert any(f"{timeout} s" in error and MOMENTS[moment][1] in error for error in errors), errors


@cases
def test_a_dead_rank(gradwire, place, timeout, moments):
    for moment, error in last_words(gradwire, signal.SIGKILL, place, timeout, moments):
        assert "peer" in error, moment


def test_a_late_survivor_is_heard(gradwire):
    """mpirun kills all survivors as soon as one of them exits."""
    death = gradwire.fault("connect", signal.SIGKILL)
    late = {**gradwire.fault("never", 0), "FAULT_LATE": "1"}
    data = write(gradwire.folder / "data", make_arrays())
    job = gradwire.start("train", *CPU, "--data", data, ranks=RANKS, env_of={VICTIM: death, 2: late})
    stderr = job.finish().stderr
    for rank in (0, 2):
        assert f"gradwire: rank {rank}: ended by SIGTERM" in stderr
