"""Fixtures for tests that need ranks of PyTorch. See ranks.py."""

import pytest
from ranks import Ranks


@pytest.fixture(scope="session")
def ranks_of():
    """ranks_of(size, device="cpu") gives the session's ranks of that kind, or skips the test."""
    torch = pytest.importorskip("torch")
    pools = {}

    def find(size, device="cpu"):
        kind = torch.device(device).type
        if kind == "cuda" and not torch.cuda.is_available():
            pytest.skip("there is no GPU")
        return pools.setdefault((size, kind), Ranks(size, kind))

    yield find
    for pool in pools.values():
        pool.close()


@pytest.fixture(params=["cpu", "cuda"])
def ranks(request, ranks_of):
    """Three ranks: once with gloo on the CPU, and once with NCCL on the GPU."""
    return ranks_of(3, request.param)
