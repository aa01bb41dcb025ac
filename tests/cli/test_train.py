"""gradwire train, against the same training written in NumPy, and on Fashion-MNIST itself."""

import gzip
import itertools
import re

import numpy as np
import pytest
from conftest import CPU, PLACES
from images import (
    BATCH,
    PACKAGED,
    TEST_IMAGES,
    TEST_LABELS,
    TRAIN_IMAGES,
    TRAIN_LABELS,
    idx,
    make_arrays,
    real_folder,
    write,
)

WIDTHS = (784, 512, 256, 10)
PARAMETERS = sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(WIDTHS))
# The peak learning rate, momentum and weight decay, by optimizer and by whether updates are shared.
RECIPES = {
    ("sgd", False): (0.1, 0.9, 0.002),
    ("sgd", True): (0.3, 0.5, 0.0007),
    ("adamw", False): (0.004, 0.9, 0.1),
    ("adamw", True): (0.004, 0, 0.1),
}

placements = pytest.mark.parametrize("placement", PLACES)


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "data", make_arrays())


class SplitMix64:
    def __init__(self, seed):
        self.seed, self.drawn = np.uint64(seed), 0

    def draw(self, count):
        steps = np.arange(self.drawn + 1, self.drawn + count + 1, dtype=np.uint64)
        self.drawn += count
        bits = self.seed + steps * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
        return bits


def forward(tensors, images):
    """Each layer's inputs, and the classes' probabilities."""
    inputs = [(images.reshape(-1, 784) - 72.9) / 90]
    for weight, bias in zip(tensors[:-2:2], tensors[1:-2:2], strict=True):
        inputs.append(np.maximum(inputs[-1] @ weight + bias, 0))
    odds = np.exp(inputs[-1] @ tensors[-2] + tensors[-1])
    return inputs, odds / odds.sum(axis=1, keepdims=True)


def gradients_of(tensors, images, labels):
    inputs, probabilities = forward(tensors, images)
    error = (probabilities - np.eye(10)[labels]) / len(labels)
    gradients = []
    for layer in (2, 1, 0):
        gradients[:0] = [inputs[layer].T @ error, error.sum(axis=0)]
        error = (error @ tensors[2 * layer].T) * (inputs[layer] > 0)
    return gradients


