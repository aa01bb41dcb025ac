"""The adapters for Lightning, Accelerate and Transformers."""

import shutil

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from fits import SAVED_STEP, STEPS, fit_accelerate, fit_by_hand, fit_lightning, fit_transformers, trainer_of
from frameworks import launched, require
from small_model import all_equal, inputs, loss_of, network, weights_of

FITS = {"accelerate": fit_accelerate, "lightning": fit_lightning, "transformers": fit_transformers}


@pytest.fixture(params=FITS)
def fit(request):
    require(request.param)
    return FITS[request.param]


def fit_and_resume(rank, fit, folder):
    with launched(rank):
        model, handle = fit(rank, folder, resumes=False)
        stats = handle.stats()
        assert stats.steps == STEPS and 0 < stats.bytes_sent < stats.dense_bytes / 10
        dist.barrier()
        resumed, handle = fit(rank, folder, resumes=True)
        assert handle.stats().steps == STEPS - SAVED_STEP
    return weights_of(model), weights_of(resumed), fit_by_hand(rank)


def test_the_hook_runs_with_the_scaler_and_each_ranks_state_comes_back(ranks, fit, tmp_path):
    straight, resumed, by_hand = zip(*ranks.run(fit_and_resume, fit, tmp_path), strict=True)
    assert all_equal(straight)
    assert all_equal([straight[0], *resumed])
    assert all_equal([straight[0], *by_hand])
    # Stored checkpoints depend on these names.
    folder = {fit_accelerate: "gradwire", fit_transformers: f"checkpoint-{SAVED_STEP}/gradwire"}.get(fit)
    assert folder is None or len(list(tmp_path.glob(f"{folder}/*.gwc"))) == ranks.size


def logged_by_accelerate(rank, folder):
    from accelerate import Accelerator
    from accelerate.tracking import GeneralTracker

    from gradwire.torch.accelerate import attach

    class Tracker(GeneralTracker):
        name, requires_logging_directory, tracker = "list", False, None

        def log(self, values, step):
            rows.append(values)

    rows = []
    accelerator = Accelerator(cpu=rank.device == "cpu", log_with=Tracker())
    accelerator.init_trackers("test")
    model = accelerator.prepare(network())
    handle = attach(accelerator, model, bits=1.0)
    next(model.parameters()).register_hook(lambda _: accelerator.log({"in a hook": 1}, step=0))
    for step in range(STEPS):
        accelerator.backward(loss_of(model, inputs(rank, step)))
        if step % 2 == 1:
            accelerator.log({"loss": 1.0}, step=step)
    return [row for row in rows if row.get("loss") == 1], handle


def logged_by_lightning(rank, folder):
    from lightning.pytorch.loggers import Logger

    class ListLogger(Logger):
        name, version = "list", 0

        def log_hyperparams(self, *_):
            pass

        def log_metrics(self, metrics, step):
            rows.append(metrics)

    rows = []
    return rows, fit_lightning(rank, folder, resumes=False, logger=ListLogger(), log_every_n_steps=2)[1]


def logged_by_transformers(rank, folder):
    from transformers import TrainerCallback

    from gradwire.torch.transformers import attach

    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            rows.extend([dict(logs)] if "loss" in logs else [])

    rows = []
    trainer = trainer_of(rank, folder, logging_steps=2)
    trainer.add_callback(Logger())  # As the Trainer's own loggers do, it comes before the adapter.
    sharing = attach(trainer, bits=1.0)
    trainer.train()
    return rows, sharing.handle


def check_the_log(rank, run, folder):
    with launched(rank):
        rows, handle = run(rank, folder)
    stats, health = handle.stats(), handle.health()
    assert any(name.endswith("2.weight") for name in health.tensors)
    if rank.index == 0:
        saved = stats.dense_bytes - stats.bytes_sent
        assert [row["gradwire/bytes_saved"] for row in rows] == pytest.approx([saved / 2, saved], 1e-3)
        assert rows[-1]["gradwire/own_type_bytes_saved"] == pytest.approx(saved, 1e-3)
        assert rows[-1]["gradwire/gradient_norm"] == health.total.gradient_norm > 0
        assert rows[-1]["gradwire/worst_rows"] == health.total.worst_rows > 0
        assert rows[-1]["gradwire/residual_steps"] > 0


