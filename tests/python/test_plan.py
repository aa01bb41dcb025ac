"""`python -m gradwire plan`, against Sharers for the transformer that it assumes."""

import ctypes
import json
import math
import subprocess
import sys

import pytest
from thread_ranks import DEADLINE, on_all

from gradwire import Sharer, TensorSpec, in_process_transports

RANKS, WIDTH = 4, 256
LAYER = [(size * WIDTH, WIDTH) for size in (3, 1, 4, 4)] + [(size * WIDTH,) for size in (3, 1, 4, *[1] * 5)]
SHAPES = [*LAYER, *LAYER, (2500, WIDTH)]
SPECS = [TensorSpec(str(index), math.prod(shape), shape=shape) for index, shape in enumerate(SHAPES)]


class Heap(ctypes.Structure):
    _fields_ = (("first", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("rest", ctypes.c_size_t * 5))


def heap_bytes():
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallinfo2"):
        pytest.skip("this C library has no mallinfo2")
    libc.mallinfo2.restype = Heap
    heap = libc.mallinfo2()
    return heap.mapped + heap.rest[2]  # The latter is uordblks.


@pytest.mark.parametrize("shaping", [True, False])
def test_bytes_and_memory_are_those_of_a_sharer(shaping):
    job = [f"--parameters={sum(spec.elements for spec in SPECS)}", f"--ranks={RANKS}", "--ranks-per-node=2"]
    job += [
        "--link=1gbit",
        "--step-ms=10",
        "--device=cpu",
        "--bits=2",
        "--shaping" if shaping else "--no-shaping",
    ]
    output = subprocess.check_output([sys.executable, "-m", "gradwire", "plan", *job, "--json"], timeout=60)
    rows = json.loads(output)["rows"]
    assert [row["exchange"] for row in rows] == ["dense", "gather", "sharded", "two-level"]
    for row in rows:
        options = {"bits": 2, "exchange": row["exchange"], "shaping": shaping, "threads": 1}
        transports, before = in_process_transports(RANKS, timeout=DEADLINE), heap_bytes()
        sharers = on_all(
            transports, lambda each, given=options: Sharer(each, SPECS, node=each.rank // 2, **given)
        )
        assert row["memory_bytes"] == pytest.approx((heap_bytes() - before) / RANKS, rel=0.1), row["exchange"]
        route = sharers[0].route()
        assert (row["bytes_sent"], row["shaped"]) == (route.bytes_sent, route.shaped)
        for sharer in sharers:
            sharer.close()
