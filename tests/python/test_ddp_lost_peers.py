"""Peers that die or fall silent, and a job that torchrun starts again."""

import datetime
import faulthandler
import functools
import os
import re
import resource
import signal

import pytest

pytest.importorskip("torch")

import restarted_job
import torch
import torch.distributed as dist
from ddp_rig import SHAPES, Probe, Rig, assert_equal
from ranks import TORCHRUN, Death, run_job
from torch.nn.parallel import DistributedDataParallel

import gradwire
from gradwire.torch import attach

# In the words of PyTorch 2.11, and of 2.16.
WATCHDOG_ENDS_THE_PROCESS = (
    "watchdog thread terminated with exception: .*(NCCL|operation timeout)|Aborting process on rank"
)


def set_timeout(group, device, seconds):
    """A short timeout can begin only once the ranks have met."""
    group._get_backend(torch.device(device)).options._timeout = datetime.timedelta(seconds=seconds)


@functools.cache
def rig_of(rank):
    return Rig(rank, ddp={"process_group": dist.new_group()})


def trains_with_all(rank, folder):
    with (folder / f"rank{rank.index}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A new NCCL group reads these.
    os.environ.update(
        TORCH_NCCL_ASYNC_ERROR_HANDLING="3",  # The default, which a container may have changed.
        TORCH_NCCL_BLOCKING_WAIT="0",
        TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="250",  # The watchdog pauses for four times this.
        TORCH_FR_DUMP_TEMP_FILE=str(folder / "trace"),
        TORCH_NCCL_DEBUG_INFO_TEMP_FILE=str(folder / "trace"),
    )
    rig_of(rank).steps(range(3))


def trains_on(rank):
    faulthandler.dump_traceback_later(50, file=2)  # If it hangs, the log tells where.
    rig = rig_of(rank)
    set_timeout(rig.group, rank.device, 4)  # NCCL tells only the dead rank's neighbours, if anyone.
    with pytest.raises(gradwire.Error) as caught:
        rig.steps([3])
    return str(caught.value)


def test_a_dead_peer_stops_the_others_with_a_reason(ranks, tmp_path):
    try:
        ranks.run(trains_with_all, tmp_path)
        endings = ranks.run_after_killing(2, trains_on, deadline=60)
    finally:
        ranks.close()
        logs = [path.read_text(errors="replace") for path in sorted(tmp_path.glob("rank*.log"))]
        for index, log in enumerate(logs):
            print(f"==== output of rank {index}\n{log}")
    print(f"==== endings: {endings}")
    for ending, log in zip(endings, logs[:2], strict=True):
        if ranks.device == "cpu":
            assert re.search("closed by peer|reset by peer|Broken pipe", str(ending))
        elif isinstance(ending, Death):
            assert ending.exit_code == -signal.SIGABRT
            assert re.search(WATCHDOG_ENDS_THE_PROCESS, log)
        else:  # NCCL knew of the loss already, and refused the collective.
            assert "NCCL" in ending


def waits_in_vain(rank):
    group = dist.new_group()
    ddp = DistributedDataParallel(Probe(), process_group=group)
    set_timeout(group, "cpu", 2)
    attach(ddp)
    if rank.index == 0:
        with pytest.raises(gradwire.Error, match="Timed out waiting 2000ms"):
            ddp({name: torch.ones(shape) for name, shape in SHAPES.items()}).backward()
    dist.barrier()


def test_a_silent_peer_meets_the_timeout_of_the_group(ranks_of):
    ranks_of(2).run(waits_in_vain)


def test_a_job_that_torchrun_restarts_ends_as_an_unbroken_one(ranks_of, tmp_path):
    job = run_job([*TORCHRUN, "--max-restarts", "1", restarted_job.__file__, tmp_path], deadline=300)
    print(job.stdout, job.stderr)
    assert job.returncode == 0
    results = sorted(tmp_path.glob("*.pt"))
    assert [path.stem for path in results] == ["attempt1-rank0", "attempt1-rank1"]

    _, unbroken = ranks_of(2).run(restarted_job.train, tmp_path / "unbroken")[0]
    for first_step, weights in map(torch.load, results):
        assert first_step == restarted_job.STEPS_BETWEEN_CHECKPOINTS
        assert_equal(weights, unbroken)
