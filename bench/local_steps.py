#!/usr/bin/env python3
"""Compares local steps with sharing in every step, at equal bytes, on a recipe of recipes.py.

    bench/local_steps.py small-gpt --batch 128 --steps 384
    bench/local_steps.py llama --ranks 4 --batch 128 --every 2 4 --outer 1,0 0.7,0.5 --out local.jsonl

Options with several values give every combination. A round of H steps gets H times the bits of one step.
Each worker's weights keep what its message left out, unless --decay is given.
Gradients and updates that are shared in every step, and dense, are trained on the same tokens.
Runs that the file of --out has already are skipped.
"""

import argparse
import os
import sys
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path

import torch

import jsonl
from jsonl import Row
from quality.catalog import RECIPES
from quality.inputs import CORPUS, IMAGES, Inputs
from quality.local import LocalTrainer, Rounds
from quality.runs import Run
from quality.training import Trainer, train
from report.losses import against_dense
from report.markdown import figure, table

HEADING = ["Method", "Rate", "Rounds", "Loss", "Against dense", "Bits sent"]
RIVALS = ["gradwire", "updates"]


def rate_and_momentum(text: str) -> tuple[float, float]:
    rate, momentum = map(float, text.split(","))
    return rate, momentum


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("recipe", choices=RECIPES, metavar="RECIPE")
    add("--out", type=Path, help="a file of JSON lines")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cuda", "cpu"])
    add("--seed", type=int, default=0, help="(0)")
    add("--ranks", type=int, default=8, help="(8)")
    add("--batch", type=int, help="examples in a step, over all ranks (the recipe's)")
    add("--steps", type=int, help="(the recipe's)")
    add("--rate", type=float, help="dense's peak learning rate (the recipe's first)")
    add("--bits", type=float, default=0.125, help="for an element in one step (0.125)")
    add("--rivals", choices=RIVALS, nargs="*", default=RIVALS, help="(both)")
    add("--every", type=int, nargs="*", default=[8], help="steps in a round (8)")
    add("--inner", type=float, nargs="+", default=[1.0], help="the workers' rate over dense's (1)")
    add("--outer", type=rate_and_momentum, nargs="+", default=[(1.0, 0.0)], help="rate,momentum (1,0)")
    add("--decay", type=float, nargs="+", default=[None], help="1 is DiLoCo's rule, and less SparseLoCo's")
    add("--delay", type=int, nargs="+", default=[0], help="steps that a round overlaps (0)")
    add("--corpus", type=Path, default=CORPUS, help="from bench/quality/corpus.py (build/corpus.npz)")
    add("--data", type=Path, default=IMAGES, help="Fashion-MNIST's folder (GRADWIRE_DATA, or Debian's)")
    return parser


def plan(dense: Run, arguments: argparse.Namespace) -> list[tuple[Run, Rounds | None]]:
    runs: list[tuple[Run, Rounds | None]] = [(dense, None)]
    runs += [(dense.by(rival, arguments.ranks, arguments.bits, "gather"), None) for rival in arguments.rivals]
    for every, inner, (rate, momentum), decay, delay in product(
        arguments.every, arguments.inner, arguments.outer, arguments.decay, arguments.delay
    ):
        run = dense.by("gradwire", arguments.ranks, arguments.bits * every, "gather")
        runs.append((replace(run, rate=inner * run.rate), Rounds(every, rate, momentum, decay, delay)))
    return runs


def line(row: Row, dense: Row) -> list[str]:
    settings = (row["rounds"] or {}).items()
    rounds = ", ".join(f"{name} {value:g}" for name, value in settings if value is not None)
    cells = [Run.of(row).label(), f"{row['rate']:.3g}", rounds, figure(row["loss"], "{:.4f}")]
    sent = figure(row["bits_sent"], "{:.2f}") if "bits_sent" in row else ""
    return [*cells, against_dense([row], [dense]), sent]


def main(words: list[str] | None = None) -> int:
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    parser = make_parser()
    arguments = parser.parse_args(words)
    recipe = RECIPES[arguments.recipe]
    recipe = replace(recipe, batch=arguments.batch or recipe.batch, steps=arguments.steps or recipe.steps)
    if arguments.ranks < 2 or recipe.batch % arguments.ranks:
        parser.error(f"{arguments.ranks} ranks cannot share a batch of {recipe.batch} examples")
    for every, delay in product(arguments.every, arguments.delay):
        if not 0 <= delay < every:
            parser.error(f"a round of {every} steps cannot arrive {delay} steps late")
    if recipe.settings.optimizer != "adamw":
        parser.error(f"local steps need AdamW, which {arguments.recipe} does not use")
    device = torch.device(arguments.device)
    task = recipe.load(Inputs(device, arguments.corpus, arguments.data))
    dense = Run(arguments.recipe, arguments.rate or recipe.rates[0], recipe.steps, arguments.seed)
    stored = jsonl.read(arguments.out) if arguments.out else []

    rows = []
    for run, rounds in plan(dense, arguments):
        key = asdict(run) | {"batch": recipe.batch, "rounds": asdict(rounds) if rounds else None}
        row = next((each for each in stored if key.items() <= each.items()), None)
        if row is None:
            make = partial(LocalTrainer, rounds=rounds) if rounds else Trainer
            figures = train(run, recipe, task, graphs=device.type == "cuda", make=make)
            assert figures is not None
            figures.pop("norm_ratio", None)
            row = key | figures | {"fine_tune": recipe.fine_tune}
            if arguments.out:
                row = jsonl.append(arguments.out, row)
        rows.append(row)
        print(*line(row, rows[0]), sep="; ", file=sys.stderr, flush=True)
    print(table(HEADING, [line(row, rows[0]) for row in rows]))
    return 0


if __name__ == "__main__":
    sys.exit(main())
