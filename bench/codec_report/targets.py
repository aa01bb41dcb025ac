"""The project's targets for speed and size. Each is judged by the worst kind of data."""

from collections.abc import Iterator
from typing import NamedTuple

from .rows import TARGET_ELEMENTS, Document, describe, headline_elements, select

# The row's codec, op, messages and budget, and the most times its floor that it may take.
SPEED_TARGETS: dict[str, list[tuple[str, str, int, float | None, float]]] = {
    "cuda": [
        ("native", "encode", 1, 1, 1.3),
        ("native", "encode", 1, 0.125, 1.25),
        ("native", "decode", 2, 1, 1.6),
        ("native", "decode", 8, 1, 3.5),
        ("native", "decode", 8, 0.125, 1.7),
        ("nd4j-threshold", "encode", 1, None, 1.25),
        ("nd4j-bitmap", "encode", 1, None, 1.15),
        ("nd4j-bitmap", "decode", 8, None, 3),
    ],
    "cpu": [("native", "encode", 1, 1, 3), ("native", "decode", 2, 1, 5)],
}
BUDGETS = (0.125, 0.25, 0.5, 1, 2)


class Result(NamedTuple):
    name: str
    values: list[float]
    target: float | None = None
    at_least: bool = False

    def cells(self, verified: bool) -> list[str]:
        measured = " / ".join(f"{value:.3f}" for value in self.values) or "-"
        if self.target is None:
            return [self.name, measured, "", ""]
        met = all(value >= self.target if self.at_least else value <= self.target for value in self.values)
        verdict = "not measured" if not self.values else "met" if met else "missed"
        bound = f"{'at least' if self.at_least else 'at most'} {self.target}"
        return [self.name, measured, bound, verdict if verified else "not verified"]


def operation(op: str, messages: int) -> str:
    return op if op == "encode" else f"decode of {messages}"


def speeds(document: Document, elements: int) -> Iterator[Result]:
    for codec, op, messages, bits, target in SPEED_TARGETS[document["device"]]:
        rows = select(document, codec=codec, op=op, messages=messages, elements=elements)
        name = f"{codec} {operation(op, messages)}" + (f" at {bits} bit" if bits else "")
        yield Result(f"{name}, x floor", [r["ratio"] for r in rows if bits in (None, r["bits"])], target)


def sizes(document: Document, elements: int) -> Iterator[Result]:
    """An encode row describes a later message, and a decode row the first, from an empty residual."""
    for which, messages in (("native", 1), ("native, first message,", 2)):
        for bits in BUDGETS:
            rows = select(document, codec="native", messages=messages, bits=bits, elements=elements)
            rows = [row for row in rows if row["entropy_bits"]]
            deferred = max((row["deferred"] for row in rows), default=0)
            name = f"{which} at {bits} bit" + (f" ({deferred:.0%} deferred)" if deferred >= 0.01 else "")
            yield Result(f"{name}: size, x entropy", [r["used_bits"] / r["entropy_bits"] for r in rows], 1.2)
            yield Result(f"{name}: slot fill", [row["slot_fill"] for row in rows], 0.9, at_least=True)


def buckets(document: Document) -> Iterator[Result]:
    for op, messages in (("encode", 1), ("decode", 2), ("decode", 8)):
        slowdowns = [
            row["ms"] / flat["ms"]
            for row in select(document, layout="gpt2", op=op, messages=messages)
            for flat in select(document, op=op, messages=messages, elements=row["elements"])
        ]
        target = 1.5 if document["device"] == "cuda" else None
        yield Result(f"GPT-2 in buckets, {operation(op, messages)}, x flat", slowdowns, target)


def peers(document: Document, elements: int) -> Iterator[Result]:
    judged = {(codec, op) for codec, op, *_ in SPEED_TARGETS[document["device"]]}
    ratios: dict[str, list[float]] = {}
    for row in select(document, elements=elements):
        if row["codec"] != "native" and (row["codec"], row["op"]) not in judged:
            sent = "" if row["codec"] == "nd4j-bitmap" else f" at {row['density'] or 0:.0%} sent"
            name = f"{row['codec']} {operation(row['op'], row['messages'])}{sent}, x floor"
            ratios.setdefault(name, []).append(row["ratio"])
    return (Result(name, values) for name, values in ratios.items())


def targets_table(document: Document) -> str:
    """Markdown."""
    elements = headline_elements(document)
    results = [*speeds(document, elements), *sizes(document, elements), *buckets(document)]
    verified = all(row["verified"] for row in document["rows"])
    kinds = " / ".join(dict.fromkeys(row["data"] for row in document["rows"]))
    table = [["", kinds, "Target", ""], *(r.cells(verified) for r in (*results, *peers(document, elements)))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in table]
    meant = TARGET_ELEMENTS[document["device"]]
    caveat = "" if elements == meant else f". The targets are set for {meant:,} elements"
    return "\n".join([f"{describe(document)}{caveat}.", "", *lines])
