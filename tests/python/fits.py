"""One small training in each framework, and by hand.

Each `fit_*` trains up to step 4 with a loss scaler, and leaves or reads a checkpoint of step 2.
"""

import torch
from small_model import inputs, loss_of, network, weights_of

import gradwire.torch

STEPS, SAVED_STEP = 4, 2


def scaler_for(rank):
    """It grows at every step, so residuals that kept the scale would show."""
    return torch.amp.GradScaler(torch.device(rank.device).type, init_scale=4.0, growth_interval=1)


def train_accelerated(rank, accelerator, model, optimizer, folder, resumes, steps=STEPS):
    if resumes:
        accelerator.load_state(folder)
    for step in range(SAVED_STEP if resumes else 0, steps):
        optimizer.zero_grad()
        accelerator.backward(loss_of(model, inputs(rank, step)))
        optimizer.step()
        if step + 1 == SAVED_STEP:
            accelerator.save_state(folder)


def fit_accelerate(rank, folder, resumes, attaches=True):
    from accelerate import Accelerator

    from gradwire.torch.accelerate import attach

    accelerator = Accelerator(cpu=rank.device == "cpu")
    accelerator.scaler = scaler_for(rank)  # Its own is for float16 on a GPU only.
    model = network()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.125))
    handle = attach(accelerator, model, bits=0.5) if attaches else None
    train_accelerated(rank, accelerator, model, optimizer, folder, resumes)
    return model, handle


def lightning_of(rank, callbacks, plugins=(), scales=True, **options):
    """A Trainer, a model and an epoch's batches."""
    import lightning.pytorch as lightning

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
    trainer = lightning.Trainer(
        **{
            "strategy": "ddp",
            "num_nodes": rank.size,
            "max_epochs": STEPS // SAVED_STEP,
            "logger": False,
            **options,
        },
        callbacks=callbacks,
        plugins=[*[ScalingOnly("16-mixed", kind, scaler_for(rank))] * scales, *plugins],
        accelerator=kind,
        devices=1,
        use_distributed_sampler=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    return trainer, Module(), torch.utils.data.DataLoader(range(SAVED_STEP))


def fit_lightning(rank, folder, resumes, attaches=True, **trainer_options):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from gradwire.torch.lightning import SharingCallback

    sharing, saving = SharingCallback(bits=0.5), ModelCheckpoint(folder, "{step}", save_top_k=-1)
    trainer, model, batches = lightning_of(
        rank, [saving, sharing] if attaches else [saving], **trainer_options
    )
    checkpoint = folder / f"step={SAVED_STEP}.ckpt" if resumes else None
    trainer.fit(model, batches, ckpt_path=checkpoint)
    return model, sharing.handle if attaches else None


def trainer_of(rank, folder, **options):
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network()

        def forward(self, unused):
            return {"loss": loss_of(self.network, inputs(rank, trainer.state.global_step))}

    arguments = TrainingArguments(
        str(folder),
        optim="sgd",
        learning_rate=0.125,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        report_to="none",
        disable_tqdm=True,
        **{"max_steps": STEPS, "save_steps": SAVED_STEP, "use_cpu": rank.device == "cpu", **options},
    )
    trainer = Trainer(
        Model(), arguments, train_dataset=[{"unused": 0}] * 1000, eval_dataset=[{"unused": 0}] * 3
    )
    trainer.accelerator.scaler = scaler_for(rank)
    return trainer


def fit_transformers(rank, folder, resumes, attaches=True):
    from gradwire.torch.transformers import attach

    trainer = trainer_of(rank, folder / "elsewhere" if resumes else folder)
    callback = attach(trainer, bits=0.5) if attaches else None
    trainer.train(str(folder / f"checkpoint-{SAVED_STEP}") if resumes else None)
    return trainer.model, callback and callback.handle


def fit_by_hand(rank, steps=range(STEPS)):
    model = torch.nn.parallel.DistributedDataParallel(network().to(rank.device))
    gradwire.torch.attach(model, bits=0.5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, inputs(rank, step)).backward()
        optimizer.step()
    return weights_of(model)
