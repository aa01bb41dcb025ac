"""FSDP2 models in Accelerate, the Trainer and Lightning: two replicas of two shards."""

import contextlib
from unittest import mock

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from fits import SAVED_STEP, STEPS, lightning_of, train_accelerated, trainer_of
from frameworks import launched, require
from fsdp_rig import mean_residuals, mesh_of, shards_of
from small_model import inputs, loss_of, network
from torch.distributed.fsdp import fully_shard

import gradwire.torch
from gradwire.torch._frameworks import find_parallel


@pytest.fixture(params=["cpu", "cuda"])
def ranks(request, ranks_of):
    return ranks_of(4, request.param)


@contextlib.contextmanager
def accelerated(rank):
    """Accelerate shards only on GPUs, so the CPU's ranks pose as some."""
    from accelerate import DistributedType, PartialState

    def use_the_cpu(state):
        state.device = torch.device("cpu")

    posing = {"_prepare_backend": lambda *_: ("gloo", DistributedType.MULTI_GPU), "set_device": use_the_cpu}
    with (
        launched(rank),
        mock.patch.multiple(PartialState, **posing) if rank.device == "cpu" else launched(rank),
    ):
        yield


def parallelism(replicas):
    from accelerate import ParallelismConfig

    return ParallelismConfig(dp_replicate_size=replicas, dp_shard_size=4 // replicas)


def fit_accelerate(rank, folder, replicas=2, resumes=False, steps=STEPS, **options):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    from gradwire.torch.accelerate import attach

    with accelerated(rank):
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
        accelerator = Accelerator(fsdp_plugin=plugin, parallelism_config=parallelism(replicas))
        model = network()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.125))
        handle = attach(accelerator, model, bits=0.5, **options)
        train_accelerated(rank, accelerator, model, optimizer, folder, resumes, steps)
    return model, handle


def fit_transformers(rank, folder, replicas=2, resumes=False, steps=STEPS, **options):
    from gradwire.torch.transformers import attach

    with accelerated(rank):
        trainer = trainer_of(
            rank,
            folder / "elsewhere" if resumes else folder,
            fsdp=True,
            fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
            parallelism_config=parallelism(replicas),
            max_steps=steps,
            use_cpu=False,
        )
        # Accelerate 1.15 steps the optimizer to load its state, and the scaler must have its scale by then.
        trainer.accelerator.scaler.scale(torch.ones((), device=rank.device))
        sharing = attach(trainer, bits=0.5, **options)
        if resumes and steps == SAVED_STEP:  # The Trainer would take one step more.
            trainer.get_batch_samples = lambda *_: ([], None)
        trainer.train(str(folder / f"checkpoint-{SAVED_STEP}") if resumes else None)
    return trainer.model, sharing.handle


def fit_lightning(rank, folder, replicas=2, resumes=False, steps=STEPS, **options):
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.strategies import ModelParallelStrategy

    from gradwire.torch.lightning import SharingCallback

    with launched(rank):
        sharing, saving = (
            SharingCallback(bits=0.5, **options),
            ModelCheckpoint(folder, "{step}", save_top_k=-1),
        )
        strategy = ModelParallelStrategy(data_parallel_size=4, tensor_parallel_size=1)
        trainer, model, batches = lightning_of(
            rank, [saving, sharing], scales=False, strategy=strategy, max_epochs=steps // SAVED_STEP
        )
        mesh = mesh_of(rank, (replicas, 4 // replicas))
        type(model).configure_model = lambda self: fully_shard(self.network, mesh=mesh) and None
        trainer.fit(model, batches, ckpt_path=folder / f"step={SAVED_STEP}.ckpt" if resumes else None)
    return model, sharing.handle


FITS = {"accelerate": fit_accelerate, "transformers": fit_transformers, "lightning": fit_lightning}
ADVICE = {
    "accelerate": "parallelism_config_dp_replicate_size: 2 and parallelism_config_dp_shard_size: 2",
    "transformers": r"TrainingArguments parallelism_config=.*dp_replicate_size=2, dp_shard_size=2",
    "lightning": r"configure_model.*\(2, 2\)",
}


def fit_by_hand(rank):
    model = fully_shard(network().to(rank.device), mesh=mesh_of(rank))
    gradwire.torch.attach(model, bits=0.5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, inputs(rank, step)).backward()
        optimizer.step()
    return shards_of(model.parameters())


def fits_and_resumes(rank, framework, folder):
    fit = FITS[framework]
    model, handle = fit(rank, folder)
    stats = handle.stats()
    assert stats.steps == STEPS and 0 < stats.bytes_sent < stats.dense_bytes / 10
    dist.barrier()
    resumed, handle = fit(rank, folder, resumes=True)
    assert handle.stats().steps == STEPS - SAVED_STEP
    assert torch.equal(shards_of(model.parameters()), fit_by_hand(rank))
    assert torch.equal(shards_of(model.parameters()), shards_of(resumed.parameters()))

    saved = mean_residuals(*fit(rank, folder, steps=SAVED_STEP))
    dist.barrier()
    with pytest.warns(match="nothing is sent") if rank.index == 0 else contextlib.nullcontext():
        loaded = mean_residuals(*fit(rank, folder, replicas=1, resumes=True, steps=SAVED_STEP))
    for name, mean in saved.items():
        assert (loaded[name] - mean).norm() <= 1e-5 * mean.norm(), name

    with pytest.raises(ValueError, match=ADVICE[framework]):
        fit(rank, folder, replicas=1, node=rank.index // 2)


@pytest.mark.parametrize("framework", FITS)
def test_the_same_line_serves_a_sharded_model_and_its_checkpoints(ranks, framework, tmp_path):
    require(framework)
    ranks.run(fits_and_resumes, framework, tmp_path)


def finds_the_root(rank):
    """Accelerate compiles a model before it shards it. Nothing is run, since compiling takes seconds."""
    inner = network().to(rank.device)
    fully_shard(inner[2], mesh=mesh_of(rank))
    root = fully_shard(torch.compile(inner, backend="eager"), mesh=mesh_of(rank))
    handle = gradwire.torch.attach(find_parallel(root, ""), bits=1.0)
    assert handle.budget().tensors.keys() == dict(inner.named_parameters()).keys()


def test_the_wrapper_of_a_compiled_model_may_be_the_sharded_root(ranks):
    ranks.run(finds_the_root)
