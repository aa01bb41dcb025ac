"""The limit on in-process ranks."""

import ctypes

import pytest

from gradwire import Error, in_process_transports
from gradwire._library import call, device_of

MOST = 65_536


def test_the_most_ranks_start():
    assert in_process_transports(MOST)[-1].rank == MOST - 1


@pytest.mark.parametrize("ranks", [MOST + 1, 2**31 - 1])
def test_more_ranks_are_refused_before_any_memory_is_touched(ranks):
    with pytest.raises(Error, match=f"at most {MOST}, not {ranks}"):
        in_process_transports(ranks)
    first = ctypes.c_void_p(1)
    with pytest.raises(Error, match=f"at most {MOST} ranks, not {ranks}"):
        call("transport_create_in_process", device_of("cpu")[1], ranks, 60, ctypes.byref(first))
    assert first.value == 1
