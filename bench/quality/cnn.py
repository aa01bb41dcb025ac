"""The CNN for Fashion-MNIST has two 3x3 convolutions, each with ReLU and pooling, and two linear layers."""

import gzip
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from .model import Classifier, Examples, Shapes, Weights, convolve, digest_of, linear

SIDE, CLASSES = 28, 10
PIXEL_MEAN, PIXEL_STD = 73.0, 90.0
IMAGES_HEADER_BYTES, LABELS_HEADER_BYTES = 16, 8


@dataclass(frozen=True)
class Cnn(Classifier):
    """Each worker is one group of a grouped convolution. An example is an image's bytes and its label."""

    channels: int = 32
    hidden: int = 128

    def shapes(self) -> Shapes:
        layers: Shapes = {
            "conv1": (self.channels, 1, 3, 3),
            "conv2": (2 * self.channels, self.channels, 3, 3),
            "hidden": (self.hidden, 2 * self.channels * (SIDE // 4) ** 2),
            "head": (CLASSES, self.hidden),
        }
        return layers | {f"{name}.bias": shape[:1] for name, shape in layers.items()}

    def predict(self, weights: Weights, batch: Tensor) -> tuple[Tensor, Tensor]:
        workers, images, _ = batch.shape
        x = (batch[..., :-1].float() - PIXEL_MEAN) / PIXEL_STD
        x = x.transpose(0, 1).unflatten(2, (SIDE, SIDE)).contiguous()
        for name in ("conv1", "conv2"):
            x = functional.max_pool2d(convolve(x, weights[name], weights[f"{name}.bias"]), 2).relu()
        x = x.reshape(images, workers, -1).transpose(0, 1)
        x = linear(x, weights["hidden"], weights["hidden.bias"]).relu()
        return linear(x, weights["head"], weights["head.bias"]), batch[..., -1].long()


def read_bytes(path: Path, header_bytes: int) -> Tensor:
    return torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8)[header_bytes:]


def read_part(folder: Path, part: str) -> Tensor:
    images = read_bytes(folder / f"{part}-images-idx3-ubyte.gz", IMAGES_HEADER_BYTES)
    labels = read_bytes(folder / f"{part}-labels-idx1-ubyte.gz", LABELS_HEADER_BYTES)
    if len(images) != len(labels) * SIDE**2 or not len(labels) or labels.max() >= CLASSES:
        raise ValueError(f"the {part} files in {folder} are not Fashion-MNIST's")
    return torch.cat([images.view(len(labels), -1), labels.unsqueeze(1)], 1)


def load_images(folder: Path, device: torch.device) -> Examples:
    train, test = read_part(folder, "train"), read_part(folder, "t10k")
    return Examples(train.to(device), test.to(device), digest_of(train, test))
