"""A model and data for the tests of the optimizer and the adapters."""

import io

import torch


def network(seed=0):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(64, 255), torch.nn.Tanh(), torch.nn.Linear(255, 255), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(255, 4))


def inputs(rank, step):
    generator = torch.Generator().manual_seed(1000 * step + rank.index)
    return torch.randn(16, 64, generator=generator).to(rank.device)


def loss_of(model, batch):
    return (model(batch).float() - batch[:, :4].float()).square().mean()


def weights_of(model):
    return torch.cat([parameter.detach().float().cpu().flatten() for parameter in model.parameters()])


def all_equal(tensors):
    return all(torch.equal(tensors[0], other) for other in tensors[1:])


def through_a_file(state, device=None):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location=device)
