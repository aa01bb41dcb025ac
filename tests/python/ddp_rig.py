"""A model whose gradients the test chooses, and books that are kept without the library."""

import warnings
import zlib

import torch
from ranks import from_all_ranks
from torch.nn.parallel import DistributedDataParallel

import gradwire.torch

SHAPES = {"a": (96, 128), "b": (128, 96), "c": (16, 24, 5, 5), "bias": (33,)}
SMALL_BUCKETS = {"bucket_cap_mb": 0.01}


class Probe(torch.nn.Module):
    """The gradient of each parameter is the input of its name. One without an input is unused."""

    def __init__(self, shapes=SHAPES, dtypes=None):
        super().__init__()
        for name, shape in shapes.items():
            dtype = (dtypes or {}).get(name, torch.float32)
            self.register_parameter(name, torch.nn.Parameter(torch.zeros(shape, dtype=dtype)))

    def forward(self, inputs):
        return sum((getattr(self, name) * value).sum().float() for name, value in inputs.items())


class Rig:
    """Steps a Probe under DDP, and sums what went in on this rank and what came out."""

    def __init__(self, rank, model=None, ddp=None, bits=1.0, **options):
        self.rank = rank
        self.model = (model or Probe()).to(rank.device)
        self.parameters = dict(self.model.named_parameters())
        self.ddp = DistributedDataParallel(self.model, **(ddp or {}))
        self.group = self.ddp.process_group
        self.handle = gradwire.torch.attach(self.ddp, bits, track_dropped=True, **options)
        self.given = {name: torch.zeros(p.shape, dtype=torch.float64) for name, p in self.parameters.items()}
        self.received = {name: torch.zeros_like(zeros) for name, zeros in self.given.items()}

    def inputs(self, step, without=()):
        return {
            name: noise(parameter.shape, name, step, self.rank.index).to(parameter.device, parameter.dtype)
            for name, parameter in self.parameters.items()
            if name not in without
        }

    def step(self, inputs, scale=1.0):
        self.model.zero_grad()
        (self.ddp(inputs) * scale).backward()
        self.book_inputs(inputs)
        return self.book_results(scale)

    def steps(self, numbers):
        return [self.step(self.inputs(number)) for number in numbers]

    def book_inputs(self, inputs):
        for name, value in inputs.items():
            self.given[name] += value.cpu()

    def gradients(self):
        return {name: p.grad.cpu().clone() for name, p in self.parameters.items() if p.grad is not None}

    def book_results(self, scale=1.0):
        results = self.gradients()
        for name, result in results.items():
            self.received[name] += result.double() / scale
        return results

    def residuals(self):
        return {name: self.handle.residual(name) for name in self.parameters}

    def check_books(self, tolerance=1e-5, most_owed=2.0):
        """Nothing is lost or made up, all ranks got the same bits, and little is still owed."""
        residuals = self.residuals()
        owed = {name: residuals[name].double() + self.handle.dropped(name) for name in self.parameters}
        given, owed = mean_over_ranks(self.given, self.group), mean_over_ranks(owed, self.group)
        for name, received in self.received.items():
            error = (given[name] - received - owed[name]).norm()
            assert error <= tolerance * given[name].norm(), f"{name}: {error} of {given[name].norm()}"
            assert rms(residuals[name]) < most_owed, f"{name} is owed {rms(residuals[name])}"
        assert any(residual.any() for residual in residuals.values()), "nothing was compressed"
        assert_same_on_all_ranks(self.received, self.group)


def noise(shape, *seed):
    """Multiples of 1/32 up to about 4, which every gradient type holds exactly."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))
    return (torch.randn(shape, generator=generator) * 32).round() / 32


def clip_in_any_format(model, most):
    """As clip_grad_norm_, whose last bit depends on the memory format. Gives the norm."""
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
    for gradient in gradients:
        gradient.mul_((most / norm).clamp(max=1))
    return norm


def rms(tensor):
    return float(tensor.double().square().mean().sqrt()) if tensor.numel() else 0.0


def mean_over_ranks(tensors, group=None):
    every = from_all_ranks(tensors, group)
    return {name: sum(each[name].double() for each in every) / len(every) for name in tensors}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_on_all_ranks(tensors, group=None):
    for theirs in from_all_ranks(tensors, group):
        assert_equal(theirs, tensors)


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(each.message) for each in caught if str(each.message).startswith("gradwire")]
