"""Fashion-MNIST, and small data sets in its format."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest

TRAIN_IMAGES, TRAIN_LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
TEST_IMAGES, TEST_LABELS = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"
BATCH = 512
PACKAGED = Path("/usr/share/datasets/fashion-mnist")


def real_folder():
    """Skips the test on a machine without Fashion-MNIST."""
    if folder := os.environ.get("GRADWIRE_DATA"):
        return Path(folder).resolve()
    if not PACKAGED.is_dir():
        pytest.skip("dataset-fashion-mnist is not installed, and GRADWIRE_DATA is not set")
    return PACKAGED


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.astype("u1").tobytes()


def make_arrays(training=2 * BATCH + 7, test=601):
    """Ten faint patterns under noise, so that a few steps learn some of them and not all."""
    random = np.random.default_rng(5)
    patterns = random.integers(0, 40, (10, 28, 28))
    arrays = {}
    for images, labels, count in ((TRAIN_IMAGES, TRAIN_LABELS, training), (TEST_IMAGES, TEST_LABELS, test)):
        arrays[labels] = random.integers(0, 10, count)
        arrays[images] = patterns[arrays[labels]] + random.integers(0, 120, (count, 28, 28))
    return arrays


def write(folder, arrays):
    folder.mkdir()
    for name, array in arrays.items():
        (folder / name).write_bytes(idx(array))
    return folder
