"""These tasks load a model by name from Hugging Face, and train it on the corpus or on Fashion-MNIST."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from . import corpus
from .cnn import CLASSES, load_images
from .inputs import Inputs
from .llama import Llama
from .model import Examples, Weights, digest_of
from .networks import ImageClassifier, LanguageModel, Lora, Network, TextClassifier
from .recipe import Task, sequences

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "microsoft/resnet-18"
FILES_TO_FINE_TUNE, FILES_FROM_SCRATCH = 800, 4000
HELD_OUT_EVERY = 10
LORA_RANK, LORA_SCALE = 16, 2
PACKAGES, SNIPPET_TOKENS = 6, 32


def from_hub(kind: str, name: str, **options: Any) -> Any:
    """Imports Transformers late, since that takes seconds and the other recipes do without it."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name, **options)


def split_files(files: list[Any]) -> tuple[list[Any], list[Any]]:
    return [file for index, file in enumerate(files) if index % HELD_OUT_EVERY], files[::HELD_OUT_EVERY]


def smollm_text(inputs: Inputs, files: int, context: int) -> Examples:
    texts = [text for _, text in corpus.load(inputs.corpus).files(files)]
    tokenizer = from_hub("AutoTokenizer", SMOLLM)
    tokens = [torch.tensor([*ids, tokenizer.eos_token_id]) for ids in tokenizer(texts)["input_ids"]]
    train, held_out = map(torch.cat, split_files(tokens))
    return sequences(train, held_out, context, inputs)


def llama(inputs: Inputs, context: int) -> Task:
    """Only the tokenizer is loaded. Each run draws its own weights."""
    return Task(Llama(context=context), smollm_text(inputs, FILES_FROM_SCRATCH, context))


def smollm(inputs: Inputs, context: int, lora: bool = False) -> Task:
    """LoRA adapts the four projections of each attention."""
    examples = smollm_text(inputs, FILES_TO_FINE_TUNE, context)
    module = from_hub("AutoModelForCausalLM", SMOLLM, dtype=torch.float32, use_cache=False)
    if lora:
        for layer in module.requires_grad_(False).model.layers:
            for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
                setattr(layer.self_attn, name, Lora(getattr(layer.self_attn, name), LORA_RANK, LORA_SCALE))
    model = LanguageModel(module, inputs.device)
    return Task(model, examples, {} if lora else model.trained)


def without_head(model: Network) -> Weights:
    return {name: weight for name, weight in model.trained.items() if not name.startswith("classifier.")}


def snippets(files: list[tuple[str, str]], packages: list[str], tokenizer: Any) -> Tensor:
    """Cuts the files into examples, equally many for each package. The label is the package."""
    by_label = []
    for label, package in enumerate(packages):
        text = "\n".join(text for owner, text in files if owner == package)
        tokens = torch.tensor(tokenizer(text, add_special_tokens=False)["input_ids"])
        if len(tokens) < SNIPPET_TOKENS:
            raise ValueError(f"the corpus has too little text of the package {package}")
        inner = tokens.unfold(0, SNIPPET_TOKENS - 2, SNIPPET_TOKENS - 2)
        marks = torch.tensor([tokenizer.cls_token_id, tokenizer.sep_token_id, label]).expand(len(inner), -1)
        by_label.append(torch.cat([marks[:, :1], inner, marks[:, 1:]], 1))
    count = min(map(len, by_label))
    return torch.cat([examples[:: len(examples) // count][:count] for examples in by_label])


def minilm(inputs: Inputs) -> Task:
    """The classifier tells from which of the corpus's largest packages a snippet comes."""
    files = corpus.load(inputs.corpus).files(FILES_TO_FINE_TUNE)
    packages = [name for name, _ in Counter(package for package, _ in files).most_common(PACKAGES)]
    tokenizer = from_hub("AutoTokenizer", MINILM)
    train, held_out = (snippets(part, packages, tokenizer) for part in split_files(files))
    module = from_hub("AutoModelForSequenceClassification", MINILM, num_labels=len(packages))
    model = TextClassifier(module, inputs.device)
    examples = Examples(train.to(inputs.device), held_out.to(inputs.device), digest_of(train, held_out))
    return Task(model, examples, without_head(model))


def resnet(inputs: Inputs) -> Task:
    examples = load_images(inputs.images, inputs.device)
    module = from_hub(
        "AutoModelForImageClassification", RESNET, num_labels=CLASSES, ignore_mismatched_sizes=True
    )
    model = ImageClassifier(module, inputs.device)
    return Task(model, examples, without_head(model))
