#!/usr/bin/env python3
"""Trains recipes dense and through gradwire, on the same seeds and at dense's hyperparameters.

    bench/recipes.py hard                                  seconds a run on the CPU, with no download
    bench/quality/corpus.py                                once, for the other recipes on text
    bench/recipes.py small-fine-tunes --ranks 2            minutes a run on the CPU
    bench/recipes.py --out recipes.jsonl --seconds 500     all recipes, as far as the time goes
    bench/recipes.py small-gpt --ranks 2 8 --bits 1 0.25 --seeds 0 1 2

Options with several values give every combination. Each finished run is added to the file of --out, and
runs that are there already are skipped. The exit status is 1 if a run failed.

The table gives the held-out loss. A run from scratch is compared with dense's loss, and a fine-tune with what
dense gains. "Norm over true" is the median over the steps of the result's norm over the exact mean's.
"Bits sent" is a rank's traffic to all others, for one element in one step.
"""

import argparse
import math
import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import lru_cache
from itertools import product
from pathlib import Path

import torch

import jsonl
from jsonl import Row
from quality.catalog import GROUPS, RECIPES
from quality.inputs import CORPUS, IMAGES, Inputs
from quality.recipe import Recipe
from quality.runs import METHODS, Run, by_run
from quality.training import train
from report.losses import recipes_table


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def above(limit: int, kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not limit < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a finite number above {limit}")
        return value

    return number


def make_parser() -> argparse.ArgumentParser:
    groups = "\n".join(f"  {name}: {' '.join(recipes)}" for name, recipes in GROUPS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"groups and their recipes:\n{groups}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", default=list(GROUPS), metavar="NAME", help="a recipe or a group (all)")
    add("--out", type=Path, help="a file of JSON lines")
    add("--again", action="store_true", help="repeat the file's runs, except dense's")
    add("--seconds", type=above(0, float), default=math.inf, help="a run that would end later is left")
    add("--device", choices=["cuda", "cpu"], help="(cuda if there is a GPU)")
    add("--seeds", type=above(-1, int), nargs="+", default=[0, 1], help="(0 1)")
    add("--bits", type=above(0, float), nargs="+", default=[1.0], help="(1)")
    add("--ranks", type=above(1, int), nargs="+", help="they share the recipe's batch (the recipe's)")
    add("--rates", type=above(0, float), nargs="+", help="peak learning rates (the recipe's)")
    add("--steps", type=above(0, int), help="(the recipe's)")
    add("--trial", action="store_true", help="2 steps of the least batch, to see that a recipe runs")
    add("--methods", choices=METHODS, nargs="+", default=["gradwire"], help="dense always runs (gradwire)")
    add("--no-shaping", action="store_true", help="run the method unshaped in place of gradwire")
    add("--exchanges", choices=["auto", "gather", "sharded"], nargs="+", default=["auto"], help="(auto)")
    add("--no-graph", action="store_true", help="launch each GPU kernel from Python, for debugging")
    add("--corpus", type=Path, default=CORPUS, help="from bench/quality/corpus.py (build/corpus.npz)")
    add("--data", type=Path, default=IMAGES, help="Fashion-MNIST's folder (GRADWIRE_DATA, or Debian's)")
    return parser


def choose(name: str, arguments: argparse.Namespace) -> Recipe:
    """Returns a recipe with the changes that the options ask for."""
    if (recipe := RECIPES.get(name)) is None:
        raise ValueError(f"'{name}' is no recipe or group; --help lists them")
    ranks, rates = tuple(arguments.ranks or recipe.ranks), tuple(arguments.rates or recipe.rates)
    if arguments.trial:
        recipe = replace(recipe, steps=2, batch=math.lcm(*ranks), held_out=math.lcm(*ranks))
    if uneven := [count for count in ranks if recipe.batch % count]:
        raise ValueError(f"{uneven[0]} ranks cannot share the {recipe.batch} examples of {name}'s batch")
    if "updates" in arguments.methods and recipe.settings.optimizer != "adamw":
        raise ValueError(f"update sharing needs AdamW, which {name} does not use")
    return replace(recipe, ranks=ranks, rates=rates, steps=arguments.steps or recipe.steps)


def plan(recipes: dict[str, Recipe], arguments: argparse.Namespace) -> list[Run]:
    """Dense comes before the runs that are compared with it, and one seed of all recipes before the next."""
    renamed = {"gradwire": "unshaped"} if arguments.no_shaping else {}
    methods = [renamed.get(method, method) for method in arguments.methods]
    runs = []
    for seed, (name, recipe) in product(arguments.seeds, recipes.items()):
        for rate in recipe.rates:
            dense = Run(name, rate, recipe.steps, seed)
            ways = product(methods, recipe.ranks, arguments.bits, arguments.exchanges)
            runs += [dense, *(dense.by(*way) for way in ways)]
    return list(dict.fromkeys(runs))


class Bench:
    """`done` has the file's runs, and gains each one that is measured."""

    def __init__(self, arguments: argparse.Namespace, device: torch.device) -> None:
        self.done = by_run(jsonl.read(arguments.out)) if arguments.out else {}
        self._out: Path | None = arguments.out
        self._deadline = time.monotonic() + arguments.seconds
        self._graphs = device.type == "cuda" and not arguments.no_graph
        self._device_name = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
        inputs = Inputs(device, arguments.corpus, arguments.data)
        self._task_of = lru_cache(maxsize=1)(lambda load: load(inputs))
        if self._out:
            self._out.touch()

    def measure(self, run: Run, recipe: Recipe) -> bool:
        """Returns False if there was no time. Fails if the file has the recipe with other data or sizes."""
        if time.monotonic() > self._deadline:
            return False
        task = self._task_of(recipe.load)
        setup = {"parameters": task.model.size(), "batch": recipe.batch, "data": task.examples.digest}
        for other, stored in self.done.items():
            if other.recipe == run.recipe and stored["setup"] != setup:
                raise ValueError(f"{self._out} has runs with {stored['setup']}, not {setup}")
        began = time.monotonic()
        if (figures := train(run, recipe, task, self._graphs, self._deadline)) is None:
            return False
        row: Row = asdict(run) | figures | {"fine_tune": recipe.fine_tune, "setup": setup}
        row |= {"seconds": round(time.monotonic() - began, 1), "device": self._device_name}
        row |= {"torch": torch.__version__}
        say(f"{run}: loss {row['loss']:.4f} after {row['seconds']} s")
        self.done[run] = jsonl.append(self._out, row) if self._out else row
        return True


def main(words: list[str] | None = None) -> int:
    # With the default of 8 hardware queues, some ranks' streams would wait behind each other.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    parser = make_parser()
    arguments = parser.parse_args(words)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; use --device cpu")
    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    try:
        names = [each for name in arguments.names for each in GROUPS.get(name, [name])]
        recipes = {name: choose(name, arguments) for name in names}
        runs, bench = plan(recipes, arguments), Bench(arguments, device)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    if arguments.again:
        for run in runs:
            if run.method != "dense":
                bench.done.pop(run, None)
    late, failed = [], []
    for run in (run for run in runs if run not in bench.done):
        if run.dense() in failed:
            continue
        try:
            if run.dense() in late or not bench.measure(run, recipes[run.recipe]):
                late.append(run)
        except Exception as error:
            expected = isinstance(error, ImportError | OSError | ValueError)
            say(f"{run} failed: {error if expected else traceback.format_exc(limit=-4)}")
            failed.append(run)
    print(recipes_table([bench.done[run] for run in runs if run in bench.done]))
    if late:
        say(f"{len(late)} runs are left for lack of time; the first is {late[0]}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
