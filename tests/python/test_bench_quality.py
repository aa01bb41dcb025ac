"""bench/recipes.py: its models, its methods, and whole runs at a small size."""

import gzip
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("tokenizers.trainers")
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench"))

from bench_rig import needs_gpu, on_all_devices, relative_error  # noqa: E402

import jsonl  # noqa: E402
import recipes  # noqa: E402
from quality import corpus, hard, hub, training  # noqa: E402
from quality.catalog import FINE_TUNING, PRETRAINING, RECIPES  # noqa: E402
from quality.cnn import Cnn  # noqa: E402
from quality.gpt import Gpt, MixtureOfExperts  # noqa: E402
from quality.inputs import Inputs  # noqa: E402
from quality.llama import Llama  # noqa: E402
from quality.optimizers import Muon, Settings  # noqa: E402
from quality.runs import Run  # noqa: E402

CPU = torch.device("cpu")
GPT = Gpt(layers=2, width=64, heads=2, context=16)
LLAMA = Llama(vocabulary=384, layers=2, width=64, hidden=96, heads=4, key_heads=2, context=16)
CNN = Cnn(channels=2, hidden=8)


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
@pytest.mark.parametrize("passes", [1, 2], ids=["one_pass", "unequal_passes"])
def test_each_worker_gets_the_gradient_of_its_own_batch(device, model, passes):
    generator = torch.Generator().manual_seed(1)
    parameters = model.initial_parameters(generator, {}, CPU)
    if model is GPT:
        batches, plain_loss = torch.randint(50, (3, 5, GPT.context + 1), generator=generator), plain_gpt_loss
    else:
        batches, plain_loss = torch.randint(256, (3, 5, 785), generator=generator), plain_cnn_loss
        batches[..., -1] %= 10
    gradients = torch.ones(3, model.size(), device=device)
    model.backward(parameters.to(device), batches.to(device), gradients, passes)
    for found, batch in zip(gradients, batches, strict=True):
        plain = parameters.double().requires_grad_()
        plain_loss(model.split(plain), batch).backward()
        for name, wanted in model.split(plain.grad).items():
            error = relative_error(model.split(found)[name], wanted)
            assert error < (1e-5 if device == "cpu" else 0.1), name


@on_all_devices
@pytest.mark.parametrize(
    ("method", "bits", "exchange"),
    [("gradwire", 2, "gather"), ("unshaped", 2, "sharded"), ("topk", 8, "auto"), ("powersgd", 1, "auto")],
)
def test_a_lossy_method_delivers_the_mean_of_the_workers_over_time(device, method, bits, exchange):
    model = Gpt(vocabulary=256, layers=1, width=48, heads=2, context=16)
    run = Run("a", 1, 40, 0).by(method, 3, bits, exchange)
    gradients = torch.randn(3, model.size(), generator=torch.Generator().manual_seed(2)).to(device)
    rows, total = torch.empty_like(gradients), torch.zeros_like(gradients[0])
    with closing(training.make_method(run, rows, model)) as made:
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
    shares = PRETRAINING.schedule(3000)[[0, 49, 99, 1800, 2400, 2999]]
    assert shares.tolist() == pytest.approx([0.01, 0.5, 1, 1, 0.5, 1 / 1200], rel=1e-5)


