"""Lets training frameworks run inside the shared ranks."""

import contextlib
import importlib.util
import os
import signal
import sys
from unittest import mock

import pytest
import ranks
import torch

# One import then serves all ranks. With a GPU, a framework might touch the driver, which no fork survives.
if torch.version.cuda is None or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
    frameworks = ["accelerate", "lightning.pytorch", "transformers.trainer"]
    ranks._context.set_forkserver_preload([*ranks.PRELOADED, *frameworks])


def require(framework):
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"could not import {framework}")


@contextlib.contextmanager
def launched(rank):
    """Each rank poses as a node that torchrun started, since all share a GPU. It leaves nothing behind."""
    variables = {
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "GROUP_RANK": str(rank.index),
        "MASTER_PORT": "29500",  # Frameworks ask for it, but the group runs already.
        "TORCHELASTIC_RUN_ID": "test",  # Lightning would otherwise start MPI to look for a job.
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with mock.patch.dict(os.environ, variables):
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, on_sigterm)
            if "accelerate" in sys.modules:
                sys.modules["accelerate"].state.AcceleratorState._reset_state(reset_partial_state=True)
