"""What the second version of a PyTorch state stored. Later versions must pass it unchanged."""

from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from test_torch_client import HOOK_STEP, fit_with_lightning, owed_after_rounding, torch  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:gradwire. there is only one rank")

SAMPLES = Path(__file__).parent / "samples" / "version2"


def test_the_lightning_sample_opens_with_its_folder(torch):  # noqa: F811
    checkpoint = SAMPLES / "lightning.ckpt"
    assert torch.load(checkpoint, weights_only=True)["callbacks"]["SharingCallback"]["version"] == 2
    _, handle = fit_with_lightning(torch, checkpoint)
    assert_allclose(handle.residual("weight"), owed_after_rounding(HOOK_STEP), atol=1e-6)
