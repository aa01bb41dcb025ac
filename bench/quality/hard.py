"""These small tasks each have one property that is hard for a codec. They need no download."""

import sysconfig
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from .gpt import Gpt
from .inputs import Inputs
from .model import Examples, Model, Shapes, Weights, convolve, linear, look_up
from .recipe import Task, sequences

TRAIN_EXAMPLES, HELD_OUT_EXAMPLES = 32_768, 1024
DATA_SEED = 2**31  # Runs take small seeds, so no model starts as its teacher.
LOUD_FACTOR = 1000
SPIKE_SHARE, SPIKE_FACTOR = 1 / 1024, 1000
TEXT_BYTES, HELD_OUT_BYTES = 2_000_000, 16_384


class Regression(Model):
    """An example is a row of inputs, followed by `outputs` targets."""

    outputs: int

    @abstractmethod
    def predict(self, weights: Weights, x: Tensor) -> Tensor: ...

    def squared_errors(self, weights: Weights, batch: Tensor) -> Tensor:
        return (self.predict(weights, batch[..., : -self.outputs]) - batch[..., -self.outputs :]).square()

    def loss(self, weights: Weights, batch: Tensor) -> Tensor:
        return self.squared_errors(weights, batch).mean()


@dataclass(frozen=True)
class UnlikeOutputs(Regression):
    """Every third output of a linear map has LOUD_FACTOR times the weight in the loss. The others are judged.

    The outputs are the matrix's rows, or its columns if it is stored transposed, as GPT-2's matrices are.
    """

    transposed: bool
    inputs: int = 128
    outputs: int = 192

    def shapes(self) -> Shapes:
        return {"matrix": (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)}

    def predict(self, weights: Weights, x: Tensor) -> Tensor:
        return linear(x, weights["matrix"].mT if self.transposed else weights["matrix"])

    def loss(self, weights: Weights, batch: Tensor) -> Tensor:
        errors = self.squared_errors(weights, batch).unflatten(2, (-1, 3))
        return LOUD_FACTOR * errors[..., 0].mean() + 2 * errors[..., 1:].mean()

    def measure(self, weights: Weights, batch: Tensor) -> dict[str, Tensor]:
        return {"loss": self.squared_errors(weights, batch).unflatten(2, (-1, 3))[..., 1:].mean()}


@dataclass(frozen=True)
class Table(Regression):
    """The one input is the number of a row of an embedding table, and that row is the prediction."""

    rows: int = 2048
    outputs: int = 32

    def shapes(self) -> Shapes:
        return {"table": (self.rows, self.outputs)}

    def predict(self, weights: Weights, x: Tensor) -> Tensor:
        return look_up(weights["table"], x[..., 0].long())


@dataclass(frozen=True)
class Mlp(Regression):
    inputs: int = 64
    hidden: int = 256
    outputs: int = 32

    def shapes(self) -> Shapes:
        return {"hidden": (self.hidden, self.inputs), "head": (self.outputs, self.hidden)}

    def predict(self, weights: Weights, x: Tensor) -> Tensor:
        return linear(linear(x, weights["hidden"]).tanh(), weights["head"])


@dataclass(frozen=True)
class SmallCnn(Regression):
    """Two convolutions and a linear layer read a square image."""

    side: int = 8
    colours: int = 4
    channels: int = 32
    outputs: int = 8

    def shapes(self) -> Shapes:
        layers: Shapes = {
            "conv1": (self.channels, self.colours, 3, 3),
            "conv2": (2 * self.channels, self.channels, 3, 3),
            "head": (self.outputs, 2 * self.channels * (self.side // 2) ** 2),
        }
        return layers | {f"{name}.bias": shape[:1] for name, shape in layers.items()}

    def predict(self, weights: Weights, x: Tensor) -> Tensor:
        workers, images, _ = x.shape
        x = x.transpose(0, 1).reshape(images, self.colours * workers, self.side, self.side)
        x = functional.relu(convolve(x, weights["conv1"], weights["conv1.bias"]))
        x = functional.relu(convolve(x, weights["conv2"], weights["conv2.bias"], stride=2))
        return linear(x.reshape(images, workers, -1).transpose(0, 1), weights["head"], weights["head.bias"])


def taught(teacher: Regression, x: Tensor, noise: float, generator: torch.Generator) -> Tensor:
    """Appends targets to `x`: a random teacher's outputs, at a deviation of 1, plus noise."""
    weights = teacher.split(teacher.initial_parameters(generator, {}, x.device).unsqueeze(0))
    targets = teacher.predict(weights, x.unsqueeze(0))[0]
    return torch.cat(
        [x, targets / targets.std() + noise * torch.randn(targets.shape, generator=generator)], 1
    )


def gaussian_examples(teacher: Regression, inputs: int, noise: float) -> Tensor:
    generator = torch.Generator().manual_seed(DATA_SEED)
    x = torch.randn(TRAIN_EXAMPLES + HELD_OUT_EXAMPLES, inputs, generator=generator)
    return taught(teacher, x, noise, generator)


def task_of(model: Model, examples: Tensor, inputs: Inputs) -> Task:
    train, held_out = examples.to(inputs.device).split([TRAIN_EXAMPLES, len(examples) - TRAIN_EXAMPLES])
    return Task(model, Examples(train, held_out, "synthetic"))


def unlike_rows(inputs: Inputs) -> Task:
    model = UnlikeOutputs(transposed=False)
    return task_of(model, gaussian_examples(model, model.inputs, noise=0.3), inputs)


def unlike_columns(inputs: Inputs) -> Task:
    model = UnlikeOutputs(transposed=True)
    return task_of(model, gaussian_examples(model, model.inputs, noise=0.3), inputs)


def rare_rows(inputs: Inputs) -> Task:
    """Training draws the rows by Zipf's law. The held-out examples have each row once, so most are rare."""
    model, generator = Table(), torch.Generator().manual_seed(DATA_SEED)
    frequencies = 1 / (1 + torch.randperm(model.rows, generator=generator))
    drawn = torch.multinomial(frequencies, TRAIN_EXAMPLES, replacement=True, generator=generator)
    x = torch.cat([drawn, torch.arange(model.rows)]).float().unsqueeze(1)
    return task_of(model, taught(model, x, 0.3, generator), inputs)


def spikes(inputs: Inputs) -> Task:
    """A few training examples have huge targets, so a worker's gradient jumps and the mean is clipped."""
    model = Mlp()
    examples = gaussian_examples(model, model.inputs, noise=0.3)
    examples[: int(SPIKE_SHARE * TRAIN_EXAMPLES), -model.outputs :] *= SPIKE_FACTOR
    return task_of(model, examples, inputs)


def small_cnn(inputs: Inputs) -> Task:
    model = SmallCnn()
    pixels = model.colours * model.side**2
    teacher = UnlikeOutputs(transposed=False, inputs=pixels, outputs=model.outputs)
    return task_of(model, gaussian_examples(teacher, pixels, noise=0.1), inputs)


def small_gpt(inputs: Inputs) -> Task:
    """The text is the bytes of this interpreter's standard library, with a piece of each 64 KiB held out."""
    model = Gpt(vocabulary=256, layers=2, width=144, heads=4, context=32)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    source = bytearray(b"".join(map(Path.read_bytes, files))[:TEXT_BYTES])
    blocks = torch.frombuffer(source, dtype=torch.uint8).unfold(0, 2**16, 2**16)
    share = HELD_OUT_BYTES // len(blocks)
    return Task(
        model, sequences(blocks[:, share:].flatten(), blocks[:, :share].flatten(), model.context, inputs)
    )
