"""bench/train_quality.py: its models, its methods, and whole runs at a small size."""

import gzip
import json
import sys
from contextlib import closing
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("tokenizers.trainers")
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench"))

import jsonl  # noqa: E402
import train_quality  # noqa: E402
from quality import corpus, training  # noqa: E402
from quality.cnn import Cnn  # noqa: E402
from quality.gpt import Gpt  # noqa: E402
from quality.study import parse  # noqa: E402

GPT = Gpt(layers=2, width=64, heads=2, context=16)
CNN = Cnn(channels=2, hidden=8)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
on_all_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def plain_gpt_loss(weights, tokens):
    """One worker's model, with its attention written out, in float64."""

    def norm(x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    future = torch.ones(GPT.context, GPT.context, dtype=torch.bool).triu(1)
    x = weights["embedding"][tokens[:, :-1]] + weights["positions"]
    for layer in range(GPT.layers):
        parts = (norm(x) @ weights[f"{layer}.attention.in"].T).chunk(3 * GPT.heads, -1)
        heads = []
        for head in range(GPT.heads):
            query, key, value = parts[head :: GPT.heads]
            scores = norm(query) @ norm(key).mT / query.shape[-1] ** 0.5
            heads.append(scores.masked_fill(future, -torch.inf).softmax(-1) @ value)
        x = x + torch.cat(heads, -1) @ weights[f"{layer}.attention.out"].T
        hidden = torch.nn.functional.gelu(norm(x) @ weights[f"{layer}.mlp.in"].T)
        x = x + hidden @ weights[f"{layer}.mlp.out"].T
    return -(norm(x) @ weights["embedding"].T).log_softmax(-1).gather(2, tokens[:, 1:, None]).mean()


def relative_error(found, wanted):
    return float((found.cpu() - wanted.cpu()).norm() / wanted.cpu().norm())


def plain_cnn_loss(weights, examples):
    functional = torch.nn.functional
    x = (examples[:, :-1].double().view(-1, 1, 28, 28) - 73) / 90
    for name in ("conv1", "conv2"):
        x = functional.max_pool2d(
            functional.conv2d(x, weights[name], weights[f"{name}.bias"], padding=1).relu(), 2
        )
    x = functional.linear(x.flatten(1), weights["hidden"], weights["hidden.bias"]).relu()
    return functional.cross_entropy(
        functional.linear(x, weights["head"], weights["head.bias"]), examples[:, -1]
    )


@on_all_devices
@pytest.mark.parametrize("model", [GPT, CNN], ids=["gpt", "cnn"])
def test_each_worker_gets_the_gradient_of_its_own_batch(device, model):
    generator = torch.Generator().manual_seed(1)
    parameters = model.initial_parameters(generator)
    if model is GPT:
        batches, plain_loss = torch.randint(50, (3, 4, GPT.context + 1), generator=generator), plain_gpt_loss
    else:
        batches, plain_loss = torch.randint(256, (3, 4, 785), generator=generator), plain_cnn_loss
        batches[..., -1] %= 10
    gradients = torch.empty(3, model.size(), device=device)
    model.backward(parameters.to(device), batches.to(device), gradients)
    for found, batch in zip(gradients, batches, strict=True):
        plain = parameters.double().requires_grad_()
        plain_loss(model.split(plain), batch).backward()
        for name, wanted in model.split(plain.grad).items():
            error = relative_error(model.split(found)[name], wanted)
            assert error < (1e-5 if device == "cpu" else 0.1), name


@on_all_devices
@pytest.mark.parametrize("method", ["gather@2", "sharded@2", "topk@8", "powersgd@12"])
def test_a_lossy_method_delivers_the_mean_of_the_workers_over_time(device, method):
    model = Gpt(layers=1, width=64, heads=2, context=16)
    gradients = torch.randn(3, model.size(), generator=torch.Generator().manual_seed(2)).to(device)
    rows, total = torch.empty_like(gradients), torch.zeros_like(gradients[0])
    with closing(training.make_method(parse(f"gpt:adamw:{method}:1:0"), rows, model)) as made:
        for _ in range(40):
            rows.copy_(gradients)
            made.prepare()
            if rows.is_cuda:
                torch.cuda.synchronize()
            made.exchange()
            total += rows[0]
    assert relative_error(rows[0], gradients.mean(0)) > 0.1
    assert relative_error(total / 40, gradients.mean(0)) < 0.1


def test_the_learning_rate_rises_for_100_steps_and_falls_for_1200():
    shares = training.schedule_of(3000)[[0, 49, 99, 1800, 2400, 2999]]
    assert shares.tolist() == pytest.approx([0.01, 0.5, 1, 1, 0.5, 1 / 1200], rel=1e-5)


def test_the_corpus_repeats_and_counts_copies_once(tmp_path):
    for index in range(40):
        for copy in "ab":
            (tmp_path / f"{copy}{index}.py").write_text(f"value_{index} = {index**3}\n")
    made = corpus.build([tmp_path], 1)
    assert made.describe() == corpus.build([tmp_path], 1).describe()
    assert [(part == made.train[-1]).sum() for part in (made.train, made.held_out)] == [38, 2]


def test_the_corpus_takes_the_pinned_wheel_for_any_platform(tmp_path, monkeypatch):
    for version, tag in [("1", "py3-none-any"), ("1", "py3-none-linux_x86_64"), ("2", "py3-none-any")]:
        with ZipFile(tmp_path / f"text-{version}-{tag}.whl", "w") as wheel:
            wheel.writestr("text/source.py", f"{version} {tag}")
            info = f"text-{version}.dist-info"
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: text\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", tmp_path.as_uri())
    pins = tmp_path / "pins.txt"
    pins.write_text("text==1\n")
    folder = corpus.unpack_wheels(pins, tmp_path / "unpacked")
    assert corpus.read_texts(corpus.choose_files([folder], 1000)) == ["1 py3-none-any"]
    pins.write_text("text==3\n")
    with pytest.raises(ValueError, match="pip did not fetch"):
        corpus.unpack_wheels(pins, tmp_path / "other")


@pytest.fixture
def train(tmp_path):
    """Runs the script on data that is easy to learn, and gives its status and the file's rows by name."""
    tokens = (np.arange(2000) % 17).astype(np.uint16)
    corpus.save(corpus.Corpus(tokens, tokens[:600]), tmp_path / "corpus.npz")
    labels = np.arange(100, dtype=np.uint8) % 10
    images = np.random.default_rng(0).integers(256, size=(10, 784), dtype=np.uint8)[labels]
    for part in ("train", "t10k"):
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))

    def run(*words, device="cpu", out="rows.jsonl"):
        paths = [f"--out={tmp_path / out}", f"--corpus={tmp_path / 'corpus.npz'}", f"--data={tmp_path}"]
        status = train_quality.main([*words, *paths, "--small", f"--device={device}"])
        rows = jsonl.read(tmp_path / out)
        assert len({row["run"] for row in rows}) == len(rows)
        return status, {row["run"]: row for row in rows}

    return run


