"""Trains the models of Transformers, whose forward pass serves one worker at a time."""

from abc import abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional

from .cnn import SIDE
from .model import INITIAL_STD, Classifier, Shapes, Weights, mixed_precision

IMAGENET_MEAN, IMAGENET_STD = 0.45, 0.226
RESNET_SIDE = 64


class Network(Classifier):
    """The module's parameters that require a gradient are trained.

    It stays in evaluation mode, without dropout and with fixed batch norms, so examples remain independent.
    """

    capturable = False

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module = module.to(device).eval()
        self.trained = {name: each.detach() for name, each in module.named_parameters() if each.requires_grad}

    @abstractmethod
    def inputs_and_targets(self, examples: Tensor) -> tuple[Tensor, Tensor]: ...

    def shapes(self) -> Shapes:
        return {name: tuple(weight.shape) for name, weight in self.trained.items()}

    def initialize(self, name: str, weight: Tensor) -> None:
        if name.endswith((".bias", ".lora_up")):
            weight.zero_()
        else:
            weight.mul_(INITIAL_STD)

    def predict(self, weights: Weights, batch: Tensor) -> tuple[Tensor, Tensor]:
        (examples,) = batch
        inputs, targets = self.inputs_and_targets(examples)
        own = {name: weight.squeeze(0) for name, weight in weights.items()}
        with mixed_precision(batch):
            logits = torch.func.functional_call(self._module, own, inputs).logits
        return logits.flatten(0, -2).unsqueeze(0), targets.reshape(1, -1)

    def backward(self, parameters: Tensor, batch: Tensor, gradients: Tensor, passes: int = 1) -> None:
        by_worker = (each.split(1) for each in (parameters.expand(len(batch), -1), batch, gradients))
        for own, examples, row in zip(*by_worker, strict=True):
            super().backward(own, examples, row, passes)


class LanguageModel(Network):
    """An example is a sequence of tokens."""

    def inputs_and_targets(self, examples: Tensor) -> tuple[Tensor, Tensor]:
        return examples[:, :-1], examples[:, 1:]


class TextClassifier(Network):
    """An example is a sequence of tokens, and a label."""

    def inputs_and_targets(self, examples: Tensor) -> tuple[Tensor, Tensor]:
        return examples[:, :-1], examples[:, -1]


class ImageClassifier(Network):
    """An example is the bytes of a grey image, and a label. The module gets it enlarged, in three colours."""

    def inputs_and_targets(self, examples: Tensor) -> tuple[Tensor, Tensor]:
        grey = (examples[:, :-1].reshape(-1, 1, SIDE, SIDE) / 255 - IMAGENET_MEAN) / IMAGENET_STD
        enlarged = functional.interpolate(grey, RESNET_SIDE, mode="bilinear")
        return enlarged.repeat(1, 3, 1, 1), examples[:, -1].long()


class Lora(nn.Module):  # type: ignore[misc]
    """Adds a product of two thin matrices to a linear layer (Hu et al., 2021)."""

    def __init__(self, base: nn.Linear, rank: int, scale: float) -> None:
        super().__init__()
        self.base, self.scale = base, scale
        self.lora_down = nn.Parameter(torch.zeros(rank, base.in_features))
        self.lora_up = nn.Parameter(torch.zeros(base.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.scale * functional.linear(
            functional.linear(x, self.lora_down), self.lora_up
        )
