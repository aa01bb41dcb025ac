"""Says where the recipes find their data, and where they train."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

CORPUS = Path(__file__).resolve().parents[2] / "build" / "corpus.npz"
IMAGES = Path(os.environ.get("GRADWIRE_DATA") or "/usr/share/datasets/fashion-mnist")


@dataclass(frozen=True)
class Inputs:
    device: torch.device
    corpus: Path = CORPUS
    images: Path = IMAGES
