"""Runs a function in a network namespace of its own, where loopback is the only interface."""

import contextlib
import ctypes
import fcntl
import importlib
import multiprocessing
import os
import signal
import socket
import struct
import traceback
from pathlib import Path

import pytest

_NEW_NETWORK_AND_NAME, _NEW_USER = 0x44000000, 0x10000000
_SET_FLAGS, _UP = 0x8914, 1


def _seal():
    """Tells whether the kernel allows it."""
    unshare, user, group = ctypes.CDLL(None).unshare, os.getuid(), os.getgid()
    if unshare(_NEW_NETWORK_AND_NAME) != 0:
        if unshare(_NEW_NETWORK_AND_NAME | _NEW_USER) != 0:
            return False
        for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    socket.sethostname("localhost")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", no_proxy="*")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    return True


def _serve(connection, module, function, arguments):
    os.setsid()
    try:
        if _seal():
            connection.send(("done", getattr(importlib.import_module(module), function)(*arguments)))
        else:
            connection.send(("skipped", None))
    except BaseException:
        connection.send(("failed", traceback.format_exc()))


def run_sealed(module, function, *arguments, deadline=200):
    """The result of the call, which may fork. No process of it is left afterwards."""
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, module, function, arguments))
    process.start()
    try:
        assert ours.poll(deadline), f"{function} took over {deadline} s"
        outcome, value = ours.recv()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()
    if outcome == "skipped":
        pytest.skip("namespaces cannot be made")
    assert outcome == "done", value
    return value
