#!/usr/bin/env python3
"""Fine-tunes SmolLM2 as recipes.py does, but through the Trainer, with two replicas that FSDP2 shards.

    bench/quality/corpus.py                                                           once
    launch/cluster --hosts 2 --ranks-per-host 2 --rate 25gbit -- python bench/sharded_recipe.py

It trains with FSDP's own all-reduce and through gradwire, and prints the share of dense's gain in the
held-out loss. With `--only`, it makes one of the two runs. A single rank trains dense on the same batches,
far sooner than ranks that share a GPU. On the CPU, several need a Transformers whose DistributedConfig has
dp_replicate_size.
"""

import argparse
import math
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import ParallelismConfig
from transformers import Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

import gradwire.torch.transformers
from commands import QUICKER_SOCKETS
from gradwire.torch.launch import init_process_group
from quality import hub
from quality.catalog import RECIPES
from quality.inputs import CORPUS, IMAGES, Inputs
from quality.recipe import Recipe

REPLICAS = 2
CONTEXTS = {"smollm": 512, "short-smollm": 32}


def rows_of(examples: torch.Tensor) -> list[dict[str, torch.Tensor]]:
    return [{"input_ids": tokens, "labels": tokens} for tokens in examples]


def sharding(shards: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the options of from_pretrained and of TrainingArguments. Accelerate shards only on GPUs."""
    if shards == 0:
        return {}, {}
    if not torch.cuda.is_available():
        mesh = DistributedConfig(dp_replicate_size=REPLICAS, fsdp_size=shards)
        return {"distributed_config": mesh}, {"use_cpu": True}
    return {}, {
        "fsdp": True,
        # Where ranks share a GPU, every collective takes many milliseconds, so the layers are one unit.
        "fsdp_config": {"version": 2, "auto_wrap_policy": "NO_WRAP"},
        "parallelism_config": ParallelismConfig(dp_replicate_size=REPLICAS, dp_shard_size=shards),
    }


def fine_tune(recipe: Recipe, data: dict[str, Any], bits: float | None, folder: str) -> tuple[float, float]:
    """Returns the held-out loss before and after. Without `bits` it is dense."""
    ranks = dist.get_world_size()
    loading, training = sharding(ranks // REPLICAS)
    model = hub.from_hub("AutoModelForCausalLM", hub.SMOLLM, dtype=torch.float32, use_cache=False, **loading)
    arguments = TrainingArguments(
        folder,
        max_steps=recipe.steps,
        learning_rate=recipe.rates[0],
        per_device_train_batch_size=recipe.batch // ranks,
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=recipe.steps,
        prediction_loss_only=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **training,
    )
    trainer = Trainer(model, arguments, **data)
    if bits is not None:
        gradwire.torch.transformers.attach(trainer, bits=bits)
    trainer.train()
    first, *_, last = (row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row)
    return first, last


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipe", nargs="?", choices=CONTEXTS, default="smollm", help="(smollm)")
    parser.add_argument("--bits", type=float, default=1.0, help="(1)")
    parser.add_argument("--only", choices=["dense", "gradwire"], help="(both)")
    parser.add_argument("--steps", type=int, help="(the recipe's)")
    parser.add_argument("--seed", type=int, default=0, help="it picks the examples (0)")
    parser.add_argument("--corpus", type=Path, default=CORPUS, help="(build/corpus.npz)")
    arguments = parser.parse_args()

    os.environ.update({**QUICKER_SOCKETS, **os.environ})
    torch.set_float32_matmul_precision("high")
    if (device := init_process_group()).type == "cuda":
        os.environ["LOCAL_RANK"] = str(device.index)  # The ranks may share a GPU.
    recipe, inputs = RECIPES[arguments.recipe], Inputs(torch.device("cpu"), arguments.corpus, IMAGES)
    recipe = replace(recipe, steps=arguments.steps or recipe.steps)
    examples = hub.smollm_text(inputs, hub.FILES_TO_FINE_TUNE, CONTEXTS[arguments.recipe])
    generator = torch.Generator().manual_seed(arguments.seed)
    picks = torch.randint(len(examples.train), (recipe.steps * recipe.batch,), generator=generator)
    held_out = examples.held_out[:: math.ceil(len(examples.held_out) / (recipe.held_out or math.inf)) or 1]
    data = {"train_dataset": rows_of(examples.train[picks]), "eval_dataset": rows_of(held_out)}
    runs = {"dense": None, "gradwire": arguments.bits}
    gains = []
    for name in [arguments.only] if arguments.only else runs:
        with tempfile.TemporaryDirectory() as folder:
            start, end = fine_tune(recipe, data, runs[name], folder)
        gains.append(start - end)
        if dist.get_rank() == 0:
            print(f"{name}: the loss fell from {start:.5f} to {end:.5f}")
    if dist.get_rank() == 0 and not arguments.only:
        print(f"share of dense's gain at {arguments.bits:g} bit: {gains[1] / gains[0]:.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
