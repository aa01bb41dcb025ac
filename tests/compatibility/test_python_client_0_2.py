"""A NumPy client of what 0.2.0 added, and its checkpoints. Later versions must pass it unchanged."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwire

SAMPLES = Path(__file__).parent / "samples" / "version2"
MATRIX = {"weight": (136, 128), "bias": (7,)}
# Each sample's ranks, shapes and options.
CHECKPOINTS = {
    "auto": (2, {"table": (2056, 8), "flat": (5000,), "bias": (7,)}, {"bits": "auto", "exchange": "gather"}),
    "blocks": (2, {"flat": (8192,)}, {"exchange": "sharded"}),
    "sharded": (3, MATRIX, {"exchange": "sharded", "pack_residuals": True}),
    "two-level": (4, {"weight": (72, 120)}, {"exchange": "two-level"}),
    "unshaped": (
        2,
        {"flat": (5000,), "bias": (7,)},
        {"bits": "dense", "exchange": "gather", "shaping": False},
    ),
}


def make_sharer(transport, shapes, **options):
    tensors = [gradwire.TensorSpec(name, math.prod(shape), shape=shape) for name, shape in shapes.items()]
    node = transport.rank // 2 if options["exchange"] == "two-level" else None
    return gradwire.Sharer(transport, tensors, node=node, threads=1, **options)


def on_threads(body, *arguments):
    with ThreadPoolExecutor(len(arguments[0])) as pool:
        return list(pool.map(body, *arguments))


def gradients_of(shapes, rank, step):
    random = np.random.default_rng([rank, step])
    return [random.standard_normal(math.prod(shape), np.float32) for shape in shapes.values()]


def fingerprint(values):
    """Three projections, which stand for the values in a sample's attachment."""
    return (np.sin(np.outer([1, 2, 3], np.arange(len(values)))) @ values / math.sqrt(len(values))).tolist()


def test_budgets_factors_and_a_newcomer():
    def run(first, everyone):
        options = {"least_bits": 0.5, "slack": 0.1, "rebalance": False, "pack_residuals": True}
        with make_sharer(first, MATRIX, bits="auto", exchange="gather", shaping=True, **options) as sharer:
            bucket, is_new = sharer.bucket(MATRIX), first.ranks == 1
            sharer.choose_with(shards=gradwire.in_process_transports(1)[0])
            assert isinstance(sharer.budget(), gradwire.Budget) and sharer.budget().automatic
            if not is_new:
                sharer.set_bits(bits=2.0)
                sharer.set_bits(bits="dense", names=["bias"], stream=None)
                sharer.average(gradients_of(MATRIX, first.rank, 0))
            before = sharer.residual("weight")
            found = sharer.regroup(transport=everyone, afresh=False, stream=None)
            assert isinstance(found, gradwire.Regrouped) and found.source != 2
            assert (found.steps, found.lost, found.any_behind) == (1, 0, True)
            assert found.behind == found.fresh == is_new
            assert sharer.budget().tensors == {"weight": 2.0, "bias": "dense"}

            sharer.average(gradients_of(MATRIX, sharer.rank, 7))
            sharer.applied(factors=0.0, stream=None)
            given, results = (gradients_of(MATRIX, sharer.rank, 1) for _ in range(2))
            sharer.start(bucket, results)
            sharer.collect(stream=None)
            sharer.wait()
            sharer.applied(np.ones(2, np.float32))
            assert_array_equal(sharer.usual_factors(stream=None), [1, 1])
            health = sharer.health(stream=None)
            assert sharer.route().shaped and health.total.worst_rows > 0 and health.total.residual_steps > 0
            assert_allclose(health.tensors["weight"].gradient_norm, np.linalg.norm(given[0]), rtol=1e-4)
            return results[0], before + given[0] - sharer.residual("weight")

    first = [*gradwire.in_process_transports(2), *gradwire.in_process_transports(1)]
    results, sent = zip(*on_threads(run, first, gradwire.in_process_transports(3)), strict=True)
    assert_array_equal(results[1:], [results[0]] * 2)
    assert_allclose(np.mean(sent, axis=0), results[0], atol=1e-3)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_opens(name, tmp_path):
    """The attachment has the budget, and the mean gradients less the results, summed over the steps."""
    ranks, shapes, options = CHECKPOINTS[name]
    folder = shutil.copytree(SAMPLES / name, tmp_path / name)

    def load(transport):
        with make_sharer(transport, shapes, **options) as sharer:
            resumed, budget = sharer.load(folder), sharer.budget()
            saved = json.loads(resumed.attachment)
            assert (resumed.ranks, resumed.exact) == (ranks, True)
            assert [budget.bits, budget.automatic, budget.tensors] == saved["budget"]
            assert_allclose(sharer.usual_factors(), 0.5)
            return saved["owed"], np.concatenate([sharer.residual(tensor) for tensor in shapes])

    owed, residuals = zip(*on_threads(load, gradwire.in_process_transports(ranks)), strict=True)
    assert np.linalg.norm(owed[0]) > 0.05
    assert_allclose(fingerprint(np.mean(residuals, axis=0)), owed[0], atol=1e-3)
