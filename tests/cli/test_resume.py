"""`train --checkpoint`: a job that was stopped or killed ends as one that was left alone."""

import os
import random
import re
import signal
import time

import numpy as np
import pytest
from conftest import CPU, CUDA_NCCL
from images import BATCH, make_arrays, write

RANKS = 3
SAVED = ("--checkpoint", "a {0} %s/run")
SIGTERM_STATUS = 143
KILLS = int(os.environ.get("GRADWIRE_KILLS", "3"))
REPEATABLE = ("weights_digest", "accuracy", "loss", "steps", "bytes_sent", "dense_bytes")

places = pytest.mark.parametrize("place", [CPU, CUDA_NCCL], ids=["cpu", "cuda-nccl"])


def training(gradwire, *flags, batches=2):
    return ("train", "--data", write(gradwire.folder / "data", make_arrays(batches * BATCH + 7)), *flags)


def assert_same_end(left, right):
    assert {key: left[key] for key in REPEATABLE} == {key: right[key] for key in REPEATABLE}
    # A GPU adds the squares in any order.
    assert left["residual_norm"] == pytest.approx(right["residual_norm"], rel=1e-12)


def refusal(gradwire, *args, **options):
    """The error that follows the first lines of progress."""
    result = gradwire.run(*args, **options)
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    assert result.stderr.splitlines()[-1].startswith("gradwire: "), result.stderr
    return result.stderr.splitlines()[-1]


def stopping_step(result, cause="SIGTERM"):
    steps = re.findall(rf"^gradwire: stopped by {cause} after step (\d+) ", result.stderr, re.MULTILINE)
    assert len(steps) == 1, result.stderr
    return int(steps[0])


@places
def test_a_job_killed_at_random_moments_ends_with_the_same_weights(gradwire, place):
    kills = KILLS if place == CPU else 1
    train = training(gradwire, *place, "--epochs", 3 * kills + 2, "--exchange", "sharded")
    undisturbed = gradwire.json(*train, ranks=RANKS)
    chance = random.Random(1)
    statuses = []
    for _ in range(kills):
        job = gradwire.start(*train, *SAVED, ranks=RANKS, env={"OMPI_MCA_odls_base_sigkill_timeout": "0"})
        job.wait_for_text("training with")
        start = time.monotonic()
        job.wait_for_text("  loss ", or_end=True)
        time.sleep(chance.uniform(0, time.monotonic() - start))
        for rank in chance.sample(range(RANKS), chance.randint(1, RANKS)):
            job.signal_rank(rank, signal.SIGKILL)
        statuses.append(job.finish().returncode)
    assert set(statuses) - {0} == {128 + signal.SIGKILL}

    resumed = gradwire.json(*train, *SAVED, ranks=RANKS)
    assert (resumed["resumed"]["ranks"], resumed["resumed"]["exact"]) == (RANKS, True)
    assert_same_end(resumed, undisturbed)


@pytest.mark.parametrize(
    "flags",
    [CPU, (*CPU, "--codec", "nd4j", "--optimizer", "sgd"), CUDA_NCCL],
    ids=["cpu", "nd4j", "cuda-nccl"],
)
def test_sigterm_on_one_rank_stops_all_inside_an_epoch(gradwire, flags):
    batches = 10
    train = training(gradwire, *flags, "--epochs", 2, batches=batches)
    # The signal comes in the first save, so the step after it is the last.
    fault = gradwire.fault("save", signal.SIGTERM)
    quick = {"OMPI_MCA_odls_base_sigkill_timeout": "0"}
    stopped = gradwire.start(*train, *SAVED, ranks=RANKS, env=quick, env_of={2: fault}).finish()
    assert (stopped.returncode, stopped.stdout) == (SIGTERM_STATUS, "")
    assert stopping_step(stopped) == batches + 1

    resumed = gradwire.json(*train, *SAVED, ranks=RANKS)
    assert resumed["resumed"] == {"ranks": RANKS, "exact": True, "steps": batches + 1}
    assert_same_end(resumed, gradwire.json(*train, ranks=RANKS))


def test_sigterm_to_mpirun_saves(gradwire):
    train = training(gradwire, *CPU, *SAVED, batches=5)
    job = gradwire.start(*train, "--epochs", 10**6, ranks=2, env={"OMPI_MCA_odls_base_sigkill_timeout": "2"})
    job.wait_for_text("  loss ")
    job.process.terminate()
    step = stopping_step(job.finish())
    assert f"it is at step {step}, and --epochs 1 ends at step 5" in refusal(gradwire, *train, "--epochs", 1)


def test_ctrl_c_saves(gradwire):
    train = training(gradwire, *CPU, *SAVED, batches=5)
    job = gradwire.start(*train, "--epochs", 10**6, ranks=2, env={"OMPI_MCA_odls_base_sigkill_timeout": "0"})
    job.wait_for_text("  loss ")
    job.signal_rank(1, signal.SIGINT)
    stopped = job.finish()
    assert (stopped.returncode, stopped.stdout) == (128 + signal.SIGINT, "")
    step = stopping_step(stopped, "SIGINT")
    assert f"it is at step {step}," in refusal(gradwire, *train, "--epochs", 1)


def test_a_finished_run_gives_its_report_again_and_can_go_on(gradwire):
    train = training(gradwire, *CPU, *SAVED, "--bits", 4, "--optimizer", "sgd")
    first = gradwire.json(*train, "--epochs", 2, ranks=2)
    assert first["resumed"] is None
    again = gradwire.json(*train, "--epochs", 2, ranks=2)
    assert again == {**first, "resumed": {"ranks": 2, "exact": True, "steps": 4}}

    more = gradwire.json(*train, "--epochs", 4, ranks=3)
    assert more["resumed"] == {"ranks": 2, "exact": False, "steps": 4}
    assert (more["steps"], more["replicas_equal"]) == (8, True)
    assert more["loss"] < first["loss"]
    assert more["weights_digest"] != first["weights_digest"]


def test_a_checkpoint_of_another_run_is_refused_and_kept(gradwire):
    train = ("train", *CPU, *SAVED, "--epochs", 1)
    write(gradwire.folder / "data", make_arrays())
    write(gradwire.folder / "other", make_arrays(test=600))
    gradwire.json(*train, "--data", "data")

    def files():
        return {path: path.read_bytes() for path in (gradwire.folder / SAVED[1]).rglob("*") if path.is_file()}

    before = files()
    for flags, cause in [
        (("--data", "data", "--optimizer", "sgd"), "--optimizer was adamw, and is now sgd"),
        (("--data", "data", "--seed", 2), "--seed was 1, and is now 2"),
        (("--data", "other"), "the checksum of --data was"),
        (("--data", "data", "--codec", "nd4j"), "nd4j"),
    ]:
        assert cause in refusal(gradwire, *train, *flags)
    np.save(gradwire.folder / "in.npy", np.ones((1, 3)))
    assert SAVED[1] in gradwire.error("replay", "in.npy", "--out", "out.npy", "--load", SAVED[1])
    assert files() == before


@pytest.mark.parametrize("directory", ["data/t10k-labels-idx1-ubyte/run", "/proc"], ids=["file", "closed"])
def test_an_unwritable_directory_fails_before_the_first_step(gradwire, directory):
    # A rank that got as far as a save would be killed.
    fault = gradwire.fault("save", signal.SIGKILL)
    train = training(gradwire, *CPU, "--checkpoint", directory)
    assert f"'{directory}" in refusal(gradwire, *train, env=fault)
