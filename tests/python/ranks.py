"""Runs test bodies on ranks that stay alive from one test to the next.

A body is a function at the top of a test module. It gets a Rank and the test's arguments, with WORLD set up:
gloo on the CPU, and NCCL on the GPU, which all ranks share. Traffic stays on loopback.
"""

import ctypes
import dataclasses
import datetime
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

GROUP_TIMEOUT = datetime.timedelta(seconds=120)
# For run_job, with two ranks.
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
TORCHRUN += ["--master-addr", "127.0.0.1", "--master-port", "{port}"]

# Ranks are forked from one process that has paid for these imports.
_context = multiprocessing.get_context("forkserver")
PRELOADED = ["torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint", "pytest"]
_context.set_forkserver_preload(PRELOADED)


@dataclasses.dataclass(frozen=True)
class Rank:
    index: int
    size: int
    device: str  # "cpu" or "cuda:0"


@dataclasses.dataclass(frozen=True)
class Death:
    exit_code: int | None  # Negative for a signal.


class RankError(AssertionError):
    """A body raised, or its rank died or missed the deadline."""


def from_all_ranks(value, group=None):
    """For a body. Every rank's value, in rank order."""
    import torch.distributed as dist

    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


class _Heap(ctypes.Structure):
    _fields_ = (("first", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("rest", ctypes.c_size_t * 5))


def heap_bytes():
    """What malloc has handed out, after a collection."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Heap
    heap = mallinfo()
    return heap.mapped + heap.rest[2]


def is_freed(is_gone, seconds=20):
    """For a body. Autograd's thread for a GPU lets go of a pass a little after `backward` has returned."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        gc.collect()
        if is_gone():
            return True
        time.sleep(0.05)
    return False


def run_job(command, deadline, **variables):
    """Runs a launcher on the CPU. Its ranks meet on a free port of loopback, which "{port}" stands for."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    variables |= {"MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        ["timeout", "-k", "40", str(deadline), *(port if word == "{port}" else word for word in command)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


def _serve(rank, store_path, connection):
    gc.freeze()  # A collection would walk, and thereby copy, all that the fork server has imported.
    on_gpu = rank.device != "cpu"
    os.environ.update(
        RANK=str(rank.index),
        WORLD_SIZE=str(rank.size),
        LOCAL_RANK="0" if on_gpu else str(rank.index),
        MASTER_ADDR="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
        NCCL_RAS_ENABLE="0",
        NCCL_HOSTID=f"gradwire-test-{rank.index}",  # NCCL refuses two ranks of one host on one GPU.
    )
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    if on_gpu:
        torch.cuda.set_device(rank.device)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=dist.FileStore(store_path, rank.size),
        rank=rank.index,
        world_size=rank.size,
        timeout=GROUP_TIMEOUT,
    )
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            os._exit(0)
        try:
            body, arguments, keywords = pickle.loads(request)
            reply = pickle.dumps((body(rank, *arguments, **keywords), None))
        except BaseException:
            reply = pickle.dumps((None, traceback.format_exc()))
        connection.send_bytes(reply)


class Ranks:
    """Starts its processes when first needed, and again after a failure or close."""

    def __init__(self, size, device):
        self.size = size
        self.device = "cuda:0" if device == "cuda" else device
        self._processes = []
        self._connections = []
        self._folder = None

    def run(self, body, *arguments, deadline=180, **keywords):
        """Calls body(rank, *arguments, **keywords) on every rank, and returns the results in rank order."""
        if not self._processes:
            self._start()
        try:
            return self._call(range(self.size), (body, arguments, keywords), deadline, may_die=False)
        except BaseException:
            self.close()
            raise

    def run_after_killing(self, victim, body, deadline):
        """Kills a running rank and calls body(rank) on the others. Gives the result or the Death of each."""
        try:
            self._processes[victim].kill()
            self._processes[victim].join(30)
            others = [index for index in range(self.size) if index != victim]
            return self._call(others, (body, (), {}), deadline, may_die=True)
        finally:
            self.close()

    def close(self):
        for process in self._processes:
            process.kill()
        for process, connection in zip(self._processes, self._connections, strict=True):
            process.join(30)
            connection.close()
        self._processes, self._connections = [], []
        if self._folder:
            self._folder.cleanup()

    def _start(self):
        self._folder = tempfile.TemporaryDirectory(prefix="gradwire-ranks-")
        store_path = str(Path(self._folder.name, "store"))
        for index in range(self.size):
            ours, theirs = _context.Pipe()
            rank = Rank(index, self.size, self.device)
            process = _context.Process(target=_serve, args=(rank, store_path, theirs))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._connections.append(ours)

    def _call(self, indices, call, deadline, may_die):
        # Plain pickle copies tensors, where multiprocessing's own would share their memory.
        request = pickle.dumps(call)
        waiting = {self._connections[index]: index for index in indices}
        for connection in waiting:
            connection.send_bytes(request)
        end, results = time.monotonic() + deadline, {}
        while waiting:
            ready = multiprocessing.connection.wait(list(waiting), max(0, end - time.monotonic()))
            if not ready:
                raise RankError(f"ranks {sorted(waiting.values())} missed the deadline")
            for connection in ready:
                index = waiting.pop(connection)
                try:
                    results[index], failure = pickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    self._processes[index].join(30)
                    results[index] = Death(self._processes[index].exitcode)
                    failure = None if may_die else f"it died with exit code {results[index].exit_code}"
                if failure:
                    raise RankError(f"rank {index}: {failure}")
        return [results[index] for index in indices]
