"""Sharer.regroup, on collectives written in Python. tests/share has the hard cases."""

import gc
import weakref

import numpy as np
import pytest
from thread_ranks import DEADLINE, OnlyAllToAll, collectives, on_all, transports_over

from gradwire import Error, ErrorCode, Regrouped, Sharer, TensorSpec, Transport, in_process_transports

SPECS = [TensorSpec("weight", 9_000, shape=(90, 100))]


class Mortal(OnlyAllToAll):
    is_cut_off = False

    def swap(self, parts):
        if self.is_cut_off:
            raise ConnectionError("a peer has gone")
        return super().swap(parts)


def sharer_on(transport, **options):
    return Sharer(transport, SPECS, exchange="gather", threads=1, **options)


def test_ranks_leave_and_join_and_the_law_holds():
    links = collectives(Mortal)
    sharers = on_all([Transport.over(each) for each in links], sharer_on)
    buckets = dict(zip(sharers, on_all(sharers, lambda sharer: sharer.bucket(["weight"])), strict=True))
    random = np.random.default_rng(0)

    def step():
        """Gives the sum of the gradients less that of the results."""
        arrays = {sharer: random.standard_normal(9_000, np.float32) for sharer in sharers}
        offered = sum(arrays.values())
        on_all(sharers, lambda sharer: (sharer.start(buckets[sharer], [arrays[sharer]]), sharer.wait()))
        assert all(np.array_equal(result, arrays[sharers[0]]) for result in arrays.values())
        return offered - sum(arrays.values())

    def regroup():
        pairs = list(zip(sharers, transports_over(OnlyAllToAll, len(sharers)), strict=True))
        return on_all(pairs, lambda pair: pair[0].regroup(pair[1]))

    owed = step()
    for link in links:
        link.is_cut_off = True
    with pytest.raises(Error, match="a peer has gone"):
        step()
    owed -= sharers.pop(0).residual("weight")
    old_link = weakref.ref(links.pop())
    del link
    sharers[0].choose_with(shards := in_process_transports(1)[0])
    old_shards = weakref.ref(shards)
    del shards
    assert regroup() == [Regrouped(1, source=0, behind=False, any_behind=False, fresh=False, lost=1)] * 2
    assert [(sharer.rank, sharer.ranks) for sharer in sharers] == [(0, 2), (1, 2)]
    gc.collect()
    assert old_link() is None and old_shards() is None
    owed += step()

    sharers.insert(0, newcomer := sharer_on(in_process_transports(1)[0]))
    buckets[newcomer] = newcomer.bucket(["weight"])
    assert regroup()[0] == Regrouped(2, source=1, behind=True, any_behind=True, fresh=True, lost=0)
    owed += step()
    assert np.abs(owed).max() > 0.1
    np.testing.assert_allclose(sum(sharer.residual("weight") for sharer in sharers), owed, atol=1e-4)


def test_a_refusal_leaves_the_sharer_in_its_group():
    def join(transport):
        sharer = sharer_on(in_process_transports(1)[0], bits=1 + transport.rank)
        with pytest.raises(TypeError, match="needs a Transport"):
            sharer.regroup(None)
        with pytest.raises(Error, match="ranks disagree on bits") as refusal:
            sharer.regroup(transport)
        sharer.average([np.ones(9_000, np.float32)])
        return refusal.value.code, sharer.ranks

    assert on_all(in_process_transports(3, timeout=DEADLINE), join) == [(ErrorCode.MISMATCH, 1)] * 3
