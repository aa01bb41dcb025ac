"""The connections that transports over a process group use."""

import gc
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
import torch.distributed as dist
from ddp_rig import Rig, noise
from test_ddp_lost_peers import set_timeout
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

import gradwire
import gradwire.torch.fsdp
from gradwire.torch import Averager, UpdateSharingAdam


def descriptors_and_threads():
    gc.collect()
    return [len(list(Path("/proc/self", kind).iterdir())) for kind in ("fd", "task")]


def attach_again_and_again(rank):
    alone = DeviceMesh.from_group(dist.new_subgroups(1)[0], "cpu")
    values = {"values": noise((64, 64), rank.index)}

    def use_everything():
        Rig(rank).steps([0])
        averager = Averager(values)
        averager.start(values)
        averager.commit()
        UpdateSharingAdam(torch.nn.Linear(64, 64).parameters()).step()
        if hasattr(FSDPModule, "set_all_reduce_hook"):
            model = fully_shard(torch.nn.Linear(64, 64), mesh=alone)
            gradwire.torch.fsdp.attach(model, dist.group.WORLD)
            model(values["values"]).sum().backward()

    use_everything()
    before = descriptors_and_threads()
    for _ in range(3):
        use_everything()
    assert descriptors_and_threads() == before


def test_descriptors_and_threads_do_not_grow(ranks_of):
    ranks_of(3).run(attach_again_and_again)


def overlap_in_opposite_orders(rank):
    shape = (300, 300)
    averagers = [Averager({"values": torch.zeros(shape)}, exchange="dense") for _ in range(2)]
    for round_ in range(6):
        # The first start of a set of names waits for the peers, and later ones do not.
        for index in (1, 0) if round_ > 0 and rank.index == round_ % rank.size else (0, 1):
            averagers[index].start({"values": noise(shape, index, round_, rank.index)})
        for index, averager in enumerate(averagers):
            expected = sum(noise(shape, index, round_, peer) for peer in range(rank.size)) / rank.size
            torch.testing.assert_close(averager.wait()["values"], expected)
            assert averager.commit()


def test_two_live_transports_never_get_each_others_messages(ranks_of):
    ranks_of(3).run(overlap_in_opposite_orders)


def attach_after_a_timeout(rank):
    group, values = dist.new_group(), {"values": torch.full((8,), float(rank.index))}
    Averager(values, group=group)  # The ranks meet under the usual timeout.
    dist.barrier(group)
    set_timeout(group, "cpu", 3)
    failing = Averager(values, group=group)
    if rank.index == 0:
        with pytest.raises(gradwire.Error, match="Timed out"):
            failing.start(values)
    set_timeout(group, "cpu", 120)
    dist.barrier()
    averager = Averager(values, group=group)
    averager.start(values)
    torch.testing.assert_close(averager.wait()["values"], torch.ones(8))


def test_a_failure_on_one_rank_does_not_reach_a_later_transport(ranks_of):
    ranks_of(3).run(attach_after_a_timeout)
