"""Trains a GPT on Python source with 8 simulated workers, dense and through gradwire's codec.

The model has 8.7M parameters, and a step has 16k tokens. Every combination of the values given is run.
Progress goes to stderr. It needs libgradwire.so, and the packages in requirements.txt beside it.

examples:
  python3 bench/quality/gpt.py --bits 1 0.5 --seeds 0 1
  python3 bench/quality/gpt.py --small --device cpu --steps 50 --megabytes 2
"""

import argparse
import itertools
import json
import math
import sys
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

import corpus
from codec import GradwireError, load_library
from exchanges import Dense, Exchange, Gather
from model import Gpt
from training import CLIP_NORM, Recipe, Trainer, held_out_loss

Row = dict[str, Any]

SMALL_MODEL = Gpt(layers=2, width=64, heads=2, context=16)
COLUMN_FORMATS = {
    "exchange": "",
    "lr": "g",
    "seed": "d",
    "guard": "",
    "real_bits": ".3f",
    "loss": ".4f",
    "ratio_to_dense": ".4f",
    "density": ".3f",
    "slot_fill": ".3f",
    "deferred_tiles": "d",
    "guard_clips": "d",
    "dropped_norm": ".3g",
    "seconds": ".1f",
}


def parse_arguments() -> argparse.Namespace:
    library = Path(__file__).resolve().parents[2] / "build" / "lib" / "libgradwire.so"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--bits", type=float, nargs="*", default=[1.0], help="budgets (1); give none for dense alone")
    add("--seeds", type=int, nargs="+", default=[Recipe.seed], help="(0)")
    add("--lr", type=float, nargs="+", default=[Recipe.learning_rate], help="peak learning rates (2e-3)")
    add("--guard", choices=["on", "off"], nargs="+", default=["on"], help="(on)")
    add("--steps", type=int, default=Recipe.steps, help="(3000)")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="(cuda)")
    add("--small", action="store_true", help="a tiny model, for a smoke test")
    add("--no-dense", action="store_true", help="leave out the baseline, and so the ratios")
    add("--no-graph", action="store_true", help="launch each kernel from Python, for debugging")
    add("--library", type=Path, default=library, help="(build/lib/libgradwire.so)")
    add("--json", action="store_true", help="print one JSON document in place of the table")
    corpus.add_arguments(parser)
    args = parser.parse_args()
    if args.steps < 1 or not all(0 < rate < math.inf for rate in args.lr):
        parser.error("--steps and --lr must be above zero")
    if args.no_dense and not args.bits:
        parser.error("--no-dense without --bits leaves nothing to run")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; for a smoke test use --small --device cpu")
    return args


def choose_exchanges(args: argparse.Namespace, model: Gpt) -> list[tuple[Row, Callable[[], Exchange]]]:
    """Each exchange's settings and maker, dense first. Bad settings fail here, before any training."""
    chosen: list[tuple[Row, Callable[[], Exchange]]] = (
        [] if args.no_dense else [({"exchange": "dense"}, Dense)]
    )
    for bits, guard in itertools.product(args.bits, args.guard):
        library, device = load_library(args.library), torch.device(args.device)
        make = partial(Gather, library, model, Recipe.workers, device, bits, guard == "on")
        make().close()
        chosen.append(({"exchange": "gather", "bits": bits, "guard": guard}, make))
    return chosen


def run_all(args: argparse.Namespace) -> Row:
    model = SMALL_MODEL if args.small else Gpt()
    exchanges = choose_exchanges(args, model)
    text = corpus.load(args.cache, args.sources, args.megabytes)
    if min(len(text.train), len(text.held_out)) <= model.context:
        raise ValueError(f"the corpus is too short for a sequence of {model.context} tokens")
    train, held_out = (
        torch.from_numpy(part.astype("int64")).to(args.device) for part in (text.train, text.held_out)
    )

    rows = []
    for rate, seed in itertools.product(args.lr, args.seeds):
        dense_loss = None
        for settings, make_exchange in exchanges:
            row = {**settings, "lr": rate, "seed": seed}
            began = time.perf_counter()
            with closing(make_exchange()) as exchange:
                trainer = Trainer(model, Recipe(args.steps, learning_rate=rate, seed=seed), train, exchange)
                trainer.run(not args.no_graph, " ".join(f"{key}={value}" for key, value in row.items()))
                row |= exchange.stats()
            row["loss"] = held_out_loss(model, trainer.parameters, held_out)
            row["clipped_steps"] = int((trainer.norms > CLIP_NORM).sum())
            row["seconds"] = time.perf_counter() - began
            if settings["exchange"] == "dense":
                dense_loss = row["loss"]
            elif dense_loss is not None:
                row["ratio_to_dense"] = row["loss"] / dense_loss
            print(f"finished: {row}", file=sys.stderr, flush=True)
            rows.append(row)
    return {
        "device": torch.cuda.get_device_name() if train.is_cuda else "cpu",
        "torch": torch.__version__,
        "parameters": model.size(),
        "steps": args.steps,
        "corpus": text.describe(),
        "runs": rows,
    }


def as_table(report: Row) -> str:
    lines = [list(COLUMN_FORMATS)]
    for row in report["runs"]:
        lines.append([format(row[key], spec) if key in row else "-" for key, spec in COLUMN_FORMATS.items()])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    heading = [f"{key}: {value}" for key, value in report.items() if key != "runs"]
    return "\n".join(heading + ["  ".join(map(str.rjust, line, widths)) for line in lines])


def as_json(report: Row) -> str:
    """JSON has no NaN, so the figures of a run that diverged become null."""
    return json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: None), indent=2)


def main() -> None:
    args = parse_arguments()
    try:
        report = run_all(args)
    except (GradwireError, OSError, ValueError) as error:
        sys.exit(f"gpt.py: {error}")
    print(as_json(report) if args.json else as_table(report))


if __name__ == "__main__":
    main()
