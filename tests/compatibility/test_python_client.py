"""A NumPy client of version 0.1.0. Later versions must pass it unchanged.

It uses only the public API, with keywords, and no helper of the other tests. NumPy gives the expected values.
"""

import dataclasses
import pickle
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwire

pytestmark = pytest.mark.filterwarnings("ignore:gradwire. there is only one rank")

RANKS, DEADLINE = 3, 30
TENSORS = [
    gradwire.TensorSpec(name="weight", elements=60_000, dtype="float32"),
    gradwire.TensorSpec(name="bias", elements=7),
]


def gradients(rank, step=0):
    random = np.random.default_rng([rank, step])
    return [random.standard_normal(spec.elements, np.float32) for spec in TENSORS]


def mean_gradient(step=0):
    return np.mean([np.concatenate(gradients(rank, step)) for rank in range(RANKS)], axis=0)


def joined(read):
    return np.concatenate([read(name=spec.name, stream=None) for spec in TENSORS])


def step_of(sharer, step=0):
    arrays = gradients(sharer.rank, step)
    sharer.average(gradients=arrays, stream=None)
    return np.concatenate(arrays)


def on_all_ranks(body, transports=None, **options):
    def run(transport):
        with gradwire.Sharer(transport=transport, tensors=TENSORS, threads=1, **options) as sharer:
            return body(sharer)

    transports = transports or gradwire.in_process_transports(ranks=RANKS, device="cpu", timeout=DEADLINE)
    with ThreadPoolExecutor(len(transports)) as pool:
        return list(pool.map(run, transports))


def test_a_codec_rounds_to_its_step():
    codec = gradwire.Codec(tensors=TENSORS, device="cpu", bits=32, step_size=0.5, rounding="toward-zero")
    assert (list(codec.tensors), codec.device) == (TENSORS, "cpu")
    weight, bias = gradients(0)
    message = codec.encode(gradients=[weight, bias], message=None, stream=None)
    assert (message.dtype, message.size) == (np.uint8, codec.message_bytes)

    results = [np.empty_like(weight), np.empty_like(bias)]
    span = gradwire.Span(address=message.ctypes.data, elements=message.size, dtype="uint8")
    codec.decode(messages=span, results=results, scale=2.0, stream=None)
    assert_array_equal(results[0], np.trunc(2 * weight))
    assert_array_equal(results[1], 2 * bias)
    assert_array_equal(codec.residual(name="weight"), weight - results[0] / 2)
    codec.close()


def test_a_codec_keeps_its_budget_and_its_books():
    options = {"bits": 0.5, "guard": True, "rounding": "nearest", "decay": 0.9, "track_dropped": True}
    with gradwire.Codec(tensors=TENSORS, threads=1, **options) as codec:
        assert 8 * codec.message_bytes < 0.6 * TENSORS[0].elements
        given = delivered = 0
        for step in range(4):
            given += np.concatenate(gradients(0, step))
            delivered += np.concatenate(codec.decode(codec.encode(gradients(0, step))))
        owed, dropped, stats = joined(codec.residual), joined(codec.dropped), codec.stats(stream=None)
    assert_allclose(delivered + owed + dropped, given, atol=1e-4)
    assert np.corrcoef(delivered, given)[0, 1] > 0.5
    assert isinstance(stats, gradwire.CodecStats)
    assert (stats.steps, stats.skipped_steps, stats.guard_clips) == (4, 0, 0)
    assert 0 < stats.density < 0.5 and 0 < stats.slot_fill <= 1
    assert stats.deferred_tiles >= 0 and stats.dropped_norm > 0
    assert stats.residual_norm == pytest.approx(np.linalg.norm(owed), rel=1e-3)


