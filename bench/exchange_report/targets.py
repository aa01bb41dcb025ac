"""The project's targets for an exchange. Every ratio is between figures of one run."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from .runs import Bench, Run

ALL_REDUCES = ("MPI_Allreduce", "ncclAllReduce", "ncclAllReduce-bf16")


class Result(NamedTuple):
    job: str
    name: str
    figures: str
    ratio: float
    least: float | None = None
    most: float | None = None
    caveat: str = ""  # Why the ratio cannot be judged.

    def verdict(self) -> str:
        if self.caveat:
            return self.caveat
        if self.least is None:
            return "we win" if self.ratio > 1 else "we lose"
        return "met" if self.least <= self.ratio <= (self.most or self.ratio) else "missed"

    def cells(self) -> list[str]:
        target = (
            f"{self.least} to {self.most}" if self.most else f"at least {self.least}" if self.least else ""
        )
        return [self.job, self.name, self.figures, f"{self.ratio:.3f}", target, self.verdict()]


def speedups(run: Run, targets: dict[str, float]) -> Iterator[Result]:
    """Of gather, which is what `auto` picks for 2 ranks."""
    ours = run.row("gather")["ms"]
    for row in run.document["rows"]:
        if (name := row["exchange"]) in ALL_REDUCES:
            figures = f"{row['ms']:.1f} / {ours:.1f} ms"
            yield Result(str(run), f"{name} / gather", figures, row["ms"] / ours, targets.get(name))


def against_the_link(run: Run, bits_a_second: float, least: float) -> Result:
    """Open MPI over TCP often uses one direction of a link at a time. No all-reduce can beat this figure."""
    limit, ours = 8e3 * run.row("MPI_Allreduce")["bytes_sent"] / bits_a_second, run.row("gather")["ms"]
    return Result(
        str(run), "float32 at the link's rate / gather", f"{limit:.1f} / {ours:.1f} ms", limit / ours, least
    )


def traffic(run: Run) -> Result:
    """The counter includes start-up, checks, and the headers and acknowledgements of TCP."""
    counted, claimed = max(run.document["tx_bytes"]), run.document["total_bytes_sent"]
    name = " + ".join(row["exchange"] for row in run.document["rows"])
    figures = f"{counted / 1e6:.1f} / {claimed / 1e6:.1f} MB"
    return Result(str(run), f"interface / bytes_sent, {name}", figures, counted / claimed, 0.95, 1.05)


def predictions(bench: Bench, run: Run, reference: Run) -> Iterator[Result]:
    """With the built-in costs, and on a CPU also with this one's, from the gather row of `reference`."""
    variants: dict[str, tuple[object, ...]] = {"plan": ()}
    if run.device == "cpu":
        gather = reference.row("gather")
        codec_ms = (
            (gather["encode_ms"] + gather["decode_ms"]) * run.row("gather")["elements"] / gather["elements"]
        )
        variants["plan --codec-ms"] = ("--codec-ms", codec_ms)
    caveat = "too few cores" if run.hosts > len(bench.cores) else ""
    for label, flags in variants.items():
        predicted = bench.predict(run, *flags)
        for row in run.document["rows"]:
            if (name := row["exchange"]) in predicted:
                figures = f"{predicted[name]:.1f} / {row['ms']:.1f} ms"
                ratio = predicted[name] / row["ms"]
                yield Result(str(run), f"{label} / measured, {name}", figures, ratio, 0.75, 1.25, caveat)


def cpu_part(bench: Bench) -> Iterator[Result]:
    headline = bench.measure("cpu", 2, "1gbit", 2**24)
    yield from speedups(headline, {"MPI_Allreduce": 6})
    yield against_the_link(headline, 1e9, 6)
    yield from speedups(bench.measure("cpu", 2, "100gbit", 2**24, "--exchange", "gather"), {})
    for elements in (2**18, 2**24):
        one_host = bench.measure("cpu", 1, "1gbit", elements, "--exchange", "gather", ranks_per_host=2)
        yield from speedups(one_host, {})
    for exchange in ("gather", "sharded"):
        yield traffic(bench.measure("cpu", 3, "1gbit", 2**23, "--exchange", exchange, "--no-baseline"))
    yield from predictions(bench, headline, headline)
    for hosts, rate, elements in ((3, "100mbit", 2**20), (4, "2.5gbit", 2**24), (8, "1gbit", 2**23)):
        yield from predictions(bench, bench.measure("cpu", hosts, rate, elements, "--no-baseline"), headline)


def gpu_part(bench: Bench) -> Iterator[Result]:
    """Ranks take turns on the GPU, which adds milliseconds to a collective that plan knows nothing of."""
    headline = bench.measure("cuda", 2, "10gbit", 2**27)
    yield from speedups(headline, {"ncclAllReduce": 20, "ncclAllReduce-bf16": 10})
    yield from predictions(bench, headline, headline)
    for hosts, exchange in ((3, "gather"), (4, "sharded")):
        slow = bench.measure("cuda", hosts, "1gbit", 2**27, "--exchange", exchange, "--no-baseline")
        yield traffic(slow)
        yield from predictions(bench, slow, headline)


PARTS: dict[str, Callable[[Bench], Iterator[Result]]] = {"cpu": cpu_part, "gpu": gpu_part}


def table(results: list[Result]) -> str:
    """Markdown."""
    rows = [["Job", "Ratio of", "Figures", "Ratio", "Target", ""], *(result.cells() for result in results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in rows]
    if any(result.job.startswith("cuda") for result in results):
        lines += ["", "In the cuda jobs, ranks share one GPU."]
    return "\n".join(lines)
