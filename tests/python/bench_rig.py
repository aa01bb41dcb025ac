"""Marks and measures for the tests of the quality benchmarks."""

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
on_all_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def relative_error(found, wanted):
    return float((found.cpu() - wanted.cpu()).norm() / wanted.cpu().norm())