@pytest.mark.parametrize("run", [logged_by_accelerate, logged_by_lightning, logged_by_transformers])
def test_health_and_the_bytes_saved_reach_the_frameworks_logger(ranks, run, tmp_path):
    require(run.__name__.removeprefix("logged_by_"))
    ranks.run(check_the_log, run, tmp_path)


def resume_a_dense_run(rank, fit, folder):
    with launched(rank):
        fit(rank, folder, resumes=False, attaches=False)
        dist.barrier()
        with pytest.warns(UserWarning, match="no residuals were restored"):
            _, handle = fit(rank, folder, resumes=True)
    assert handle.stats().steps == STEPS - SAVED_STEP


def test_a_checkpoint_without_state_gets_a_warning(ranks, fit, tmp_path):
    ranks.run(resume_a_dense_run, fit, tmp_path)


def residual_at_the_checkpoint(rank, folder, resumes):
    with launched(rank):
        _, handle = fit_lightning(rank, folder, resumes, max_epochs=1)
    return handle.residual("network.2.weight")


def test_lightning_keeps_the_mean_residual_with_more_ranks(ranks_of, tmp_path):
    require("lightning")
    saved = torch.stack(ranks_of(3).run(residual_at_the_checkpoint, tmp_path, resumes=False)).mean(0)
    loaded = torch.stack(ranks_of(4).run(residual_at_the_checkpoint, tmp_path, resumes=True)).mean(0)
    assert (loaded - saved).norm() < 1e-5 * saved.norm()


def fit_in_stages(rank, folder):
    with launched(rank):
        model, _ = fit_lightning(rank, folder, resumes=False, max_epochs=1)
        trainer, batches = model.trainer, torch.utils.data.DataLoader(range(SAVED_STEP))
        trainer.fit_loop.max_epochs += 1
        trainer.fit(model, batches)
        assert torch.equal(weights_of(model), fit_by_hand(rank))

        model.network[0].requires_grad_(False)
        trainer.fit_loop.max_epochs += 1
        with pytest.warns(UserWarning, match="residuals of the last fit are dropped"):
            trainer.fit(model, batches)


def test_lightning_keeps_the_residuals_from_one_fit_to_the_next(ranks, tmp_path):
    require("lightning")
    ranks.run(fit_in_stages, tmp_path)


def resume_the_latest(rank, folder):
    from gradwire.torch.transformers import attach

    with launched(rank):
        model, _ = fit_transformers(rank, folder, resumes=False)
        dist.barrier()
        if rank.index == 0:
            shutil.rmtree(folder / f"checkpoint-{STEPS}")
        dist.barrier()
        trainer = trainer_of(rank, folder)
        attach(trainer, bits=0.5)
        with pytest.raises(RuntimeError, match="already"):
            attach(trainer)
        trainer.train(resume_from_checkpoint=True)
    assert torch.equal(weights_of(model), weights_of(trainer.model))


def test_the_trainer_finds_its_latest_checkpoint(ranks, tmp_path):
    require("transformers")
    ranks.run(resume_the_latest, tmp_path)


def fit_without_ddp(rank, framework, folder):
    with launched(rank), pytest.raises(TypeError, match="nothing to compress"):
        if framework == "lightning":
            fit_lightning(rank, folder, resumes=False, strategy="auto", num_nodes=1)
        elif framework == "accelerate":
            from accelerate import Accelerator

            from gradwire.torch.accelerate import attach

            attach(Accelerator(cpu=rank.device == "cpu"), network())
        else:
            from gradwire.torch.transformers import attach

            trainer = trainer_of(rank, folder)
            trainer.accelerator.prepare_model = lambda model, **_: model  # As in a run of one process.
            attach(trainer)
            trainer.train()


@pytest.mark.parametrize("framework", FITS)
def test_without_ddp_it_raises(ranks, framework, tmp_path):
    require(framework)
    ranks.run(fit_without_ddp, framework, tmp_path)
