"""Usage: torchrun --max-restarts 1 restarted_job.py FOLDER

Trains with checkpoints. In the first attempt rank 1 is killed between two of them.
"""

import io
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import GROUP_TIMEOUT, Rank
from small_model import inputs, loss_of, network, weights_of

import gradwire.torch

STEPS = 10
STEPS_BETWEEN_CHECKPOINTS = 4
FATAL_STEP = 6


def train(rank, folder, dies=False):
    """Returns the step that it began with, and the last weights."""
    model = torch.nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    handle = gradwire.torch.attach(model, 1.0)
    first = 0
    if resumed := handle.load(folder):
        saved = torch.load(io.BytesIO(resumed.attachment))
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["steps"]
    for step in range(first, STEPS):
        optimizer.zero_grad()
        loss = loss_of(model, inputs(rank, step))
        if dies and step == FATAL_STEP:
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        optimizer.step()
        if (step + 1) % STEPS_BETWEEN_CHECKPOINTS == 0:
            file = io.BytesIO()
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "steps": step + 1}, file
            )
            handle.save(folder, file.getvalue())
    assert handle.route().exchange != "dense"
    return first, weights_of(model)


def main(folder):
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    store, index, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(attempt, store)
    dist.init_process_group("gloo", store=store, rank=index, world_size=size, timeout=GROUP_TIMEOUT)
    result = train(Rank(index, size, "cpu"), folder / "checkpoints", dies=(attempt, index) == ("0", 1))
    torch.save(result, folder / f"attempt{attempt}-rank{index}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
