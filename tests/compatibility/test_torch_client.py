"""A PyTorch client of version 0.1.0, and what that version stored. Later versions must pass it unchanged.

It runs in one process, and uses only the public API and no helper of the other tests.
Each sample is the state after one step of `probe` with GRADIENT.
"""

import importlib
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwire

pytestmark = pytest.mark.filterwarnings("ignore:gradwire. there is only one rank")

SAMPLES = Path(__file__).parent / "samples" / "python"
GRADIENT = np.sin(np.arange(33 * 32)).reshape(33, 32).astype(np.float32)
HOOK = {"bits": 2.0, "exchange": "gather"}
HOOK_STEP = 0.21191170811653137  # What the hook chose for the samples.
FIXED = {"bits": 32, "exchange": "gather", "step_size": 0.375}


def owed_after_rounding(step):
    return GRADIENT - step * np.round(GRADIENT / step)


@pytest.fixture(scope="module")
def torch(tmp_path_factory):
    torch = pytest.importorskip("torch")
    importlib.import_module("gradwire.torch")
    store = torch.distributed.FileStore(str(tmp_path_factory.mktemp("group") / "store"), 1)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", MASTER_PORT="29500"):  # Lightning asks for one.
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        yield torch
        torch.distributed.destroy_process_group()


def probe(torch, base=None):
    """A model whose input becomes the gradient of its one parameter."""

    class Probe(base or torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(GRADIENT.shape))

        def forward(self, gradient):
            return (self.weight * torch.as_tensor(gradient)).sum()

        def training_step(self, batch):
            return self(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    return Probe()


def with_hook(torch, **options):
    model = torch.nn.parallel.DistributedDataParallel(probe(torch))
    return model, gradwire.torch.attach(ddp_model=model, **options)


def with_fsdp(torch, **options):
    fsdp = importlib.import_module("torch.distributed.fsdp")
    if not hasattr(fsdp.FSDPModule, "set_all_reduce_hook"):
        pytest.skip("this PyTorch has no set_all_reduce_hook")
    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    model = fsdp.fully_shard(probe(torch), mesh=mesh)
    adapter = importlib.import_module("gradwire.torch.fsdp")
    return model, adapter.attach(model=model, group=torch.distributed.group.WORLD, **options)


def fit_with_lightning(torch, checkpoint=None):
    """Trains up to step 1."""
    lightning = pytest.importorskip("lightning.pytorch")
    environments = importlib.import_module("lightning.pytorch.plugins.environments")
    callback = importlib.import_module("gradwire.torch.lightning").SharingCallback(save_state=True, **HOOK)
    trainer = lightning.Trainer(
        callbacks=[callback],
        strategy="ddp",
        plugins=environments.LightningEnvironment(),
        accelerator="cpu",
        devices=1,
        max_steps=1,
        barebones=True,
    )
    batches = torch.utils.data.DataLoader([GRADIENT], batch_size=None)
    trainer.fit(probe(torch, lightning.LightningModule), batches, ckpt_path=checkpoint)
    return trainer, callback.handle


def one_round(torch, averager, values):
    averager.start(tensors={"weight": torch.from_numpy(values)})
    means = averager.wait()
    assert averager.commit()
    return means["weight"].numpy()


def sample(torch, name):
    return torch.load(SAMPLES / name, weights_only=True)


def test_the_hook(torch, tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    options = {"scaler": scaler, "guard": True, "rollback": True, "node": 0, "track_dropped": True, **HOOK}
    model, handle = with_hook(torch, **options)
    assert isinstance(handle, gradwire.torch.Handle)
    scaler.scale(model(GRADIENT)).backward()
    owed, dropped = handle.residual(name="weight").numpy(), handle.dropped(name="weight").numpy()
    assert_allclose(model.module.weight.grad.numpy() / 8 + owed + dropped, GRADIENT, atol=1e-6)
    assert 0 < np.linalg.norm(owed) < np.linalg.norm(GRADIENT)
    assert (handle.stats().steps, handle.route().exchange) == (1, "gather")

    handle.save(directory=tmp_path, attachment=b"mine")
    first, second = (with_hook(torch, **options)[1] for _ in range(2))
    assert first.load(directory=tmp_path).attachment == b"mine"
    assert second.load_state_dict(state_dict=handle.state_dict()).exact
    assert_array_equal([first.residual("weight"), second.residual("weight")], [owed, owed])


def test_the_averager(torch):
    from gradwire.torch.averager import Averager

    assert Averager is gradwire.torch.Averager
    tensors = {"weight": torch.from_numpy(GRADIENT)}
    averager = Averager(tensors=tensors, group=torch.distributed.group.WORLD, **FIXED)
    averager.start(tensors)
    averager.abort()
    assert_allclose(one_round(torch, averager, GRADIENT), GRADIENT - owed_after_rounding(0.375), atol=1e-6)
    assert averager.stats().steps > 0

    dense = Averager(tensors, exchange="dense")  # It delivers what it loaded in its next step.
    dense.load_state_dict(state_dict=averager.state_dict())
    assert_allclose(one_round(torch, dense, 0 * GRADIENT), owed_after_rounding(0.375), atol=1e-6)


def test_update_sharing(torch):
    from gradwire.torch.optim import UpdateSharingAdam

    assert UpdateSharingAdam is gradwire.torch.UpdateSharingAdam
    model, settings = probe(torch), {"lr": 0.5, "beta2": 0.9, "eps": 0.1, "weight_decay": 0.25}
    optimizer = UpdateSharingAdam(params=model.parameters(), decay=1.0, group=None, **settings, **FIXED)
    weight = moment = owed = 0
    for step in (1, 2):
        optimizer.zero_grad()
        optimizer.step(closure=lambda step=step: model(step * GRADIENT).backward())
        moment = 0.9 * moment + 0.1 * (step * GRADIENT) ** 2
        owed += step * GRADIENT / (np.sqrt(moment / (1 - 0.9**step)) + 0.1)
        update = 0.375 * np.trunc(owed / 0.375)
        owed -= update
        weight -= 0.5 * (update + 0.25 * weight)
        optimizer.load_state_dict(state_dict=optimizer.state_dict())
    assert_allclose(model.weight.detach(), weight, atol=1e-6)
    assert optimizer.stats().steps == 2


def test_the_launch_helper(torch):
    from gradwire.torch.launch import init_process_group

    assert init_process_group(backend="gloo") == torch.device("cpu")


def test_the_hooks_samples_open(torch):
    """Accelerate and Transformers keep such a folder in their checkpoints."""
    for load, attachment in [
        (lambda handle: handle.load_state_dict(sample(torch, "handle.pt")), b""),
        (lambda handle: handle.load(SAMPLES / "handle"), b"attached"),
    ]:
        _, handle = with_hook(torch, **HOOK)
        resumed = load(handle)
        assert (resumed.ranks, resumed.exact, resumed.attachment) == (1, True, attachment)
        assert_allclose(handle.residual("weight"), owed_after_rounding(HOOK_STEP), atol=1e-6)


def test_the_averagers_sample_opens(torch):
    averager = gradwire.torch.Averager({"weight": torch.from_numpy(GRADIENT)}, exchange="dense")
    averager.load_state_dict(sample(torch, "averager.pt"))
    assert_allclose(one_round(torch, averager, 0 * GRADIENT), owed_after_rounding(0.375), atol=1e-6)


def test_the_optimizers_sample_opens(torch):
    model = probe(torch)
    optimizer = gradwire.torch.UpdateSharingAdam(model.parameters(), exchange="dense", decay=1.0)
    optimizer.load_state_dict(sample(torch, "update_sharing_adam.pt"))
    settings = {"lr": 0.5, "beta2": 0.75, "eps": 1e-12, "weight_decay": 0.25}
    assert settings.items() <= optimizer.param_groups[0].items()
    assert optimizer.state[model.weight]["step"] == 1
    assert_allclose(optimizer.state[model.weight]["exp_avg_sq"], 0.25 * GRADIENT**2, atol=1e-6)
    optimizer.step()  # Adam's first update was the gradient's sign, of which 0.75 was sent.
    assert_allclose(model.weight.detach(), -0.5 * 0.25 * np.sign(GRADIENT), atol=1e-6)


def test_the_fsdp_sample_opens(torch):
    model, handle = with_fsdp(torch, bits=1.0, exchange="dense")
    handle.load_state_dict(state_dict=sample(torch, "fsdp.pt"))
    model(0 * GRADIENT).backward()
    assert_allclose(model.weight.grad.to_local(), owed_after_rounding(0.375), atol=1e-6)
    assert [stats.steps for stats in handle.stats().values()] == [1]


def test_the_lightning_sample_opens(torch):
    _, handle = fit_with_lightning(torch, SAMPLES / "lightning.ckpt")
    assert_allclose(handle.residual("weight"), owed_after_rounding(HOOK_STEP), atol=1e-6)


def refuses(load, state):
    with pytest.raises(gradwire.Error, match="version 99") as raised:
        load(state)
    assert raised.value.code == gradwire.ErrorCode.BAD_MESSAGE


def test_an_unknown_version_is_named(torch):
    state = sample(torch, "handle.pt")
    state["rank0"][8] = 99
    refuses(with_hook(torch, **HOOK)[1].load_state_dict, state)

    optimizer = gradwire.torch.UpdateSharingAdam(probe(torch).parameters())
    refuses(optimizer.load_state_dict, {**sample(torch, "update_sharing_adam.pt"), "gradwire_version": 99})


def test_an_unknown_version_in_a_lightning_checkpoint_is_named(torch, tmp_path):
    checkpoint = sample(torch, "lightning.ckpt")
    checkpoint["callbacks"]["SharingCallback"]["version"] = 99
    torch.save(checkpoint, tmp_path / "later.ckpt")
    refuses(lambda path: fit_with_lightning(torch, path), tmp_path / "later.ckpt")
