"""gradwire.Sharer against NumPy, with 3 or 4 ranks on threads."""

import numpy as np
import pytest
from thread_ranks import (
    DEADLINE,
    AllFour,
    OnCuda,
    OnlyAllToAll,
    Queued,
    collectives,
    on_all,
    torch_with_gpu,
    transports_over,
)

from gradwire import (
    Error,
    ErrorCode,
    Nd4jOptions,
    Resumed,
    Sharer,
    TensorSpec,
    Transport,
    in_process_transports,
)

SPECS = [TensorSpec("weight", 70_001), TensorSpec("other", 9_000, shape=(90, 100)), TensorSpec("bias", 7)]
NAMES = [spec.name for spec in SPECS]


def gradients(rank, step=0):
    random = np.random.default_rng([rank, step])
    return [random.standard_normal(spec.elements, np.float32) for spec in SPECS]


def step_of(sharer, step=0):
    arrays = gradients(sharer.rank, step)
    sharer.average(arrays)
    return np.concatenate(arrays)


def owed(sharer):
    return np.concatenate([sharer.residual(name) for name in NAMES])


def in_process(ranks=3):
    return in_process_transports(ranks, timeout=DEADLINE)


def with_sharers(body, transports=None, **options):
    return on_all(transports or in_process(), lambda each: body(Sharer(each, SPECS, threads=1, **options)))


