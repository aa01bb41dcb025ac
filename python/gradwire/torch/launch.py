"""Starts torch.distributed alike under torchrun, mpirun and gradwire's launchers."""

import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from gradwire.torch._process_group import backends_of

__all__ = ["init_process_group"]

_OPEN_MPI_NAMES = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
}


def _torchrun_variables(environment: Mapping[str, str]) -> dict[str, str]:
    if all(name in environment for name in _OPEN_MPI_NAMES):
        variables = {name: environment[name] for name in _OPEN_MPI_NAMES}
    elif all(name in environment for name in _OPEN_MPI_NAMES.values()):
        variables = {name: environment[theirs] for name, theirs in _OPEN_MPI_NAMES.items()}
    else:
        raise RuntimeError(
            f"start this script with torchrun or Open MPI's mpirun, or set {', '.join(_OPEN_MPI_NAMES)}"
        )
    if "MASTER_ADDR" not in environment and variables["WORLD_SIZE"] != variables["LOCAL_WORLD_SIZE"]:
        raise RuntimeError("the job has several hosts, so give mpirun -x MASTER_ADDR=<the host of rank 0>")
    # Lightning takes the number of the node from GROUP_RANK.
    node = int(variables["RANK"]) // int(variables["LOCAL_WORLD_SIZE"])
    defaults = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "GROUP_RANK": str(node)}
    return variables | {name: environment.get(name, value) for name, value in defaults.items()}


def init_process_group(backend: str | None = None, **options: Any) -> torch.device:
    """Starts the default process group unless it runs already, and returns this rank's device.

    `backend` is "nccl" if there is a GPU, and else "gloo", whose device is the CPU. `options` go to
    `torch.distributed.init_process_group`. It sets torchrun's variables, which frameworks read.
    """
    if not dist.is_initialized():
        os.environ.update(_torchrun_variables(os.environ))
        backend = backend or ("nccl" if torch.cuda.is_available() else "gloo")
        if "nccl" in backend:
            if not torch.cuda.is_available():
                raise RuntimeError("NCCL needs a GPU, and PyTorch sees none")
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        dist.init_process_group(backend, **options)
    if "nccl" in backends_of(None).get("cuda", "") and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
