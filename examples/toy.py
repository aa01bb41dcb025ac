"""The task of the examples: a small network learns the classes that a random linear map gives to noise."""

import torch
import torch.distributed as dist

FEATURES, CLASSES = 64, 8


def model() -> torch.nn.Sequential:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(FEATURES, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256), torch.nn.ReLU()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(256, CLASSES))


def samples(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    teacher = torch.randn(FEATURES, CLASSES, generator=torch.Generator().manual_seed(0))
    inputs = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(seed + 1))
    return inputs, (inputs @ teacher).argmax(1)


def batches(count: int, device: torch.device) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Other data on every rank."""
    inputs, labels = samples(count * 64, seed=dist.get_rank() + 1)
    return list(zip(inputs.to(device).split(64), labels.to(device).split(64), strict=True))


def dataset(steps: int) -> torch.utils.data.TensorDataset:
    """The same on every rank, for frameworks that deal it out themselves."""
    return torch.utils.data.TensorDataset(*samples(steps * 64 * dist.get_world_size(), seed=1))


def report(network: torch.nn.Module, device: torch.device, bytes_sent: int, dense_bytes: int) -> None:
    inputs, labels = samples(1024, seed=0)
    with torch.no_grad():
        accuracy = (network.to(device)(inputs.to(device)).argmax(1).cpu() == labels).float().mean()
    if dist.get_rank() == 0:
        print(f"accuracy {accuracy:.2f}, sent {bytes_sent} bytes in place of {dense_bytes}")