@pytest.mark.parametrize("exchange", ["gather", "sharded", "two-level", "dense"])
@pytest.mark.parametrize(
    "kind", ["cpu", OnlyAllToAll, AllFour, Queued, "cuda:0", pytest.param(OnCuda, id="cuda")]
)
def test_ranks_agree_and_nothing_is_lost(kind, exchange):
    torch = torch_with_gpu() if kind in ("cuda:0", OnCuda) else None
    ranks = 4 if exchange == "two-level" else 3

    def train(transport):
        with Sharer(transport, SPECS, exchange=exchange, node=transport.rank // 2, threads=1) as sharer:
            assert sharer.route().exchange == exchange
            buckets, delivered = [sharer.bucket(["bias", "other"]), sharer.bucket(["weight"])], 0
            for step in range(4):
                arrays = gradients(transport.rank, step)
                if torch:
                    arrays = [torch.from_numpy(each).cuda() for each in arrays]
                if step % 2:
                    sharer.start(buckets[0], arrays[:0:-1])
                    sharer.start(buckets[1], arrays[:1])
                    sharer.wait()
                else:
                    sharer.average(arrays)
                delivered += np.concatenate([each.cpu().numpy() if torch else each for each in arrays])
            return delivered, owed(sharer), sharer.stats()

    transports = (
        in_process_transports(ranks, kind, DEADLINE)
        if isinstance(kind, str)
        else transports_over(kind, ranks)
    )
    delivered, residuals, stats = zip(*on_all(transports, train), strict=True)
    given = sum(np.concatenate(gradients(rank, step)) for rank in range(ranks) for step in range(4))
    for each in delivered[1:]:
        np.testing.assert_array_equal(each, delivered[0])
    np.testing.assert_allclose(delivered[0] + sum(residuals) / ranks, given / ranks, atol=1e-4)
    assert np.corrcoef(delivered[0], given)[0, 1] > 0.6
    assert stats[0].steps == 4
    assert (stats[0].bytes_sent < stats[0].dense_bytes / 10) == (exchange != "dense")


def test_stats_count_a_ring_in_float32_and_in_the_gradients_own_types():
    specs = [TensorSpec("half", 6000, "float16"), TensorSpec("single", 3000)]

    def body(transport):
        with Sharer(transport, specs, threads=1) as sharer:
            assert sharer.stats().dense_own_type_bytes == 0
            sharer.average([np.ones(6000, np.float16), np.ones(3000, np.float32)])
            sharer.start(sharer.bucket(["half"]), [np.ones(6000, np.float16)])
            sharer.wait()
            return sharer.stats()

    for stats in on_all(in_process(3), body):  # A rank of a ring of 3 sends 4/3 of the data.
        assert stats.dense_bytes == (2 * 6000 * 4 + 3000 * 4) * 4 // 3
        assert stats.dense_own_type_bytes == (2 * 6000 * 2 + 3000 * 4) * 4 // 3


def test_reduce_scatter_fills_each_ranks_shard():
    def body(sharer):
        return step_of(sharer), owed(sharer), sharer.shard("weight", sharer.rank)

    results, residuals, shards = zip(*with_sharers(body, exchange="reduce-scatter"), strict=True)
    mean = np.concatenate([result[shard] for result, shard in zip(results, shards, strict=True)])
    given = sum(gradients(rank)[0] for rank in range(3))
    np.testing.assert_allclose(3 * mean + sum(residuals)[: given.size], given, atol=1e-4)


def test_nd4j_sends_whole_thresholds():
    options = Nd4jOptions(policy="fixed", threshold=2.0, clip_period=0, sum=True)
    signs = np.random.default_rng(0).integers(-1, 2, (3, 5000)).astype(np.float32)

    def body(transport):
        sharer, values = Sharer(transport, [TensorSpec("w", 5000)], nd4j=options), 2.5 * signs[transport.rank]
        sharer.average([values])
        np.testing.assert_array_equal(values, 2 * signs.sum(axis=0))
        np.testing.assert_array_equal(sharer.residual("w"), 0.5 * signs[transport.rank])
        return sharer.stats()

    stats = on_all(in_process(), body)[0]
    assert stats.nd4j_threshold == 2


def test_the_loss_scale_is_read_at_each_step():
    def body(transport):
        scale = np.ones(1, np.float32)
        sharer, arrays = Sharer(transport, SPECS, loss_scale=scale), gradients(transport.rank)
        scale[0] = 1024
        for each in arrays:
            each *= scale
        sharer.average(arrays)
        return np.concatenate(arrays) / 1024 + owed(sharer) - np.concatenate(gradients(transport.rank))

    np.testing.assert_allclose(sum(on_all(in_process(), body)), 0, atol=1e-4)


def test_a_step_can_be_rolled_back_or_given_back():
    def body(sharer):
        first = step_of(sharer)
        sharer.roll_back()
        assert not owed(sharer).any()
        np.testing.assert_array_equal(step_of(sharer), first)
        sharer.give_back("weight", first[: SPECS[0].elements])
        return sharer.residual("weight") - gradients(sharer.rank)[0]

    np.testing.assert_allclose(sum(with_sharers(body, rollback=True)), 0, atol=1e-4)


def test_residuals_are_copied_into_arrays_that_fit():
    def body(sharer):
        step_of(sharer)
        *others, bias = targets = [np.ones(spec.elements, np.float32) for spec in SPECS]
        for dtype in ("float16", "float64"):
            with pytest.raises(Error, match=f'target of "bias" must be float32, not {dtype}'):
                sharer.copy_residuals([*others, bias.astype(dtype)])
        with pytest.raises(Error, match='target of "bias" has 6 elements'):
            sharer.copy_residuals([*others, bias[1:]])
        assert np.concatenate(targets).min() == 1
        sharer.copy_residuals(targets)
        np.testing.assert_array_equal(np.concatenate(targets), owed(sharer))

    with_sharers(body)


def test_factors_are_numbers_or_arrays_and_teach_the_usual_one():
    def body(sharer):
        step_of(sharer)
        assert not sharer.usual_factors().any()
        sharer.applied(np.arange(len(SPECS), dtype=np.float32) / 4)
        np.testing.assert_array_equal(sharer.usual_factors(), np.arange(len(SPECS)) / 4)
        assert not sharer.residual("weight").any()
        step_of(sharer)
        sharer.applied(2)
        np.testing.assert_array_equal(sharer.usual_factors(), 2)
        with pytest.raises(Error, match="must be float32, not float64"):
            sharer.applied(np.ones(1))

    with_sharers(body)


def test_a_run_resumes_exactly_from_memory_and_from_files(tmp_path):
    def first(sharer):
        assert sharer.load(tmp_path) is None
        step_of(sharer)
        sharer.save(tmp_path, b"\0rank %d" % sharer.rank)
        return sharer.state(), step_of(sharer, 1)

    states, wanted = zip(*with_sharers(first), strict=True)

    def again(sharer):
        assert sharer.load(tmp_path) == Resumed(3, True, b"\0rank %d" % sharer.rank)
        np.testing.assert_array_equal(step_of(sharer, 1), wanted[0])
        assert sharer.restore([states[sharer.rank]]) == Resumed(3, True, b"")
        np.testing.assert_array_equal(step_of(sharer, 1), wanted[0])

    with_sharers(again)
    assert with_sharers(lambda sharer: sharer.restore(states), in_process(2))[0] == Resumed(3, False, b"")


def test_decay_reaches_the_library_unrounded():
    """A checkpoint resumes exactly only under equal settings, whichever language wrote it."""
    assert b"decay 0.1," in Sharer(in_process(1)[0], SPECS, decay=0.1).state()


def test_gradients_that_overlap_are_refused():
    sharer, arrays = Sharer(in_process(1)[0], SPECS), gradients(0)
    arrays[2] = arrays[0][-7:]
    with pytest.raises(Error, match="gradients 0 and 2 overlap"):
        sharer.average(arrays)
    with pytest.raises(Error, match="gradients 0 and 2 overlap"):
        sharer.start(sharer.bucket(NAMES), arrays)


@pytest.mark.parametrize(
    ("options", "cause", "code"),
    [
        ({"bits": 2}, "bits", ErrorCode.MISMATCH),
        ({"bits": 99}, "99", ErrorCode.INVALID_ARGUMENT),
        ({"exchange": "ring"}, "not 'ring'", ErrorCode.INVALID_ARGUMENT),
        ({"loss_scale": np.ones(2, np.float32)}, "loss_scale must have 1", ErrorCode.INVALID_ARGUMENT),
    ],
)
def test_one_ranks_bad_setting_fails_on_all_and_spares_the_transport(options, cause, code):
    def body(transport):
        with pytest.raises(Error, match=cause) as raised:
            Sharer(transport, SPECS, **(options if transport.rank == 1 else {}))
        assert raised.value.code == code
        sharer = Sharer(transport, SPECS)
        with pytest.raises(Error, match="there is no tensor"):
            sharer.bucket(["typo" if transport.rank == 1 else "bias"])
        return step_of(sharer)[-7:]

    np.testing.assert_allclose(
        on_all(in_process(), body)[0], sum(gradients(rank)[2] for rank in range(3)) / 3, atol=1e-6
    )


@pytest.mark.parametrize(
    ("method", "good", "bad", "cause"),
    [
        ("save", "folder", "a\0b", "null character"),
        ("load", "folder", "a\0b", "null character"),
        ("restore", [], b"state", "not one state"),
        ("bucket", ["bias"], "bias", "list of names|no tensor 3"),
    ],
)
def test_one_ranks_bad_argument_fails_on_all(method, good, bad, cause, tmp_path, monkeypatch):
    def body(sharer):
        with pytest.raises(Error, match=cause):
            getattr(sharer, method)(bad if sharer.rank == 1 else good)
        return step_of(sharer)

    monkeypatch.chdir(tmp_path)
    first, second, _ = with_sharers(body)
    np.testing.assert_array_equal(first, second)


def test_a_collective_that_is_only_declared_does_not_pass_for_done():
    class Logging(OnlyAllToAll):
        def all_reduce(self, data, stream):
            super().all_reduce(data, stream)

    with pytest.raises(Error, match="only declares all_reduce"):
        with_sharers(step_of, transports_over(Logging), exchange="dense")


@pytest.mark.parametrize("in_bucket", [False, True])
@pytest.mark.parametrize(
    ("failure", "code"),
    [(OSError("cable cut"), ErrorCode.TRANSPORT), (TimeoutError("cable cut"), ErrorCode.TIMEOUT)],
)
def test_a_collectives_exception_is_the_cause_of_the_error(failure, code, in_bucket):
    class Failing(OnlyAllToAll):
        def all_reduce(self, data, stream):
            raise failure

    def body(sharer):
        if in_bucket:
            sharer.start(sharer.bucket(NAMES), gradients(0))
        with pytest.raises(Error, match=f"all_reduce failed on rank {sharer.rank}: .*cable cut") as raised:
            sharer.wait() if in_bucket else step_of(sharer)
        assert (raised.value.code, raised.value.__cause__) == (code, failure)
        with pytest.raises(Error, match=r"failed earlier.*cable cut"):
            step_of(sharer)

    with_sharers(body, transports_over(Failing), exchange="dense")


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(KeyboardInterrupt, KeyboardInterrupt), (SystemExit, SystemExit), (GeneratorExit, Error)],
)
def test_an_interrupt_in_a_collective_stays_an_interrupt(raised, seen):
    class Interrupted(OnlyAllToAll):
        def all_to_all(self, sent, received, stream):
            raise raised

    with pytest.raises(seen):
        Sharer(transports_over(Interrupted)[0], SPECS)


