"""Sharers that end at a bad moment."""

import gc
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from thread_ranks import DEADLINE, OnlyAllToAll, collectives, on_all

from gradwire import Error, Sharer, TensorSpec, Transport, in_process_transports

SPECS = [TensorSpec("w", 1000)]


def sharers_and_buckets(transports):
    def make(transport):
        sharer = Sharer(transport, SPECS, exchange="dense")
        return [sharer, sharer.bucket(["w"])]

    return on_all(transports, make)


def average(pair):
    values = np.full(1000, pair[0].rank, np.float32)
    pair[0].average([values])
    return values


@pytest.mark.parametrize("how", ["dropped", "left by an exception", "collected in its own callback"])
def test_a_sharer_that_ends_in_mid_step_finishes_the_step_for_its_peers(how):
    unreachable = threading.Event()

    class Collecting(OnlyAllToAll):
        armed = False

        def all_to_all(self, sent, received, stream):
            if self.armed:
                self.armed = False
                assert unreachable.wait(DEADLINE)
                gc.collect()
            super().all_to_all(sent, received, stream)

    backends = collectives(Collecting)
    transports = [Transport.over(each) for each in backends]
    pairs = sharers_and_buckets(transports)
    sharer, bucket = pairs.pop(0)
    values = np.zeros(1000, np.float32)
    alive = weakref.ref(values)
    backends[0].armed = True
    sharer.start(bucket, [values])
    if how == "left by an exception":
        with pytest.raises(ZeroDivisionError), sharer:
            raise ZeroDivisionError
    elif how == "collected in its own callback":
        sharer.cycle = sharer
    del sharer, bucket, values
    assert alive() is not None
    unreachable.set()
    np.testing.assert_array_equal(on_all(pairs, average), 1)
    np.testing.assert_array_equal(on_all(sharers_and_buckets(transports), average), 1)
    assert alive() is None


def test_a_bucket_outlives_its_sharer():
    (transport,) = in_process_transports(1)
    with Sharer(transport, SPECS) as sharer:
        bucket = sharer.bucket(["w"])
    with pytest.raises(Error, match="closed"):
        sharer.start(bucket, [np.zeros(1000, np.float32)])
    with pytest.raises(Error, match="another Sharer"):
        Sharer(transport, SPECS).start(bucket, [np.zeros(1000, np.float32)])


def test_calls_that_overlap_are_refused():
    class Reentrant(OnlyAllToAll):
        def all_reduce(self, data, stream):
            pairs[self.rank][0].close()

    pairs = sharers_and_buckets([Transport.over(each) for each in collectives(Reentrant)])
    with pytest.raises(Error, match="in use by another call"):
        average(pairs[0])


EXITING = """
import sys, threading, time
import numpy as np
from gradwire import *
from thread_ranks import OnlyAllToAll, on_all, transports_over

entered = threading.Event()

class Stuck(OnlyAllToAll):
    def all_reduce(self, data, stream):
        entered.set()
        while True:
            time.sleep(0.001)  # Wakes while Python shuts down.

class SlowToEnd:
    def __del__(self, sleep=time.sleep):
        sleep(0.05)

def make(transport):
    sharer = Sharer(transport, [TensorSpec("w", 1000)], exchange="dense")
    return sharer, sharer.bucket(["w"])

transports = transports_over(Stuck) if "callbacks" in sys.argv else in_process_transports(3)
pairs, sys.slow = on_all(transports, make), SlowToEnd()
pairs[0][0].start(pairs[0][1], [np.zeros(1000, np.float32)])
if "callbacks" in sys.argv:
    entered.wait()
if "dropped" in sys.argv:
    del pairs[0]
sys.exit(7)
"""


@pytest.mark.parametrize("case", ["in-process", "callbacks", "callbacks dropped"])
def test_python_exits_cleanly_in_mid_step(case):
    script = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n{EXITING}"
    run = subprocess.run(
        [sys.executable, "-c", script, *case.split()], capture_output=True, text=True, timeout=60
    )
    assert (run.returncode, run.stderr) == (7, "")
