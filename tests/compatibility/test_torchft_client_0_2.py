"""A torchft client of version 0.2.0. Later versions must pass it unchanged.

torchft listens on all interfaces, so the test runs this file as a program on an emulated host.
"""

import importlib.util
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from test_torch_client import GRADIENT, HOOK, probe

CLUSTER = Path(__file__).resolve().parents[2] / "launch/cluster"


@pytest.mark.skipif(not importlib.util.find_spec("torchft"), reason="torchft is not installed")
def test_a_replica_under_torchft():
    command = [CLUSTER, "--hosts", "1", "--rate", "10gbit", "--", sys.executable, __file__]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=200)
    if done.returncode == 125:
        pytest.skip(done.stderr.strip())
    assert (done.returncode, done.stdout.split()) == (0, ["ddp", "sharded"]), done.stderr[-3000:]


def train(kind, store):
    """The replica is alone in its quorum. It commits a step, refuses one, and commits another."""
    lighthouse = LighthouseServer("[::]:0", min_replicas=1)
    network = probe(torch)
    manager = gradwire.torch.torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=10)),
        load_state_dict=network.load_state_dict,
        state_dict=network.state_dict,
        min_replica_size=1,
        lighthouse_addr=lighthouse.address(),
        store_addr="127.0.0.1",
        store_port=store.port,
        rank=0,
        world_size=1,
    )
    if kind == "ddp":
        model = gradwire.torch.torchft.DistributedDataParallel(module=network, bucket_cap_mb=1)
    else:
        model = fully_shard(network, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
    handle = gradwire.torch.torchft.attach(manager=manager, model=model, scaler=None, **HOOK)
    optimizer = torchft.Optimizer(manager, torch.optim.SGD(network.parameters(), lr=1))
    assert isinstance(handle, gradwire.torch.Handle) and manager.regrouped is None

    for refuses in (False, True, False):
        optimizer.zero_grad()
        model(GRADIENT).backward()
        if refuses:
            manager.report_error(RuntimeError("this replica refuses the step"))
        optimizer.step()
    found = manager.regrouped
    assert (manager.current_step(), found.steps, found.behind, found.fresh) == (2, 1, False, False)
    weight, residual = network.weight.detach(), handle.residual("weight")
    assert residual.any()
    assert_allclose(residual - (weight if kind == "ddp" else weight.to_local()), 2 * GRADIENT, atol=1e-5)
    manager.shutdown()
    lighthouse.shutdown()


if __name__ == "__main__":
    import torch
    import torchft
    from torch.distributed.fsdp import fully_shard
    from torchft.coordination import LighthouseServer

    import gradwire.torch.torchft

    own_store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    torch.distributed.init_process_group("gloo", store=own_store, rank=0, world_size=1)
    for each in ("ddp", "sharded"):
        train(each, own_store)
        print(each)
    torch.distributed.destroy_process_group()
