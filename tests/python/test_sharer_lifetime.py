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


def test_a_transport_serves_one_step_at_a_time():
    (transport,) = in_process_transports(1)
    first, second = Sharer(transport, SPECS), Sharer(transport, SPECS)
    values = np.ones(1000, np.float32)
    first.start(first.bucket(["w"]), [values.copy()])
    for call in (lambda: second.average([values]), second.stats, lambda: Sharer(transport, SPECS)):
        with pytest.raises(Error, match="another Sharer of this transport is between start and wait"):
            call()
    first.wait()
    second.average([values])


def test_collectives_end_with_their_transport_and_its_sharers():
    backends = collectives(OnlyAllToAll)
    pairs = sharers_and_buckets([Transport.over(each) for each in backends])
    on_all(pairs, average)
    alive = weakref.ref(backends[0])
    del backends, pairs
    assert alive() is None


def run_script(body, *arguments):
    script = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n{body}"
    run = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=60
    )
    return run.returncode, run.stderr


WITH_A_TWIN = """
import gc, os, signal, time, warnings
import numpy as np
import pytest
from gradwire import *

class Twin(Collectives):
    rank, ranks, device, queued = 0, 2, "cpu", False

    def all_to_all(self, sent, received, stream):
        received[1].numpy()[:] = sent[1].numpy()

def make(backend, elements=1000, exchange="gather"):
    sharer = Sharer(Transport.over(backend), [TensorSpec("w", elements)], exchange=exchange, threads=1)
    return sharer, sharer.bucket(["w"]), [np.ones(elements, np.float32)]
"""

# Most of a large step is native work, after which the signal's handler runs as a callback begins.
INTERRUPTED_IN_NATIVE_WORK = """
gc.disable()  # Python drops an exception that is raised in a finalizer.
signal.signal(signal.SIGALRM, signal.default_int_handler)
for attempt in range(10):
    sharer, _, arrays = make(Twin(), 1_000_000)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.0003 * (attempt + 1))
        for _ in range(1000):
            sharer.average(arrays)
"""

INTERRUPTED_ANYWHERE = """
signal.signal(signal.SIGALRM, signal.default_int_handler)
codec, arrays = Codec([TensorSpec("w", 1)]), [np.ones(1, np.float32)]
for _ in range(1000):
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.0001)
        while True:
            codec.encode(arrays)
"""

CALLED_FROM_ITS_OWN_THREAD = """
for method in ("close", "wait"):
    class Reentrant(Twin):
        def all_reduce(self, data, stream):
            time.sleep(0.01)  # Until start has returned.
            getattr(sharer, method)()

    sharer, bucket, arrays = make(Reentrant(), exchange="dense")
    sharer.start(bucket, arrays)
    time.sleep(0.05)
    with pytest.raises(Error, match="a collective may not call"):
        sharer.wait()
"""

FORKED = """
warnings.simplefilter("ignore")  # Python warns of the threads.
sharer, bucket, arrays = make(Twin())
sharer.start(bucket, arrays)
sharer.wait()
if os.fork() == 0:
    signal.alarm(10)
    with pytest.raises(Error, match="forked"):
        sharer.start(bucket, arrays)
    sharer.close()
    sys.exit(0)
assert os.wait()[1] == 0
sharer.average(arrays)
"""


@pytest.mark.parametrize(
    "script",
    [INTERRUPTED_IN_NATIVE_WORK, INTERRUPTED_ANYWHERE, CALLED_FROM_ITS_OWN_THREAD, FORKED],
    ids=["interrupted in native work", "interrupted anywhere", "called from its own thread", "forked"],
)
def test_an_untimely_call_or_signal_is_a_clean_exception(script):
    if script is INTERRUPTED_ANYWHERE and sys.version_info >= (3, 14):
        pytest.skip("in Python 3.14 an interrupt can leave the lock of any with statement held")
    assert run_script(WITH_A_TWIN + script) == (0, "")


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
    assert run_script(EXITING, *case.split()) == (7, "")
