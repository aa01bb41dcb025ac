"""The adapters for Lightning, Accelerate and Transformers.

Each `fit_*` trains up to step 4 with a loss scaler, and leaves or reads a checkpoint of step 2.
"""

import shutil

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from frameworks import launched, require
from small_model import all_equal, inputs, loss_of, network, weights_of

import gradwire.torch

STEPS, SAVED_STEP = 4, 2


def scaler_for(rank):
    """It grows at every step, so residuals that kept the scale would show."""
    return torch.amp.GradScaler(torch.device(rank.device).type, init_scale=4.0, growth_interval=1)


def fit_accelerate(rank, folder, resumes, attaches=True):
    from accelerate import Accelerator

    from gradwire.torch.accelerate import attach

    accelerator = Accelerator(cpu=rank.device == "cpu")
    accelerator.scaler = scaler_for(rank)  # Its own is for float16 on a GPU only.
    model = network()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.125))
    handle = attach(accelerator, model, bits=0.5) if attaches else None
    if resumes:
        accelerator.load_state(folder)
    for step in range(SAVED_STEP if resumes else 0, STEPS):
        optimizer.zero_grad()
        accelerator.backward(loss_of(model, inputs(rank, step)))
        optimizer.step()
        if step + 1 == SAVED_STEP:
            accelerator.save_state(folder)
    return model, handle


def fit_lightning(rank, folder, resumes, attaches=True, **trainer_options):
    import lightning.pytorch as lightning

    from gradwire.torch.lightning import SharingCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            return loss_of(self.network, inputs(rank, self.global_step))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.125)

    class ScalingOnly(lightning.plugins.MixedPrecision):
        def autocast_context_manager(self):
            return torch.autocast(self.device, enabled=False)

    kind = torch.device(rank.device).type
    sharing = SharingCallback(bits=0.5)
    saving = lightning.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)
    trainer = lightning.Trainer(
        **{"strategy": "ddp", "num_nodes": rank.size, "max_epochs": STEPS // SAVED_STEP, **trainer_options},
        callbacks=[saving, sharing] if attaches else [saving],
        plugins=ScalingOnly("16-mixed", kind, scaler_for(rank)),
        accelerator=kind,
        devices=1,
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model = Module()
    checkpoint = folder / f"step={SAVED_STEP}.ckpt" if resumes else None
    trainer.fit(model, torch.utils.data.DataLoader(range(SAVED_STEP)), ckpt_path=checkpoint)
    return model, sharing.handle if attaches else None


def trainer_of(rank, folder):
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network()

        def forward(self, unused):
            return {"loss": loss_of(self.network, inputs(rank, trainer.state.global_step))}

    arguments = TrainingArguments(
        str(folder),
        max_steps=STEPS,
        save_steps=SAVED_STEP,
        optim="sgd",
        learning_rate=0.125,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=rank.device == "cpu",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(Model(), arguments, train_dataset=[{"unused": 0}] * 1000)
    trainer.accelerator.scaler = scaler_for(rank)
    return trainer


def fit_transformers(rank, folder, resumes, attaches=True):
    from gradwire.torch.transformers import attach

    trainer = trainer_of(rank, folder / "elsewhere" if resumes else folder)
    callback = attach(trainer, bits=0.5) if attaches else None
    trainer.train(str(folder / f"checkpoint-{SAVED_STEP}") if resumes else None)
    return trainer.model, callback and callback.handle


FITS = {"accelerate": fit_accelerate, "lightning": fit_lightning, "transformers": fit_transformers}


@pytest.fixture(params=FITS)
def fit(request):
    require(request.param)
    return FITS[request.param]


def fit_by_hand(rank):
    model = torch.nn.parallel.DistributedDataParallel(network().to(rank.device))
    gradwire.torch.attach(model, bits=0.5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, inputs(rank, step)).backward()
        optimizer.step()
    return weights_of(model)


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
