"""The small and hard recipes train through the library at 1 bit about as well as dense."""

import sys
from functools import cache
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("tokenizers.trainers")
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench"))

from quality.catalog import GROUPS  # noqa: E402
from quality.inputs import Inputs  # noqa: E402
from quality.runs import Run  # noqa: E402
from quality.training import train  # noqa: E402

RECIPES = GROUPS["hard"]
MOST_OVER_DENSE = {
    "unlike-rows": 0.05,
    "unlike-columns": 0.05,
    "table": 0.05,
    "spikes": 0.05,
    "small-cnn": 0.15,
    "small-gpt": 0.02,
    "small-gpt-muon": 0.045,
}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """The models are too small for more, and the ranks and other tests need the cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@cache
def figures(name, method, ranks=2):
    recipe = RECIPES[name]
    run = Run(name, recipe.rates[0], recipe.steps, seed=0).by(method, ranks, bits=1)
    return train(run, recipe, recipe.load(Inputs(torch.device("cpu"))))


def over_dense(name, method, ranks=2):
    return figures(name, method, ranks)["loss"] / figures(name, "dense")["loss"] - 1


@pytest.mark.parametrize("name", RECIPES)
def test_the_loss_is_near_that_of_dense(name):
    dense = figures(name, "dense")
    assert dense["loss"] < dense["start_loss"] / 2
    assert over_dense(name, "gradwire") < MOST_OVER_DENSE[name]


@pytest.mark.parametrize("name", RECIPES)
def test_the_result_has_about_the_norm_of_the_true_mean(name):
    """Where a gradient is nearly all noise and two ranks average it, rounding adds most."""
    most = {"unlike-rows": 1.2, "unlike-columns": 1.2, "table": 1.3, "small-gpt-muon": 1.2}.get(name, 1.1)
    assert figures(name, "gradwire")["norm_ratio"] < most


@pytest.mark.parametrize("name", RECIPES)
def test_the_traffic_keeps_to_the_budget(name):
    """Two models have tensors that are too small for it."""
    assert figures(name, "gradwire")["bits_sent"] < {"spikes": 1.4, "small-cnn": 1.7}.get(name, 1.05)


@pytest.mark.parametrize("name", ["unlike-rows", "unlike-columns", "table"])
def test_the_loss_is_near_that_of_dense_on_eight_ranks(name):
    assert over_dense(name, "gradwire", ranks=8) < MOST_OVER_DENSE[name]


@pytest.mark.parametrize("name", ["unlike-rows", "unlike-columns", "table"])
def test_without_shaping_the_quiet_parts_fall_behind(name):
    assert over_dense(name, "unshaped") > 2 * MOST_OVER_DENSE[name]