@on_all_devices
def test_small_runs_learn_and_count_their_bytes(train, device):
    status, rows = train("cnn:adamw:dense,gather,updates@1:0.01:0", "cnn:sgd:sharded:0.1:0", device=device)
    assert status == 0
    assert all(row["loss"] < 1.5 for row in rows.values())  # Guessing gives ln 10 = 2.3.
    dense, gather = rows["cnn:adamw:dense:0.01:0"], rows["cnn:adamw:gather@1:0.01:0"]
    elements = dense["setup"]["parameters"]
    assert dense["bytes_per_step"] == 7 * elements
    assert 1 < gather["bits"] < 3  # Small tensors travel uncompressed.
    assert 8 * gather["bytes_per_step"] / elements == pytest.approx(7 * gather["bits"], rel=0.02)
    assert gather["loss"] != dense["loss"]
    assert gather["curve"][-1] == [20, pytest.approx(gather["loss"], abs=1e-3)]


@needs_gpu
def test_cuda_graphs_that_alternate_train_as_plain_launches_do(train):
    runs = "gpt:adamw:dense,gather,sharded,updates@1,powersgd@2,topk:0.01:0", "gpt:sgd:dense:0.3:0"
    _, plain = train(*runs, "--no-graph", "--at-once=1", device="cuda", out="plain.jsonl")
    _, graphed = train(*runs, "--at-once=3", device="cuda")
    assert len(plain) == 7
    for name, row in plain.items():
        assert row["loss"] < row["curve"][0][1] - 2
        assert graphed[name]["loss"] == pytest.approx(row["loss"], abs=0.3)


def test_a_study_waits_for_its_sweep_and_resumes_past_a_failed_run(train, tmp_path):
    runs = "cnn:sgd:topk:tuned:0", "cnn:sgd:gather@1e9:0.1:0", "cnn:sgd:dense:1e-6,0.1:0"
    assert train(*runs, "--seconds=0.001") == (0, {})
    status, rows = train(*runs)
    assert status == 1
    assert set(rows) == {"cnn:sgd:dense:1e-06:0", "cnn:sgd:dense:0.1:0", "cnn:sgd:topk@1:0.1:0"}
    assert train(runs[0], runs[2]) == (0, rows)

    other = rows["cnn:sgd:dense:0.1:0"] | {"setup": {"steps": 5}}
    (tmp_path / "other.jsonl").write_text(json.dumps(other) + "\n")
    assert train(runs[0], out="other.jsonl") == (1, {other["run"]: other})
