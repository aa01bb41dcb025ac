"""A PyTorch client of what 0.2.0 added, and what it stored. Later versions must pass it unchanged."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_torch_client import (
    GRADIENT,
    HOOK,
    HOOK_STEP,
    fit_with_lightning,
    owed_after_rounding,
    probe,
    with_hook,
)
from test_torch_client import torch as torch

import gradwire

pytestmark = pytest.mark.filterwarnings("ignore:gradwire. there is only one rank")

SAMPLES = Path(__file__).parent / "samples" / "version2"


def test_the_handle(torch):
    options = {"least_bits": 0.5, "slack": 0.1, "rebalance": False, "shaping": True, "pack_residuals": True}
    model, handle = with_hook(torch, bits="auto", exchange="gather", **options)
    assert handle.budget().automatic
    handle.set_bits(bits=2.0, names=["weight"])
    model(7 * GRADIENT).backward()
    handle.applied(0.0)
    model.zero_grad()
    model(GRADIENT).backward()
    assert_allclose(model.module.weight.grad + handle.residual("weight"), GRADIENT, atol=1e-3)
    assert_allclose(handle.health().tensors["weight"].gradient_norm, np.linalg.norm(GRADIENT), rtol=1e-4)
    assert {"gradwire/worst_rows", "gradwire/bytes_saved", "gradwire/own_type_bytes_saved"} <= set(
        handle.metrics()
    )


def with_a_sharded_model(torch):
    mesh = torch.distributed.init_device_mesh("cpu", (1, 1), mesh_dim_names=("replicate", "shard"))
    model = importlib.import_module("torch.distributed.fsdp").fully_shard(probe(torch), mesh=mesh)
    return model, gradwire.torch.attach(model, **HOOK)


def test_a_sharded_model_and_its_checkpoints(torch, tmp_path):
    model, handle = with_a_sharded_model(torch)
    model(GRADIENT).backward()
    residual = handle.residual("weight")
    assert residual.any() and handle.stats().steps == 1
    assert_allclose(model.weight.grad.to_local() + residual, GRADIENT, atol=1e-6)

    dcp = importlib.import_module("torch.distributed.checkpoint")
    (_, from_folder), (_, from_list) = with_a_sharded_model(torch), with_a_sharded_model(torch)
    dcp.save({"gradwire": handle}, checkpoint_id=tmp_path)
    dcp.load({"gradwire": from_folder}, checkpoint_id=tmp_path)
    from_list.load_state_dict([handle.state_dict()])
    assert from_folder.residual("weight").equal(residual) and from_list.residual("weight").equal(residual)


def test_the_lightning_sample_opens_with_its_folder(torch):
    checkpoint = SAMPLES / "lightning.ckpt"
    assert torch.load(checkpoint, weights_only=True)["callbacks"]["SharingCallback"]["version"] == 2
    _, handle = fit_with_lightning(torch, checkpoint)
    assert_allclose(handle.residual("weight"), owed_after_rounding(HOOK_STEP), atol=1e-6)
