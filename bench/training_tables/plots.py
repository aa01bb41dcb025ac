"""The two plots of docs/training.md."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from codec_report.chart import INK, OTHERS, OURS, STYLE
from quality.study import Row

from . import losses, speed

LOOKS = {
    "dense": (INK, "o"),
    "gather": (OURS, "o"),
    "sharded": ("#1a7f37", "s"),
    "updates": ("#8250df", "o"),
    "updates-sharded": ("#8250df", "s"),
    "topk": ("#6e7781", "^"),
    "powersgd": ("#6e7781", "D"),
}


def save(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)


def draw_step_times(rows: list[Row], path: Path) -> None:
    rates, methods = speed.rates_of(rows), list(speed.first_of_each(rows))
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, 2.1), layout="constrained")
        for axes, gbit in zip(
            figure.subplots(1, len(rates), sharey=True, squeeze=False).flat, rates, strict=True
        ):
            times = [speed.milliseconds(rows, method, gbit) or 0 for method in methods]
            colours = [OURS if method == "gradwire" else OTHERS for method in methods]
            bars = axes.barh([speed.LABELS[method] for method in methods], times, height=0.7, color=colours)
            axes.bar_label(bars, [f"{time:,.0f} ms" if time else "" for time in times], padding=4)
            axes.set_title(f"{gbit:g} Gbit/s", loc="left", fontsize=10, fontweight="bold")
            axes.set(xticks=[], xlim=(0, max(times) * 1.45), ylim=(len(methods) - 0.5, -0.5))
            axes.tick_params(length=0)
            axes.spines[:].set_visible(False)
        figure.supxlabel(
            f"A step of GPT-2; {rows[0]['ranks']} ranks share one {rows[0]['device']}", fontsize=8
        )
        save(figure, path)


def draw_line(axes: Any, method: str, points: list[tuple[float, float]]) -> None:
    if points:
        colour, marker = LOOKS[method]
        axes.plot(
            *zip(*sorted(points), strict=True), color=colour, marker=marker, label=losses.LABELS[method]
        )


def label_axes(axes: Any, title: str, x: str, y: str, ticks: list[float]) -> None:
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set(xscale="log", xlabel=x, ylabel=y)
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)


def draw_losses(rows: list[Row], path: Path) -> None:
    series, sweep = losses.at_best_rates(rows, losses.MAIN_TASK), losses.sweep_of(rows, losses.MAIN_TASK)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, 3.4), layout="constrained")
        by_bits, by_rate = figure.subplots(1, 2)
        by_bits.axhline(0, color=INK, linewidth=0.8, linestyle=":", label="dense")
        for method in list(LOOKS)[1:]:
            points = [(each.mean("bits"), 100 * each.gap("loss")) for each in series if each.method == method]
            draw_line(by_bits, method, points)
        label_axes(
            by_bits,
            "Loss against bits",
            "bits an element in a message",
            "% above dense",
            [0.125, 0.25, 0.5, 1, 2],
        )
        for method, points_by_rate in sweep.items():
            draw_line(by_rate, method, list(points_by_rate.items()))
        label_axes(
            by_rate,
            "Loss against learning rate, 1 bit",
            "peak learning rate",
            "held-out loss",
            list(sweep["dense"]),
        )
        figure.legend(
            *by_bits.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
        )
        save(figure, path)
