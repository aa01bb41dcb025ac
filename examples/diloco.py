"""Local steps (DiLoCo): each rank trains alone for a while, and an outer optimizer applies the mean change.

torchrun --nproc-per-node 2 examples/diloco.py
mpirun -np 2 python examples/diloco.py
"""

import copy

import torch

import toy
from gradwire.torch import Averager
from gradwire.torch.launch import init_process_group


def main() -> None:
    device = init_process_group()
    model = toy.model().to(device)  # All ranks use one seed, so they start from the same weights.
    local = dict(model.named_parameters())
    shared = copy.deepcopy(local)
    inner = torch.optim.AdamW(local.values(), lr=3e-3)
    outer = torch.optim.SGD(shared.values(), lr=0.7, momentum=0.6, nesterov=True)
    averager = Averager(shared, bits=1.0)

    for step, (inputs, labels) in enumerate(toy.batches(40, device), start=1):
        inner.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        inner.step()
        if step % 5 != 0:
            continue
        with torch.no_grad():
            averager.start({name: shared[name] - local[name] for name in shared})
            means = averager.wait()  # Other work may go between start and wait.
            if averager.commit():  # False on all ranks if one had inf or NaN, or called abort.
                for name, mean in means.items():
                    shared[name].grad = mean
                outer.step()
            for name in shared:
                local[name].copy_(shared[name])

    stats = averager.stats()
    toy.report(model, device, stats.bytes_sent, stats.dense_bytes)


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
