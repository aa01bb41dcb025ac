"""Draws the charts of the README and of docs/training.md. Only this module needs matplotlib."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from jsonl import Row

from . import codec, step_times

OURS, BASELINES, INK = "#1f6feb", "#afb8c1", "#24292f"
CODEC_NAMES = {
    "nd4j-threshold": "gradwire, ND4J list",
    "torch.nonzero": "PyTorch mask",
    "plain-loop": "plain loop",
}
CODEC_PANELS = (("encode", 1, "Encode", "r += g"), ("decode", 8, "Decode 8 messages", "a fill"))

# Text stays text in an SVG file, and the ids of its elements do not change from run to run.
matplotlib.rcParams.update(
    {"svg.fonttype": "none", "svg.hashsalt": "gradwire", "font.size": 9, "text.color": INK}
)


def save(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)


def set_title(axes: Any, title: str) -> None:
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")


def draw_bars(axes: Any, times: list[float], labels: list[str], ours: list[bool], room: float) -> None:
    """The axis is `room` times as long as the longest bar, so that its label fits."""
    colours = [OURS if each else BASELINES for each in ours]
    axes.bar_label(axes.barh(range(len(times)), times, height=0.7, color=colours), labels, padding=4)
    axes.set(xticks=[], xlim=(0, max(times) * room), ylim=(len(times) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def codec_label(row: Row) -> str:
    name = f"gradwire, {row['bits']:g} bit" if row["codec"] == "native" else row["codec"]
    return f"{CODEC_NAMES.get(name, name)} ({row['density']:.0%} sent)"


def is_charted(row: Row) -> bool:
    return bool(row["bits"] in (0.125, 1) if row["codec"] == "native" else row["codec"] != "nd4j-bitmap")


def draw_codec_panel(axes: Any, rows: list[Row], title: str, floor: str) -> None:
    rows = sorted(rows, key=lambda row: row["ms"])
    times, floor_ms = [row["ms"] for row in rows], min(row["floor_ms"] for row in rows)
    labels = [f"{time:.{2 if time < 10 else 0}f} ms" for time in times]
    draw_bars(axes, times, labels, [row["codec"].startswith(("native", "nd4j")) for row in rows], 1.16)
    axes.set_yticks(range(len(rows)), map(codec_label, rows), color=INK)
    axes.axvline(floor_ms, color=INK, linewidth=0.8, linestyle=":")
    set_title(axes, title)
    axes.set_title(f"dotted: {floor}, {floor_ms:.2f} ms", loc="right", fontsize=8)


def draw_codecs(document: codec.Document, path: Path) -> None:
    """The chart shows the first kind of data, which is the kind that PyTorch's rows have."""
    data = document["rows"][0]["data"]
    common = {"elements": codec.headline_elements(document), "data": data}
    panels = [
        (rows, title, floor)
        for op, messages, title, floor in CODEC_PANELS
        if (rows := list(filter(is_charted, codec.select(document, op=op, messages=messages, **common))))
    ]
    if not panels:
        raise ValueError("the chart needs rows at 1 or 0.125 bit, or of ND4J's threshold codec")
    counts = [len(rows) for rows, *_ in panels]
    figure = Figure(figsize=(7, 1 + 0.21 * sum(counts)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=counts)
    for axes, panel in zip(grid.flat, panels, strict=True):
        draw_codec_panel(axes, *panel)
    figure.supxlabel(f"{codec.describe(document)}, {data} data", fontsize=8)
    save(figure, path)


def draw_step_times(rows: list[Row], path: Path) -> None:
    rates, methods = step_times.rates_of(rows), list(step_times.first_of_each(rows))
    figure = Figure(figsize=(8, 2.1), layout="constrained")
    grid = figure.subplots(1, len(rates), sharey=True, squeeze=False)
    for axes, gbit in zip(grid.flat, rates, strict=True):
        times = [step_times.milliseconds(rows, method, gbit) or 0 for method in methods]
        labels = [f"{time:,.0f} ms" if time else "" for time in times]
        draw_bars(axes, times, labels, [method == "gradwire" for method in methods], 1.45)
        axes.set_yticks(range(len(methods)), [step_times.LABELS[method] for method in methods])
        set_title(axes, step_times.name_of_link(gbit))
    figure.supxlabel(f"A step of GPT-2; {rows[0]['ranks']} ranks share one {rows[0]['device']}", fontsize=8)
    save(figure, path)