def test_the_rate_of_a_fine_tune_falls_from_the_first_step():
    assert FINE_TUNING.schedule(4).tolist() == [1, 0.75, 0.5, 0.25]


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this PyTorch has no Muon")
def test_muon_updates_as_that_of_pytorch():
    generator = torch.Generator().manual_seed(3)
    start = GPT.initial_parameters(generator, {}, CPU)
    parameters, rows = start.clone(), torch.empty(1, GPT.size())
    ours = Muon(Settings(clip_norm=None), GPT, parameters, rows, torch.tensor(0.01))
    matrices = {name: each.clone() for name, each in GPT.split(start).items() if name[0].isdigit()}
    theirs = torch.optim.Muon(matrices.values(), lr=0.01, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for name, gradient in GPT.split(rows.normal_(generator=generator)[0]).items():
            if name in matrices:
                matrices[name].grad = gradient.clone()
        ours.apply()
        theirs.step()
    for name, matrix in matrices.items():
        wanted = matrix - GPT.split(start)[name]
        assert relative_error(GPT.split(parameters - start)[name], wanted) < 0.05, name


def test_a_token_gives_gradient_to_two_experts():
    model = MixtureOfExperts(vocabulary=8, layers=1, width=16, heads=2, context=1)
    parameters = model.initial_parameters(torch.Generator().manual_seed(4), {}, CPU)
    gradients = torch.empty(2, model.size())
    model.backward(parameters, torch.tensor([[[1, 2]], [[3, 4]]]), gradients)
    for name in ("0.mlp.in", "0.mlp.out", "0.mlp.router"):
        assert model.split(gradients)[name].flatten(2).any(2).sum(1).tolist() == [2, 2]


def test_the_workers_of_the_small_cnn_do_not_mix():
    model, generator = hard.SmallCnn(), torch.Generator().manual_seed(5)
    parameters = model.initial_parameters(generator, {}, CPU)
    batches = torch.randn(3, 4, model.colours * model.side**2 + model.outputs, generator=generator)
    together, alone = torch.empty(2, 3, model.size())
    model.backward(parameters, batches, together)
    for batch, row in zip(batches.split(1), alone.split(1), strict=True):
        model.backward(parameters, batch, row)
    assert relative_error(together, alone) < 1e-5


def test_the_corpus_gives_back_its_files_with_their_packages(tmp_path):
    files = {(f"package{index % 3}", f"größe = {index}\n") for index in range(40)}
    for index, (package, text) in enumerate(sorted(files)):
        (tmp_path / package).mkdir(exist_ok=True)
        (tmp_path / package / f"{index}.py").write_bytes(text.encode())
    corpus.save(corpus.build([tmp_path], 1), tmp_path / "corpus.npz")
    loaded = corpus.load(tmp_path / "corpus.npz")
    assert len(files & set(loaded.files(100))) == 38
    assert loaded.files(5) == loaded.files(100)[:5]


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
    assert list(corpus.read_texts(corpus.choose_files([folder], 1000)).values()) == ["1 py3-none-any"]
    pins.write_text("text==3\n")
    with pytest.raises(ValueError, match="pip did not fetch"):
        corpus.unpack_wheels(pins, tmp_path / "other")


@pytest.fixture
def folder(tmp_path):
    """Holds a corpus of two packages that are easy to tell apart, and ten images that repeat."""
    for index in range(60):
        package, line = [("first", "the cat sat\n"), ("second", "x = y + 1\n")][index % 2]
        (tmp_path / package).mkdir(exist_ok=True)
        (tmp_path / package / f"{index}.py").write_text(f"{index}\n{line * 100}")
    corpus.save(corpus.build([tmp_path], 1), tmp_path / "corpus.npz")
    labels = np.arange(100, dtype=np.uint8) % 10
    images = np.random.default_rng(0).integers(256, size=(10, 784), dtype=np.uint8)[labels]
    for part in ("train", "t10k"):
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    return tmp_path


@pytest.fixture
def train(folder):
    """Runs the script with seed 0, and gives its status and the file's rows."""

    def run(words, device="cpu", out="rows.jsonl"):
        paths = [f"--out={folder / out}", f"--corpus={folder / 'corpus.npz'}", f"--data={folder}"]
        status = recipes.main([*words.split(), *paths, "--seeds=0", f"--device={device}"])
        return status, jsonl.read(folder / out)

    return run


@pytest.fixture
def tiny_hub(monkeypatch):
    """Puts tiny models of the same classes, and a tokenizer of bytes, in the place of the downloads."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 384, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    configs = {
        hub.SMOLLM: transformers.LlamaConfig(**sizes, tie_word_embeddings=True),
        hub.MINILM: transformers.BertConfig(**sizes),
        hub.RESNET: transformers.ResNetConfig(
            embedding_size=16, hidden_sizes=[32], depths=[1], num_labels=10
        ),
    }

    def from_hub(kind, name, **options):
        if kind == "AutoTokenizer":
            return transformers.ByT5Tokenizer(cls_token="<extra_id_0>", sep_token="<extra_id_1>")
        torch.manual_seed(0)
        return getattr(transformers, kind).from_config(configs[name])

    monkeypatch.setattr(hub, "from_hub", from_hub)
    monkeypatch.setattr(hub, "Llama", lambda context: replace(LLAMA, context=context))


@on_all_devices
def test_the_llama_has_the_gradient_of_transformers(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 384, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 1e5, "rms_norm_eps": 1e-5}
    module = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True))
    generator = torch.Generator().manual_seed(0)
    parameters = LLAMA.initial_parameters(generator, {}, CPU)
    parameters += 0.1 * torch.randn(LLAMA.size(), generator=generator)
    torch.nn.utils.vector_to_parameters(parameters, module.parameters())
    batches = torch.randint(LLAMA.vocabulary, (2, 3, LLAMA.context + 1), generator=generator)
    gradients = torch.empty(2, LLAMA.size(), device=device)
    LLAMA.backward(parameters.to(device), batches.to(device), gradients)
    for found, batch in zip(gradients, batches, strict=True):
        wanted = torch.autograd.grad(module(batch, labels=batch).loss, module.parameters())
        error = relative_error(found, torch.cat([each.flatten() for each in wanted]))
        assert error < (1e-4 if device == "cpu" else 0.05)


@pytest.mark.parametrize("name", ["short-smollm", "minilm", "resnet"])
def test_a_worker_gets_the_gradient_that_transformers_gives(tiny_hub, folder, name):
    task = RECIPES[name].load(Inputs(CPU, folder / "corpus.npz", folder))
    model, module, batches = task.model, task.model._module, task.examples.train[:4].unflatten(0, (2, 2))
    gradients = torch.empty(2, model.size())
    model.backward(model.initial_parameters(torch.Generator(), model.trained, CPU), batches, gradients)
    for found, batch in zip(gradients, batches, strict=True):
        inputs, labels = (batch, batch) if name == "short-smollm" else model.inputs_and_targets(batch)
        wanted = torch.autograd.grad(module(inputs, labels=labels.contiguous()).loss, module.parameters())
        assert relative_error(found, torch.cat([each.flatten() for each in wanted])) < 1e-4


def test_lora_starts_as_the_pretrained_model_and_trains_only_its_adapters(tiny_hub, train):
    status, (whole, adapted) = train("short-smollm short-smollm-lora --methods dense --steps 10")
    assert status == 0
    assert adapted["start_loss"] == pytest.approx(whole["start_loss"], rel=1e-6)
    assert adapted["loss"] < adapted["start_loss"]
    assert adapted["setup"]["parameters"] == 4 * 2 * hub.LORA_RANK * 64


@on_all_devices
@pytest.mark.parametrize("name", {recipe.load: name for name, recipe in RECIPES.items()}.values())
def test_a_trial_of_each_task_follows_dense(tiny_hub, train, device, name):
    rate = RECIPES[name].rates[0] / 10
    status, (dense, shared) = train(f"{name} --trial --ranks 2 --rates {rate} --bits 8", device)
    assert status == 0
    assert dense["start_loss"] == shared["start_loss"]
    assert shared["loss"] == pytest.approx(dense["loss"], rel=0.1)
    assert shared["bits_sent"] > 6  # A sparse embedding gives up bits, and no tensor takes over 8.


@on_all_devices
def test_all_methods_learn_and_count_their_bits(train, device, capsys):
    words = "spikes --steps 60 --ranks 4 --exchanges gather --methods gradwire updates topk powersgd"
    status, (dense, *rows) = train(words, device)
    assert status == 0
    assert all(dense["loss"] != row["loss"] < 0.6 * row["start_loss"] for row in rows)
    factors = 8 * (256 + 64 + 32 + 256) / dense["setup"]["parameters"]
    # With shaping, both of the small matrices take the least size of 2 KB.
    shaped = 3 * 2 * 8 * 2048 / dense["setup"]["parameters"]
    assert [row["bits_sent"] for row in rows] == pytest.approx([shaped, 3, 3, 48 * factors], rel=0.05)
    assert len(capsys.readouterr().out.splitlines()) == 2 + len(rows)


@needs_gpu
def test_cuda_graphs_train_as_plain_launches_do(train):
    words = "small-gpt small-gpt-muon spikes --steps 40 --methods gradwire topk powersgd"
    _, plain = train(f"{words} --no-graph", "cuda", out="plain.jsonl")
    _, graphed = train(words, "cuda")
    assert len(plain) == 12
    assert [row["loss"] for row in graphed] == pytest.approx([row["loss"] for row in plain], rel=0.1)


def test_a_file_resumes_past_a_failed_run_and_repeats_exactly(train):
    assert train("spikes --steps 5 --seconds 1e-9") == (0, [])
    status, rows = train("spikes --steps 5 --bits 1e9 1")
    assert (status, [row["bits"] for row in rows]) == (1, [None, 1])
    assert train("spikes --steps 5") == (0, rows)
    _, (*kept, repeated) = train("spikes --steps 5 --again")
    assert (kept, repeated["loss"]) == (rows, rows[1]["loss"])
    assert train("spikes --steps 5 --no-shaping")[1][-1]["method"] == "unshaped"


def test_a_file_with_other_sizes_is_left_alone(train, capsys):
    _, rows = train("spikes --trial")
    assert train("spikes") == (1, rows)
    assert "has runs with" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("nothing", "'nothing' is no recipe"),
        ("spikes --ranks 3", "3 ranks cannot share"),
        ("spikes --ranks 1", "not a finite number above 1"),
        ("spikes --bits nan", "not a finite number above 0"),
        ("cnn --methods updates", "update sharing needs AdamW"),
    ],
)
def test_a_bad_command_line_is_refused(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        recipes.main(words.split())
    assert message in capsys.readouterr().err
