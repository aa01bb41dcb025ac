"""A PyTorch client of what 0.2.0 added, and what it stored. Later versions must pass it unchanged."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_torch_client import GRADIENT, HOOK_STEP, fit_with_lightning, owed_after_rounding, with_hook
from test_torch_client import torch as torch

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


def test_the_lightning_sample_opens_with_its_folder(torch):
    checkpoint = SAMPLES / "lightning.ckpt"
    assert torch.load(checkpoint, weights_only=True)["callbacks"]["SharingCallback"]["version"] == 2
    _, handle = fit_with_lightning(torch, checkpoint)
    assert_allclose(handle.residual("weight"), owed_after_rounding(HOOK_STEP), atol=1e-6)
