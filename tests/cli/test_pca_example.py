"""examples/pca.cpp on Fashion-MNIST, against NumPy in float64."""

import gzip
import re

import images
import numpy as np
import pytest

COMPONENTS, RIDGE = 50, 0.01


def read(name, count):
    plain = images.real_folder() / name
    packed = plain.with_suffix(".gz")
    header, shape = (16, (28, 28)) if "images" in name else (8, ())
    with gzip.open(packed) if packed.exists() else plain.open("rb") as file:
        content = file.read(header + count * int(np.prod(shape)))
    return np.frombuffer(content, np.uint8, offset=header).reshape(count, *shape)


@pytest.mark.parametrize(("device", "count"), [("cpu", 4001), ("cuda", 60000)])
def test_three_ranks_agree_with_numpy(gradwire, tmp_path, device, count):
    names = (images.TRAIN_IMAGES, images.TRAIN_LABELS, images.TEST_IMAGES, images.TEST_LABELS)
    arrays = [read(name, count if "train" in name else 10000) for name in names]
    for name, array in zip(names, arrays, strict=True):
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(images.idx(array), 0))
    gradwire.path = gradwire.path.with_name("pca_example")
    text = gradwire.text(device, tmp_path, "out", ranks=3)
    variances, axes, weights = (
        np.load(tmp_path / f"out/{name}.npy") for name in ("variances", "axes", "weights")
    )

    train, test = (array.reshape(len(array), -1) / 255 for array in arrays[::2])
    mean = train.mean(0)
    train -= mean
    covariance = train.T @ train / count
    expected = np.linalg.eigvalsh(covariance)
    bound = 784 * np.finfo(np.float32).eps * expected[-1]
    np.testing.assert_allclose(variances, expected, rtol=0, atol=bound)
    np.testing.assert_allclose(covariance @ axes, axes * variances, rtol=0, atol=bound)
    np.testing.assert_allclose(axes.T @ axes, np.eye(784), rtol=0, atol=1e-4)

    solution = np.linalg.solve(covariance + RIDGE * np.eye(784), train.T @ np.eye(10)[arrays[1]] / count)
    assert np.linalg.norm(weights - solution) < 1e-3 * np.linalg.norm(solution)
    accuracy = np.mean(((test - mean) @ solution).argmax(1) == arrays[3])
    assert accuracy > 0.78
    printed = [float(figure) for figure in re.findall(r"0\.\d{4}", text)]
    assert printed == pytest.approx([expected[-COMPONENTS:].sum() / expected.sum(), accuracy], abs=5e-4)
