"""Makes tables from step_time.py's rows."""

import math

from jsonl import Row

from .markdown import figure, table

LABELS = {
    "none": "No communication",
    "gradwire": "gradwire, 1 bit",
    "auto": "gradwire, auto",
    "bfloat16": "bf16 hook",
    "powersgd": "PowerSGD hook, rank 4",
    "float32": "float32 all-reduce",
}


def milliseconds(rows: list[Row], method: str, gbit: float) -> float | None:
    found = (row for row in rows if (row["method"], row["gbit"], row.get("bits", 1)) == (method, gbit, 1))
    return next((row["milliseconds"] for row in found), None)


def name_of_link(gbit: float) -> str:
    return f"{gbit:g} Gbit/s" if gbit else "One host"


def rates_of(rows: list[Row]) -> list[float]:
    return sorted({row["gbit"] for row in rows})


def first_of_each(rows: list[Row]) -> dict[str, Row]:
    first = {row["method"]: row for row in reversed(rows) if row.get("bits", 1) == 1}
    return {method: first[method] for method in LABELS if method in first}


def times_table(rows: list[Row]) -> str:
    rates = rates_of(rows)
    lines = []
    for method, first in first_of_each(rows).items():
        times = [figure(milliseconds(rows, method, gbit), "{:,.0f} ms") for gbit in rates]
        equal = all(row["replicas_equal"] for row in rows if row["method"] == method)
        lines.append(
            [LABELS[method], *times, f"{first['bytes_per_step'] / 1e6:.1f}", "yes" if equal else "no"]
        )
    return table(["", *map(name_of_link, rates), "MB sent in a step", "Replicas equal"], lines)


def alone_table(rows: list[Row]) -> str:
    """The rows are those of one rank."""
    first = first_of_each(rows)
    plain = first["float32"]["milliseconds"] if "float32" in first else math.nan
    lines = [
        [LABELS[method], f"{row['milliseconds']:.1f} ms", figure(row["milliseconds"] / plain - 1, "{:+.1%}")]
        for method, row in first.items()
    ]
    return table(["", "Step", "Against plain DDP"], lines)


def memory_table(rows: list[Row]) -> str:
    first = first_of_each([row for row in rows if row["steady_memory"] is not None])

    def cell(method: str, key: str) -> str:
        row = first[method]
        text = f"{row[key] / row['parameters']:.1f}"
        if method != "float32" and "float32" in first:
            text += f" ({(row[key] - first['float32'][key]) / row['parameters']:+.1f})"
        return text

    lines = []
    for method in first:
        peak = "" if method == "powersgd" else cell(method, "first_step_peak_memory")
        lines.append([LABELS[method], cell(method, "steady_memory"), peak])
    return table(["Bytes a parameter", "Between steps", "Peak of step 0"], lines)