def test_a_missing_peer_is_a_timeout():
    transports = in_process_transports(3, timeout=0.05)
    with pytest.raises(Error, match="ranks 1 and 2") as raised:
        Sharer(transports[0], SPECS)
    assert raised.value.code == ErrorCode.TIMEOUT


def test_at_8_bits_the_first_result_of_a_matrix_has_the_norm_of_the_mean():
    mean = np.mean([gradients(rank)[1] for rank in range(3)], axis=0)
    result = with_sharers(step_of, bits=8, exchange="gather")[0][SPECS[0].elements :][: mean.size]
    assert np.linalg.norm(result) == pytest.approx(np.linalg.norm(mean), 0.02)


def test_health_is_given_by_name_and_needs_shaping():
    def train(sharer):
        step_of(sharer)
        return sharer.health()

    for rank, health in enumerate(with_sharers(train)):
        norms = dict(zip(NAMES, map(np.linalg.norm, gradients(rank)), strict=True))
        assert {name: each.gradient_norm for name, each in health.tensors.items()} == pytest.approx(
            norms, 1e-5
        )
        assert health.total.gradient_norm == pytest.approx(np.linalg.norm([*norms.values()]), 1e-5)
        assert health.tensors["bias"].residual_steps == 0 < health.tensors["weight"].residual_steps
    with pytest.raises(Error, match="not shaped"):
        with_sharers(train, shaping=False)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [((3, 5), "but the shape 3x5"), (12, "tuple of sizes"), ((2**70,), "a size in the shape")],
)
def test_a_bad_shape_is_refused(shape, cause):
    with pytest.raises(Error, match=cause):
        Sharer(in_process(1)[0], [TensorSpec("weight", 12, shape=shape)])


class WithSixteenBits(AllFour):
    def all_reduce_16(self, data, stream):
        self.summed = data.dtype
        self.all_reduce(data, stream)


@pytest.mark.parametrize("kind", [OnlyAllToAll, AllFour, WithSixteenBits])
def test_dense_float16_gradients_are_summed_by_any_collectives(kind):
    def average(transport):
        gradient = (3 * (np.arange(5001) % 7 + transport.rank)).astype(np.float16)
        Sharer(transport, [TensorSpec("weight", 5001, "float16")], "dense").average([gradient])
        return gradient

    members = collectives(kind)
    for result in on_all([Transport.over(each, timeout=DEADLINE) for each in members], average):
        np.testing.assert_array_equal(result, 3 * (np.arange(5001) % 7 + 1))
    assert kind is not WithSixteenBits or members[0].summed == "float16"
