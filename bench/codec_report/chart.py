"""The README's chart: the time of an encode and of a decode of 8, beside peers and floors."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from .rows import Document, Row, describe, headline_elements, select

OURS, OTHERS, INK = "#1f6feb", "#afb8c1", "#24292f"
NAMES = {"nd4j-threshold": "gradwire, ND4J list", "torch.nonzero": "PyTorch mask", "plain-loop": "plain loop"}
PANELS = (("encode", 1, "Encode", "r += g"), ("decode", 8, "Decode 8 messages", "a fill"))

# Text stays text, and ids do not change from run to run.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "gradwire", "font.size": 9, "text.color": INK}


def label(row: Row) -> str:
    name = f"gradwire, {row['bits']:g} bit" if row["codec"] == "native" else row["codec"]
    return f"{NAMES.get(name, name)} ({row['density']:.0%} sent)"


def shown(row: Row) -> bool:
    return bool(row["bits"] in (0.125, 1) if row["codec"] == "native" else row["codec"] != "nd4j-bitmap")


def draw_panel(axes: Any, rows: list[Row], title: str, floor: str) -> None:
    rows = sorted(rows, key=lambda row: row["ms"])
    colours = [OURS if row["codec"].startswith(("native", "nd4j")) else OTHERS for row in rows]
    bars = axes.barh(range(len(rows)), [row["ms"] for row in rows], height=0.7, color=colours)
    axes.bar_label(bars, [f"{row['ms']:.{2 if row['ms'] < 10 else 0}f} ms" for row in rows], padding=4)
    floor_ms = min(row["floor_ms"] for row in rows)
    axes.axvline(floor_ms, color=INK, linewidth=0.8, linestyle=":")
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set_title(f"dotted: {floor}, {floor_ms:.2f} ms", loc="right", fontsize=8)
    axes.set_yticks(range(len(rows)), map(label, rows), color=INK)
    axes.set(xticks=[], xlim=(0, rows[-1]["ms"] * 1.16), ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(document: Document, path: Path) -> None:
    """Shows the first kind of data, which is the one that PyTorch's rows share."""
    data = document["rows"][0]["data"]
    common = {"elements": headline_elements(document), "data": data}
    panels = [
        (rows, title, floor)
        for op, messages, title, floor in PANELS
        if (rows := list(filter(shown, select(document, op=op, messages=messages, **common))))
    ]
    if not panels:
        raise ValueError("the chart needs rows at 1 or 0.125 bit, or of ND4J's threshold codec")
    counts = [len(rows) for rows, *_ in panels]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(7, 1 + 0.21 * sum(counts)), layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, height_ratios=counts)
        for axes, panel in zip(grid.flat, panels, strict=True):
            draw_panel(axes, *panel)
        figure.supxlabel(f"{describe(document)}, {data} data", fontsize=8)
        figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)
