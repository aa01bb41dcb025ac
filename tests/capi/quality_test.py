"""bench/quality, which drives the C interface from PyTorch. GRADWIRE_LIBRARY names libgradwire.so."""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("tokenizers.trainers")

BENCH = Path(__file__).resolve().parents[2] / "bench" / "quality"
sys.path.insert(0, str(BENCH))

import corpus  # noqa: E402
from codec import load_library  # noqa: E402
from exchanges import Dense, Gather  # noqa: E402
from model import Gpt  # noqa: E402
from training import Recipe, Trainer  # noqa: E402

LIBRARY = Path(os.environ["GRADWIRE_LIBRARY"])
MODEL = Gpt(layers=2, width=64, heads=2, context=16)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
on_all_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def plain_loss(weights, tokens):
    """One worker's model, with its attention written out, in float64."""

    def norm(x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    future = torch.ones(MODEL.context, MODEL.context, dtype=torch.bool).triu(1)
    x = weights["embedding"][tokens[:, :-1]] + weights["positions"]
    for layer in range(MODEL.layers):
        parts = (norm(x) @ weights[f"{layer}.attention.in"].T).chunk(3 * MODEL.heads, -1)
        heads = []
        for head in range(MODEL.heads):
            query, key, value = parts[head :: MODEL.heads]
            scores = norm(query) @ norm(key).mT / query.shape[-1] ** 0.5
            heads.append(scores.masked_fill(future, -torch.inf).softmax(-1) @ value)
        x = x + torch.cat(heads, -1) @ weights[f"{layer}.attention.out"].T
        hidden = torch.nn.functional.gelu(norm(x) @ weights[f"{layer}.mlp.in"].T)
        x = x + hidden @ weights[f"{layer}.mlp.out"].T
    return -(norm(x) @ weights["embedding"].T).log_softmax(-1).gather(2, tokens[:, 1:, None]).mean()


def relative_error(found, wanted):
    return float((found.cpu() - wanted.cpu()).norm() / wanted.cpu().norm())


@on_all_devices
def test_each_worker_gets_the_gradient_of_its_own_batch(device):
    generator = torch.Generator().manual_seed(1)
    parameters = MODEL.initial_parameters(generator)
    tokens = torch.randint(50, (3, 4, MODEL.context + 1), generator=generator)
    gradients = torch.empty(3, MODEL.size(), device=device)
    MODEL.backward(parameters.to(device), tokens.to(device), gradients)
    for found, batch in zip(gradients, tokens, strict=True):
        plain = parameters.double().requires_grad_()
        plain_loss(MODEL.split(plain), batch).backward()
        for name, wanted in MODEL.split(plain.grad).items():
            assert relative_error(MODEL.split(found)[name], wanted) < (1e-5 if device == "cpu" else 0.05), (
                name
            )


@on_all_devices
def test_the_codecs_deliver_the_mean_of_the_workers(device):
    gradients = torch.randn(3, MODEL.size(), generator=torch.Generator().manual_seed(2)).to(device)
    mean = torch.empty(MODEL.size(), device=device)
    total = torch.zeros_like(mean)
    with closing(Gather(load_library(LIBRARY), MODEL, 3, torch.device(device), 2, True)) as exchange:
        for _ in range(40):
            exchange.average(gradients, mean)
            total += mean
    assert relative_error(mean, gradients.mean(0)) > 0.1
    assert relative_error(total / 40, gradients.mean(0)) < 0.05


def test_the_learning_rate_rises_for_100_steps_and_falls_for_1200():
    rates = Recipe().learning_rates()[[0, 49, 99, 1800, 2400, 2999]] / 2e-3
    assert rates.tolist() == pytest.approx([0.01, 0.5, 1, 1, 0.5, 1 / 1200], rel=1e-5)


@needs_gpu
@pytest.mark.parametrize("exchange", ["dense", "gather"])
def test_a_cuda_graph_trains_as_plain_launches_do(exchange):
    tokens = (torch.arange(10_000) ** 2 % 97).cuda()

    def losses(graph):
        dense = exchange == "dense"
        with closing(
            Dense() if dense else Gather(load_library(LIBRARY), MODEL, 8, tokens.device, 1, True)
        ) as made:
            trainer = Trainer(MODEL, Recipe(steps=30), tokens, made)
            trainer.run(graph, exchange)
            return trainer.losses.tolist()

    plain = losses(graph=False)
    assert plain[-1] < 0.8 * plain[0]
    assert losses(graph=True) == pytest.approx(plain, rel=0.02)


def test_the_corpus_repeats_and_counts_copies_once(tmp_path):
    for index in range(40):
        for copy in "ab":
            (tmp_path / f"{copy}{index}.py").write_text(f"value_{index} = {index**3}\n")
    made = corpus.build([tmp_path], 1)
    assert made.describe() == corpus.build([tmp_path], 1).describe()
    assert [(part == made.train[-1]).sum() for part in (made.train, made.held_out)] == [38, 2]


@on_all_devices
def test_a_small_run_learns_with_and_without_the_codec(device, tmp_path):
    command = [
        sys.executable,
        BENCH / "gpt.py",
        "--small",
        "--steps=40",
        "--lr=1e-2",
        "--megabytes=1",
        "--json",
    ]
    command += ["--device", device, "--cache", tmp_path, "--library", LIBRARY]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=300).stdout
    dense, gather = json.loads(output)["runs"]
    assert dense["loss"] < 7  # Guessing gives ln 4096 = 8.3.
    assert gather["loss"] != dense["loss"]
    assert gather["ratio_to_dense"] == pytest.approx(1, abs=0.05)
    assert 0.9 < gather["real_bits"] < 1.2  # The positions are few, and travel uncompressed.
