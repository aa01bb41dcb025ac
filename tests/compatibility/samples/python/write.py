"""Usage: write.py FOLDER

Writes samples like those beside it, which version 0.1.0 wrote. Never replace those: a new version of a format
gets a sample of its own.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch

import gradwire.torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import test_torch_client as client


def write(folder):
    model, handle = client.with_hook(torch, **client.HOOK)
    model(client.GRADIENT).backward()
    print("The hook's step is", model.module.weight.grad.abs().unique()[1].item())
    torch.save(handle.state_dict(), folder / "handle.pt")
    handle.save(folder / "handle", b"attached")

    averager = gradwire.torch.Averager({"weight": model.module.weight}, **client.FIXED)
    client.one_round(torch, averager, client.GRADIENT)
    torch.save(averager.state_dict(), folder / "averager.pt")

    model, settings = client.probe(torch), {"lr": 0.5, "beta2": 0.75, "eps": 1e-12, "weight_decay": 0.25}
    optimizer = gradwire.torch.UpdateSharingAdam(model.parameters(), decay=1.0, **settings, **client.FIXED)
    model(client.GRADIENT).backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), folder / "update_sharing_adam.pt")

    model, handle = client.with_fsdp(torch, **client.FIXED)
    model(client.GRADIENT).backward()
    torch.save(handle.state_dict(), folder / "fsdp.pt")

    trainer, _ = client.fit_with_lightning(torch)
    trainer.save_checkpoint(folder / "lightning.ckpt")


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_PORT="29500")
    with tempfile.TemporaryDirectory() as scratch:
        store = torch.distributed.FileStore(f"{scratch}/store", 1)
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        write(Path(sys.argv[1]))
        torch.distributed.destroy_process_group()
