#!/usr/bin/env python3
"""Trains a GPT or a CNN with 8 workers on one device: dense, through gradwire, or with a baseline.

    bench/quality/corpus.py                  once, for the GPT
    bench/train_quality.py --out quality.jsonl --seconds 500
    bench/train_quality.py --out quality.jsonl gpt:adamw:dense,gather@0.5:2e-3:0,1

A run is MODEL:OPTIMIZER:METHOD:RATE:SEED, and commas give every combination. The default is the whole study.
    MODEL      gpt, cnn
    OPTIMIZER  adamw, sgd
    METHOD     dense; gather, sharded, updates, updates-sharded or topk, with @BITS; powersgd, with @RANK
    RATE       the peak learning rate, or tuned: the middle of the good rates among dense's runs with seed 0

Each finished run is added to the file, and runs that are there already are skipped. The exit status is 1 if a
run failed. bench/training_report.py makes tables and charts from the file.
"""

import argparse
import math
import os
import sys
import time
from pathlib import Path

import torch

import jsonl
from jsonl import Row
from quality import corpus, study
from quality.cnn import Cnn, load_images
from quality.gpt import Gpt, load_text
from quality.model import Examples
from quality.scheduler import Scheduler, say
from quality.study import Run
from quality.training import WORKERS, Recipe, Trainer

RECIPES = {"gpt": Recipe(Gpt(), steps=3000, batch=8), "cnn": Recipe(Cnn(), steps=1200, batch=64)}
SMALL_RECIPES = {
    "gpt": Recipe(Gpt(layers=1, width=32, heads=2, context=8), steps=20, batch=4),
    "cnn": Recipe(Cnn(channels=2, hidden=64), steps=20, batch=8),
}
SMALL_HELD_OUT = 64


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    data = os.environ.get("GRADWIRE_DATA") or "/usr/share/datasets/fashion-mnist"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("runs", nargs="*", default=study.STUDY, metavar="RUN")
    add("--out", type=Path, required=True, help="a file of JSON lines")
    add("--seconds", type=float, default=math.inf, help="when to stop; only runs that should fit are started")
    add("--at-once", type=int, choices=range(1, 5), default=2, help="runs whose steps alternate (2)")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="(cuda)")
    add("--small", action="store_true", help="tiny models and 20 steps, for a trial")
    add("--no-graph", action="store_true", help="launch each kernel from Python, for debugging")
    add("--corpus", type=Path, default=corpus.DEFAULT_PATH, help="(build/corpus.npz)")
    add("--data", type=Path, default=data, help="Fashion-MNIST's folder (GRADWIRE_DATA, or Debian's)")
    arguments = parser.parse_args(words)
    if not arguments.seconds > 0:
        parser.error("--seconds must be above zero")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; for a trial use --small --device cpu")
    return arguments


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.recipes = SMALL_RECIPES if arguments.small else RECIPES
        self.rows = jsonl.read(arguments.out)
        self._arguments = arguments
        self._examples: dict[str, Examples] = {}
        self._began = time.monotonic()
        arguments.out.touch()

    def examples(self, name: str) -> Examples:
        """Loads a model's data on first use. Fails if the file's runs had other data or sizes."""
        if name not in self._examples:
            model, device = self.recipes[name].model, torch.device(self._arguments.device)
            if isinstance(model, Gpt):
                found = load_text(self._arguments.corpus, model.context, device)
            else:
                found = load_images(self._arguments.data, device)
            if self._arguments.small:
                found = Examples(found.train, found.held_out[:SMALL_HELD_OUT], found.digest)
            setup = self.setup(name, found)
            for row in self.rows:
                if study.parse(row["run"]).model == name and row["setup"] != setup:
                    raise ValueError(f"{self._arguments.out} has runs with {row['setup']}, not {setup}")
            self._examples[name] = found
        return self._examples[name]

    def setup(self, name: str, examples: Examples) -> Row:
        recipe = self.recipes[name]
        sizes = {"parameters": recipe.model.size(), "steps": recipe.steps, "batch": recipe.batch}
        return {**sizes, "workers": WORKERS, "data": examples.digest}

    def start(self, run: Run) -> Trainer:
        trainer = Trainer(run, self.recipes[run.model], self.examples(run.model))
        if self._arguments.device == "cuda" and not self._arguments.no_graph:
            try:
                trainer.capture()
            except Exception:
                trainer.close()
                raise
        return trainer

    def save(self, trainer: Trainer) -> Row:
        name = trainer.run.model
        row = {
            "run": str(trainer.run),
            "setup": self.setup(name, self.examples(name)),
            "device": torch.cuda.get_device_name() if self._arguments.device == "cuda" else "cpu",
            "torch": torch.__version__,
            **trainer.result(),
        }
        figures = f"loss {row['loss']:.4f}  accuracy {row['accuracy']:.4f}  bits {row['bits']:.3g}"
        print(f"{time.monotonic() - self._began:4.0f} s  {row['run']:<42} {figures}", flush=True)
        return jsonl.append(self._arguments.out, row)


def main(words: list[str] | None = None) -> int:
    began = time.monotonic()
    # With the default of 8 hardware queues, some rank's stream would wait behind the backward pass.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    arguments = parse_arguments(words)
    try:
        runs = [run for pattern in arguments.runs for run in study.expand(pattern)]
        bench = Bench(arguments)
        for model in {run.model for run in runs}:
            bench.examples(model)
    except (OSError, ValueError) as error:
        say(f"train_quality.py: {error}")
        return 1
    scheduler = Scheduler(bench.recipes, bench.rows, bench.start, bench.save)
    scheduler.work(runs, arguments.at_once, began + arguments.seconds)
    if waiting := scheduler.waiting:
        say(f"runs left for lack of time or of a tuned rate: {len(waiting)}, first {waiting[0]}")
    if scheduler.failed:
        say(f"failed: {', '.join(map(str, scheduler.failed))}")
    return 1 if scheduler.failed else 0


if __name__ == "__main__":
    sys.exit(main())
