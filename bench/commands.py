"""Runs the commands that start a benchmark's ranks."""

import shlex
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROGRAM = ROOT / "build/bin/gradwire"
CLUSTER = ROOT / "launch/cluster"
# Ranks that share a GPU take turns, and NCCL moves at most its buffers in each. Larger ones, and a thread for
# each socket, bring the traffic inside an emulated host a little nearer to that of a real one.
QUICKER_SOCKETS = {"NCCL_BUFFSIZE": str(32 << 20), "NCCL_SOCKET_NTHREADS": "1", "NCCL_NSOCKS_PERTHREAD": "1"}


def output_of(*words: object, timeout: float, environment: dict[str, str] | None = None) -> tuple[str, str]:
    """Returns the command's stdout and stderr. Raises ValueError if it fails or runs out of time."""
    command = [str(word) for word in words]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # Unlike SIGKILL, SIGTERM lets a launcher end its ranks.
            raise ValueError(f"{shlex.join(command)} took over {timeout} s") from None
    if process.returncode != 0:
        raise ValueError(f"{shlex.join(command)} ended with status {process.returncode}:\n{stderr.strip()}")
    return stdout, stderr