@pytest.mark.parametrize("exchange", ["auto", "gather", "sharded", "dense"])
def test_sharers_agree_and_lose_nothing(exchange):
    def train(sharer):
        assert (sharer.ranks, sharer.device, list(sharer.tensors)) == (RANKS, "cpu", TENSORS)
        delivered = step_of(sharer)
        arrays, buckets = gradients(sharer.rank, 1), [sharer.bucket(names=[spec.name]) for spec in TENSORS]
        for bucket, array in zip(buckets, arrays, strict=True):
            assert isinstance(bucket, gradwire.Bucket)
            sharer.start(bucket=bucket, gradients=[array], stream=None)
        sharer.wait(stream=None)
        sharer.synchronize(stream=None)
        kept = joined(sharer.residual) + joined(sharer.dropped)
        return delivered + np.concatenate(arrays), kept, sharer.route(), sharer.stats(stream=None)

    options = {"bits": 1.0, "guard": True, "rounding": "nearest", "decay": 1.0, "step_size": None, "node": 0}
    ranks = on_all_ranks(train, exchange=exchange, track_dropped=True, **options)
    delivered, kept, (route, *_), (stats, *_) = zip(*ranks, strict=True)
    given = mean_gradient(0) + mean_gradient(1)
    assert_array_equal(delivered, [delivered[0]] * RANKS)
    assert_allclose(delivered[0] + np.mean(kept, axis=0), given, atol=1e-4)
    assert np.corrcoef(delivered[0], given)[0, 1] > 0.5

    assert isinstance(route, gradwire.Route) and isinstance(stats, gradwire.SharerStats)
    assert route.exchange == route.across_nodes
    assert route.exchange in (("gather", "sharded") if exchange == "auto" else (exchange,))
    assert (route.in_node_bytes, route.notice) == (0, "") and route.bytes_sent > 0
    assert (stats.steps, stats.in_node_bytes, stats.nd4j_threshold, stats.nd4j_bitmap_steps) == (2, 0, 0, 0)
    assert stats.dense_bytes == pytest.approx(2 * 4 * given.size * 2 * (RANKS - 1) / RANKS, rel=1e-3)
    assert (0 < stats.bytes_sent < stats.dense_bytes / 10) == (exchange != "dense")
    assert min(stats.encode_seconds, stats.exchange_seconds, stats.decode_seconds) >= 0
    assert stats.codec.skipped_steps == 0


def test_two_levels_and_shards():
    def in_nodes(transport):
        node = transport.rank // 2
        with gradwire.Sharer(transport, TENSORS, exchange="two-level", node=node, threads=1) as sharer:
            assert sharer.route().exchange == "two-level"
            return step_of(sharer) + joined(sharer.residual) - np.concatenate(gradients(sharer.rank))

    with ThreadPoolExecutor(4) as pool:
        errors = list(pool.map(in_nodes, gradwire.in_process_transports(4, timeout=DEADLINE)))
    assert_allclose(sum(errors), 0, atol=1e-4)

    def scatter(sharer):
        return step_of(sharer)[sharer.shard(name="weight", rank=sharer.rank)], sharer.residual("weight")

    shards, owed = zip(*on_all_ranks(scatter, exchange="reduce-scatter"), strict=True)
    assert_allclose(np.concatenate(shards) + np.mean(owed, axis=0), mean_gradient()[:-7], atol=1e-4)


def test_steps_are_undone():
    def train(sharer):
        spoiled = gradients(sharer.rank)
        spoiled[0][0] = np.inf if sharer.rank == 1 else 0
        sharer.average(spoiled)
        assert np.isnan(spoiled[0]).all()
        step_of(sharer)
        sharer.roll_back(stream=None)
        assert not joined(sharer.residual).any()
        sharer.give_back(name="weight", result=step_of(sharer)[:-7], stream=None)
        return sharer.residual("weight")

    owed = on_all_ranks(train, rollback=True, loss_scale=np.full(1, 4, np.float32))
    assert_allclose(4 * np.mean(owed, axis=0), mean_gradient()[:-7], atol=1e-4)


def test_sharers_resume(tmp_path):
    def first(sharer):
        assert sharer.load(directory=tmp_path) is None
        step_of(sharer)
        sharer.save(directory=tmp_path, attachment=b"rank %d" % sharer.rank, stream=None)
        return sharer.state(stream=None), step_of(sharer, 1)

    def again(sharer):
        resumed = sharer.load(directory=tmp_path, stream=None)
        assert isinstance(resumed, gradwire.Resumed)
        assert (resumed.ranks, resumed.exact, resumed.attachment) == (RANKS, True, b"rank %d" % sharer.rank)
        assert_array_equal(step_of(sharer, 1), results[0])
        assert sharer.restore(states=[states[sharer.rank]], stream=None).exact
        assert_array_equal(step_of(sharer, 1), results[0])

    states, results = zip(*on_all_ranks(first), strict=True)
    on_all_ranks(again)