def batches_of(random, count, epochs):
    order = np.arange(count)
    for _ in range(epochs):
        for left, bits in zip(range(count, 1, -1), random.draw(count - 1).tolist(), strict=True):
            order[left - 1], order[bits % left] = order[bits % left], order[left - 1]
        yield from order[: count // BATCH * BATCH].reshape(-1, BATCH).copy()


class Worker:
    """An optimizer's state. With a threshold, an update goes through a residual and ND4J's bitmap."""

    def __init__(self, tensors, optimizer, threshold):
        self.optimizer, self.threshold = optimizer, threshold
        self.states = [np.zeros((3, *tensor.shape)) for tensor in tensors]

    def updates(self, gradients, step, rate, momentum):
        for gradient, (mean, square, residual) in zip(gradients, self.states, strict=True):
            if self.optimizer == "sgd":
                mean[:] = momentum * mean + gradient
                update = rate * mean
            else:
                mean += (1 - momentum) * (gradient - mean)
                square += 0.01 * (gradient**2 - square)
                update = rate * mean / (1 - momentum**step) / (np.sqrt(square / (1 - 0.99**step)) + 1e-8)
            if t := self.threshold:
                owed = residual + update
                update = np.select([owed >= t, owed <= -t, owed <= -t / 2], [t, -t, -t / 2])
                residual[:] = owed - update
            yield update


def train_in_numpy(arrays, optimizer, epochs, seed, workers=1, threshold=None):
    """The test set's loss and accuracy after training in one process, in float64."""
    random = SplitMix64(seed)
    tensors = []
    for inputs, outputs in itertools.pairwise(WIDTHS):
        uniform = (random.draw(inputs * outputs) >> np.uint64(40)) / 2**23 - 1
        tensors += [np.sqrt(6 / inputs) * uniform.reshape(inputs, outputs), np.zeros(outputs)]
    team = [Worker(tensors, optimizer, threshold) for _ in range(workers)]
    peak_rate, momentum, decay = RECIPES[optimizer, threshold is not None]

    batches = list(batches_of(random, len(arrays[TRAIN_LABELS]), epochs))
    for step, batch in enumerate(batches, 1):
        rate = peak_rate * np.interp(step, [0, max(1, len(batches) // 10), len(batches) + 1], [0, 1, 0])
        updates = []
        for worker, part in zip(team, np.split(batch, workers), strict=True):
            gradients = gradients_of(tensors, arrays[TRAIN_IMAGES][part], arrays[TRAIN_LABELS][part])
            updates.append(worker.updates(gradients, step, rate, momentum))
        for tensor, *terms in zip(tensors, *updates, strict=True):
            tensor -= np.mean(terms, axis=0) + rate * decay * tensor

    labels = arrays[TEST_LABELS]
    _, probabilities = forward(tensors, arrays[TEST_IMAGES])
    loss = -np.log(probabilities[np.arange(len(labels)), labels]).mean()
    return loss, (probabilities.argmax(axis=1) == labels).mean()


@placements
@pytest.mark.parametrize(("optimizer", "ranks"), [("sgd", 3), ("adamw", 3), ("sgd", None)])
def test_dense_training_matches_numpy(gradwire, data, placement, optimizer, ranks):
    flags = ("--exchange", "dense", "--optimizer", optimizer, "--epochs", 2, "--seed", 7, "--data", data)
    found = gradwire.json("train", *placement, *flags, ranks=ranks)
    loss, accuracy = train_in_numpy(make_arrays(), optimizer, epochs=2, seed=7)
    assert found["loss"] == pytest.approx(loss, rel=1e-3)
    assert found["accuracy"] == pytest.approx(accuracy, abs=0.004)
    assert found["replicas_equal"] is True
    assert (found["steps"], found["parameters"]) == (4, PARAMETERS)
    ring_bytes = 4 * 4 * PARAMETERS * 2 * (found["ranks"] - 1) / found["ranks"]
    assert [found["bytes_sent"], found["dense_bytes"]] == pytest.approx([ring_bytes] * 2, rel=1e-4)


@pytest.fixture
def fashion_mnist():
    """The flags that select it."""
    folder = real_folder()
    return () if folder == PACKAGED else ("--data", folder)


@placements
def test_one_bit_learns_fashion_mnist(gradwire, fashion_mnist, placement):
    found = gradwire.json("train", *placement, *fashion_mnist, "--epochs", 1, ranks=2)
    assert found["accuracy"] > 0.83
    assert found["replicas_equal"] is True
    assert 28 <= found["dense_bytes"] / found["bytes_sent"] <= 33
    assert 0 < found["exchange_seconds"] < found["seconds"]


@placements
@pytest.mark.parametrize(("exchange", "ranks"), [("gather", 3), ("sharded", 3), ("two-level", 4)])
def test_four_bits_stay_near_dense(gradwire, data, placement, exchange, ranks):
    flags = ("--exchange", exchange, "--ranks-per-node", 2, "--bits", 4, "--optimizer", "sgd", "--epochs", 2)
    found = gradwire.json("train", *placement, *flags, "--data", data, ranks=ranks)
    assert found["loss"] == pytest.approx(train_in_numpy(make_arrays(), "sgd", epochs=2, seed=1)[0], rel=0.01)
    assert (found["exchange"], found["replicas_equal"]) == (exchange, True)
    assert (found["in_node_bytes"] > 0) == (exchange == "two-level")
    if exchange == "gather":
        assert found["bytes_sent"] == pytest.approx(4 * 2 * PARAMETERS * 4 / 8, rel=0.03)


@placements
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_nd4j_shares_the_updates_of_separate_optimizers(gradwire, data, placement, optimizer):
    flags = (
        "--policy",
        "fixed",
        "--threshold",
        0.001,
        "--optimizer",
        optimizer,
        "--epochs",
        2,
        "--data",
        data,
    )
    found = gradwire.json("train", "--codec", "nd4j", *placement, *flags, ranks=4)
    loss, _ = train_in_numpy(make_arrays(), optimizer, epochs=2, seed=1, workers=4, threshold=0.001)
    assert found["loss"] == pytest.approx(loss, rel=2e-3)
    assert found["replicas_equal"] is True
    assert (found["codec"], found["bits"], found["nd4j_bitmap_steps"]) == ("nd4j", None, 4)
    assert found["bytes_sent"] == 4 * 3 * (16 + 4 * (PARAMETERS // 16 + 5))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_nd4j_learns_fashion_mnist(gradwire, fashion_mnist, device):
    found = gradwire.json(
        "train", "--codec", "nd4j", "--device", device, *fashion_mnist, "--epochs", 1, ranks=2
    )
    assert found["accuracy"] > 0.8
    assert found["replicas_equal"] is True
    assert found["policy"] == "target-sparsity"
    assert found["nd4j_bitmap_steps"] < found["steps"] / 2
    assert found["dense_bytes"] / found["bytes_sent"] > 30


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--codec nd4j --bits 1", "--bits does not go with --codec nd4j"),
        ("--codec nd4j --exchange dense", "--exchange dense does not go with --codec nd4j"),
        ("--codec nd4j --exchange sharded", "--exchange sharded does not go with --codec nd4j"),
        ("--codec nd4j --guard", "--guard does not go with --codec nd4j"),
        (
            "--codec nd4j --policy fixed --target-sparsity 0.01",
            "--target-sparsity does not go with --policy fixed",
        ),
        ("--codec nd4j --threshold 0", "--threshold"),
        ("--policy fixed", "--policy does not go with --codec native"),
        ("--threshold 1", "--threshold does not go with --codec native"),
        ("--target-sparsity 0.01", "--target-sparsity does not go with --codec native"),
    ],
)
def test_flags_that_do_not_fit_are_a_usage_error(gradwire, flags, cause):
    result = gradwire.run("train", *flags.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


def test_progress_goes_to_stderr_once_and_the_table_to_stdout(gradwire, data):
    result = gradwire.run("train", *CPU, "--epochs", 2, "--data", data, ranks=2)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"epoch (\S+)", result.stderr) == ["1/2", "2/2"]
    assert result.stdout.count("test accuracy") == 1
    assert "epoch" not in result.stdout


def test_compressed_files_give_the_same_run(gradwire, data):
    plain = gradwire.json("train", *CPU, "--epochs", 1, "--data", data)
    for path in list(data.iterdir()):
        path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes(), 1))
        path.unlink()
    assert gradwire.json("train", *CPU, "--epochs", 1, "--data", data)["loss"] == plain["loss"]


def test_missing_data_gives_the_install_command(gradwire):
    message = gradwire.error("train", "--data", "no {such} folder", ranks=2)
    assert "no {such} folder" in message
    assert "apt-get install dataset-fashion-mnist" in message


def with_wrong_checksum(contents):
    packed = bytearray(gzip.compress(contents))
    packed[-8] ^= 1
    return packed


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (TRAIN_IMAGES, lambda _: b"", "ends too early"),
        (TRAIN_IMAGES, lambda old: old[:4] + b"\x7f\xff\xff\xff" + old[8:], "ends too early"),
        (TRAIN_IMAGES, lambda _: b"<html>404</html>", "not an idx file"),
        (TEST_IMAGES, lambda _: idx(np.zeros((0, 28, 28))), "has 0 images"),
        (TEST_IMAGES, lambda _: idx(np.zeros((601, 32, 28))), "are 32 x 28"),
        (TEST_LABELS, lambda _: idx(np.zeros(600)), "600 labels for 601 images"),
        (TEST_LABELS, lambda old: old + b"\0", "longer than its header says"),
        (TEST_LABELS, lambda old: old[:-1] + b"\x0a", "the label 10"),
        (TEST_LABELS, lambda old: gzip.compress(old)[:-3], "ends too early"),
        (TEST_LABELS, with_wrong_checksum, "damaged"),
    ],
)
def test_a_damaged_file_is_named(gradwire, data, name, damage, cause):
    (data / name).write_bytes(damage((data / name).read_bytes()))
    message = gradwire.error("train", "--data", data)
    assert name in message
    assert cause in message


def test_less_than_a_batch_is_refused(gradwire, tmp_path):
    data = write(tmp_path / "small", make_arrays(training=BATCH - 1))
    assert "511 training images" in gradwire.error("train", *CPU, "--data", data)


@pytest.mark.parametrize("flag", ["--seed", "--epochs", "--data"])
def test_ranks_that_disagree_are_refused(gradwire, data, flag):
    write(data.parent / "2", make_arrays(test=600))
    data.rename(data.parent / "1")
    flags = {"--seed": 1, "--epochs": 1, "--data": 1}
    first, second = (["train", *itertools.chain(*given.items())] for given in (flags, {**flags, flag: 2}))
    message = gradwire.error(*first, ":", "-np", 1, gradwire.path, *second, ranks=1)
    assert flag in message
    assert "rank 1" in message
