"""bench/local_steps.py: its rounds against a plain DiLoCo, and its command line."""

import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("tokenizers.trainers")
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench"))

from bench_rig import on_all_devices, relative_error  # noqa: E402

import jsonl  # noqa: E402
import local_steps  # noqa: E402
from quality import hard  # noqa: E402
from quality.catalog import PRETRAINING, RECIPES  # noqa: E402
from quality.inputs import Inputs  # noqa: E402
from quality.local import LocalTrainer, Rounds  # noqa: E402
from quality.methods import Shared  # noqa: E402
from quality.runs import Run  # noqa: E402

CPU = torch.device("cpu")
SPIKES = replace(RECIPES["spikes"], settings=PRETRAINING, batch=24)


def finish(trainer, run):
    while trainer.steps_done < run.steps:
        trainer.step()


def plain_diloco(run, recipe, task, rounds):
    """It uses torch.optim, and rounds nothing. Returns the first and last weights."""
    generator = torch.Generator().manual_seed(run.seed)
    start = task.model.initial_parameters(generator, {}, CPU)
    picks = torch.randint(len(task.examples.train), (run.steps, recipe.batch), generator=generator)
    shared, workers = start.clone(), [start.clone().requires_grad_() for _ in range(run.ranks)]
    inner = torch.optim.AdamW(workers, betas=(0.9, 0.95), weight_decay=0.1)
    outer = torch.optim.SGD([shared], lr=rounds.rate, momentum=rounds.momentum, nesterov=rounds.momentum > 0)
    arrivals = {}
    for step, share in enumerate(recipe.settings.schedule(run.steps), 1):
        inner.zero_grad()
        for weights, own in zip(workers, picks[step - 1].chunk(run.ranks), strict=True):
            task.model.loss(task.model.split(weights[None]), task.examples.train[own][None].cpu()).backward()
            torch.nn.utils.clip_grad_norm_(weights, 1)
        inner.param_groups[0]["lr"] = run.rate * float(share)
        inner.step()
        if step % rounds.every == 0:
            sent = torch.stack(workers).detach()
            shared.grad = shared - sent.mean(0)
            outer.step()
            arrivals[step + rounds.delay] = shared - sent
        for weights, correction in zip(workers, arrivals.pop(step, ()), strict=False):
            weights.data += correction
    return start, shared


@on_all_devices
@pytest.mark.parametrize("delay", [0, 2])
def test_local_steps_train_as_a_plain_diloco(device, delay):
    recipe = replace(SPIKES, at_once=12)
    task, rounds = recipe.load(Inputs(torch.device(device))), Rounds(4, 0.7, 0.5, delay=delay)
    run = Run("spikes", 1e-3, 12, 0).by("gradwire", 3, 8)
    with closing(LocalTrainer(run, recipe, task, rounds)) as trainer:
        if device == "cuda":
            trainer.capture()
        finish(trainer, run)
        assert 8 * trainer._method.bytes_per_step() / task.model.size() == pytest.approx(2 * 8 / 4, rel=0.25)
    start, wanted = plain_diloco(run, recipe, task, rounds)
    assert relative_error(trainer.parameters.cpu() - start, wanted - start) < 0.03


@on_all_devices
@pytest.mark.parametrize("packs", [False, True], ids=["float32", "packed"])
def test_residuals_are_copied_on_their_device(device, packs):
    model = hard.SmallCnn()
    given = torch.randn(3, model.size(), generator=torch.Generator().manual_seed(0))
    rows = given.to(device, copy=True)
    with closing(Shared(rows, model, 1.0, pack_residuals=packs)) as method:
        method.exchange()
        mean = rows[0].cpu().clone()
        method.copy_residuals()
    assert relative_error(mean, given.mean(0)) > 0.1
    assert relative_error(mean + rows.cpu().mean(0), given.mean(0)) < 1e-3


@on_all_devices
def test_a_worker_keeps_in_its_weights_what_its_message_left_out(device):
    """So after a round, the workers' mean is what it would be without any rounding."""
    task, rounds = SPIKES.load(Inputs(torch.device(device))), Rounds(4)
    run = Run("spikes", 1e-3, 4, 0).by("gradwire", 3, 0.5)
    with closing(LocalTrainer(run, SPIKES, task, rounds)) as trainer:
        finish(trainer, run)
    start, wanted = plain_diloco(run, SPIKES, task, rounds)
    assert relative_error(trainer.parameters.cpu() - start, wanted - start) > 0.1
    assert relative_error(trainer._weights.mean(0).cpu() - start, wanted - start) < 0.01


@pytest.mark.parametrize("decay", [1, 0.9])
def test_with_a_decay_the_workers_restart_from_the_shared_weights(decay):
    run = Run("spikes", 1e-3, 8, 0).by("gradwire", 3, 0.5)
    with closing(LocalTrainer(run, SPIKES, SPIKES.load(Inputs(CPU)), Rounds(4, decay=decay))) as trainer:
        finish(trainer, run)
        assert (trainer._method._sharers[0].stats().codec.dropped_norm > 0) == (decay < 1)
    torch.testing.assert_close(trainer._weights, trainer.parameters.expand(3, -1), rtol=0, atol=1e-6)


def test_local_steps_and_their_rivals_send_equal_bytes_and_are_stored_once(tmp_path, capsys):
    out = tmp_path / "rows.jsonl"
    options = "--device cpu --ranks 2 --steps 8 --bits 1 --every 2 4"
    words = ["small-gpt", *options.split(), f"--out={out}"]
    assert local_steps.main(words) == 0
    table, rows = capsys.readouterr().out, jsonl.read(out)
    assert [row["bits_sent"] for row in rows[1:]] == pytest.approx([1] * 4, rel=0.05)
    assert all(row["loss"] < row["start_loss"] for row in rows)
    assert local_steps.main(words) == 0
    assert (capsys.readouterr().out, jsonl.read(out)) == (table, rows)


@pytest.mark.parametrize(
    ("words", "message"), [("spikes --every 4 --delay 4", "4 steps late"), ("cnn", "need AdamW")]
)
def test_local_steps_that_cannot_run_are_refused(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        local_steps.main(words.split())
    assert message in capsys.readouterr().err