def test_nd4j_sends_whole_thresholds():
    options = gradwire.Nd4jOptions(
        policy="fixed",
        threshold=2.0,
        min_sparsity=1e-4,
        max_sparsity=1e-2,
        target_sparsity=1e-3,
        factor=0.95,
        clip_multiple=5,
        clip_period=0,
        sum=True,
    )

    def signs(rank):
        return [np.sign(np.round(each)) for each in gradients(rank)]

    def train(sharer):
        arrays = [2.5 * each for each in signs(sharer.rank)]
        sharer.average(arrays)
        assert sharer.stats().nd4j_threshold == 2
        return arrays[0]

    assert_array_equal(on_all_ranks(train, nd4j=options)[0], 2 * sum(signs(rank)[0] for rank in range(RANKS)))


def test_collectives_of_the_callers():
    boxes = [[queue.SimpleQueue() for _ in range(RANKS)] for _ in range(RANKS)]

    class OverQueues(gradwire.Collectives):
        ranks, device, queued = RANKS, "cpu", False

        def __init__(self, rank):
            self.rank = rank

        def all_to_all(self, sent, received, stream):
            for peer, span in enumerate(sent):
                boxes[peer][self.rank].put(span.numpy().copy())
            for box, span in zip(boxes[self.rank], received, strict=True):
                span.numpy()[:] = box.get(timeout=DEADLINE)

    transports = [gradwire.Transport.over(collectives=OverQueues(r), timeout=DEADLINE) for r in range(RANKS)]
    assert (transports[1].rank, transports[1].ranks, transports[1].device) == (1, RANKS, "cpu")
    assert_array_equal(on_all_ranks(step_of, transports), on_all_ranks(step_of))


def code_of(call, *arguments, **keywords):
    with pytest.raises(gradwire.Error) as raised:
        call(*arguments, **keywords)
    assert isinstance(raised.value, RuntimeError) and str(raised.value)
    return raised.value.code


def test_errors_have_codes(tmp_path):
    codes = gradwire.ErrorCode
    names = "INVALID_ARGUMENT UNAVAILABLE OUT_OF_MEMORY DEVICE TRANSPORT TIMEOUT MISMATCH BAD_MESSAGE IO"
    assert [codes[name] for name in [*names.split(), "INTERNAL"]] == [*range(1, 10), 100]
    assert code_of(gradwire.Codec, TENSORS, bits=99) == codes.INVALID_ARGUMENT
    assert code_of(gradwire.Codec(TENSORS).encode, gradients(0)[::-1]) == codes.INVALID_ARGUMENT
    assert code_of(gradwire.Codec, TENSORS, device="cuda:999") == codes.UNAVAILABLE
    pair = gradwire.in_process_transports(2, timeout=0.01)
    assert code_of(gradwire.Sharer, pair[0], TENSORS) == codes.TIMEOUT

    (transport,) = gradwire.in_process_transports(1)
    sharer = gradwire.Sharer(transport, TENSORS)
    (tmp_path / "file").touch()
    assert code_of(sharer.restore, [gradwire.Sharer(transport, TENSORS[:1]).state()]) == codes.MISMATCH
    assert code_of(sharer.restore, [sharer.state()[:-1]]) == codes.BAD_MESSAGE
    assert code_of(sharer.load, tmp_path / "file") == codes.IO


def test_the_version_and_pickled_records():
    assert tuple(map(int, gradwire.version().split("."))) >= (0, 1, 0)
    pickled = b"cgradwire\nTensorSpec\n(Vbias\nI7\ntR."
    assert pickle.loads(pickled) == TENSORS[1]
    assert dataclasses.asdict(gradwire.Codec(TENSORS).stats())["steps"] == 0
