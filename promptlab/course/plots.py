"""The course's plot style, and the kinds of figure that the notebooks share."""

from collections.abc import Mapping
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names

from promptlab.evaluation.intervals import Interval

# Okabe and Ito's colours, which colour-blind readers can distinguish.
BLUE, ORANGE, GREEN, PINK, RED, SKY, GREY = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#666666"
REFERENCES = {"plain": (GREY, "--"), "with the prompt": (ORANGE, "--"), "full LoRA": (GREEN, ":")}
# For labels in scripts that matplotlib's own font lacks: what Linux, macOS and Windows have.
FALLBACK_FONTS = ["Noto Sans CJK SC", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic", "Nirmala UI"]


def use_style() -> None:
    """Set matplotlib's global style to the course's. Only a notebook calls this; the library never does."""
    mpl.rcParams.update(
        {
            "axes.prop_cycle": plt.cycler(color=[BLUE, RED, PINK, SKY, GREEN, ORANGE]),
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.grid": True,
            "axes.axisbelow": True,
            "axes.titlelocation": "left",
            "axes.titlesize": 11,
            "font.family": ["DejaVu Sans", *(name for name in FALLBACK_FONTS if name in get_font_names())],
            "grid.alpha": 0.25,
            "legend.edgecolor": "none",
            "legend.framealpha": 0.85,
            "legend.fontsize": 9,
            "figure.constrained_layout.use": True,
            "figure.dpi": 90,
            "text.parse_math": False,  # a $ in a prompt is a dollar sign
        }
    )


def create_figure(column_count: int = 1, row_count: int = 1) -> tuple[Figure, Any]:
    """Create a figure, and return it with its one Axes or with a flat array of them.

    Args:
        column_count: The number of subplots across.
        row_count: The number of subplots down.
    """
    width = 6.4 if column_count == 1 else 4.1 * column_count
    figure, axes = plt.subplots(row_count, column_count, figsize=(width, 3.6 * row_count))
    return figure, axes if column_count * row_count == 1 else axes.ravel()


def set_labels(ax: Axes, title: str, x: str = "", y: str = "", percent: bool = False, legend: bool = True) -> None:
    """Set a subplot's title and axis labels.

    Args:
        ax: The subplot.
        title: Its title.
        x: The x axis's label.
        y: The y axis's label.
        percent: Whether the y axis shows fractions as percentages.
        legend: Whether to add a legend, if anything has a label.
    """
    ax.set(title=title, xlabel=x, ylabel=y)
    if percent:
        ax.yaxis.set_major_formatter(_format_percent)
    if legend and ax.get_legend_handles_labels()[0]:
        ax.legend()


def plot_curve(ax: Axes, summary: pd.DataFrame, label: str | None = None) -> None:
    """Plot means with their 95% confidence band.

    Args:
        ax: The subplot.
        summary: The result of `summarize_groups`, indexed by x.
        label: The name in the legend.
    """
    summary = summary.sort_index()
    (line,) = ax.plot(summary["mean"], marker="o", markersize=4, label=label)
    ax.fill_between(summary.index, summary["low"], summary["high"], color=line.get_color(), alpha=0.15, linewidth=0)


def plot_references(ax: Axes, summary: pd.DataFrame) -> None:
    """Plot reference means as horizontal lines, each with its confidence interval at the right edge.

    Args:
        ax: The subplot.
        summary: The result of `summarize_groups`, indexed by the names in `REFERENCES`.
    """
    for index, (name, (mean, low, high)) in enumerate(summary.iterrows()):
        color, linestyle = REFERENCES[name]
        ax.axhline(mean, color=color, linestyle=linestyle, linewidth=1.3, label=name)
        ax.plot([1 + 0.015 * index] * 2, [low, high], color=color, transform=ax.get_yaxis_transform(), clip_on=False)


def plot_bars(ax: Axes, intervals: Mapping[str, Interval] | pd.DataFrame, percent: bool = False) -> None:
    """Plot one horizontal bar for each mean, with its 95% confidence interval.

    Args:
        ax: The subplot.
        intervals: Intervals by name, or the result of `summarize_groups`.
        percent: Whether the means are fractions, to be written beside the bars as percentages.
    """
    table = intervals if isinstance(intervals, pd.DataFrame) else pd.DataFrame(intervals.values(), intervals.keys())
    colors = [REFERENCES.get(name, (BLUE,))[0] for name in table.index]
    errors = (table[["low", "high"]].T - table["mean"]).abs()
    bars = ax.barh(table.index, table["mean"], xerr=errors, color=colors, height=0.6, capsize=3)
    if percent:
        ax.bar_label(bars, [f"{mean:.1%}" for mean in table["mean"]], padding=4)
        ax.margins(x=0.15)
        ax.xaxis.set_major_formatter(_format_percent)
    ax.invert_yaxis()
    ax.grid(axis="y", visible=False)


def plot_sweep(ax: Axes, runs: pd.DataFrame, x: str, by: str) -> None:
    """Plot a study's scores on a logarithmic x axis: a dot for each seed, and a line through the means.

    Args:
        ax: The subplot.
        runs: Runs from `load_study`.
        x: The column of positive numbers to plot against. Its values are the ticks.
        by: The column whose values each get a line.
    """
    for name, group in runs.groupby(by, sort=False):
        (line,) = ax.plot(group.groupby(x)["score"].mean(), label=name)
        ax.plot(group[x], group["score"], "o", markersize=4, color=line.get_color(), alpha=0.6)
    ax.set_xscale("log")
    ticks = sorted(set(runs[x]))
    ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    ax.minorticks_off()


def plot_heatmap(
    ax: Axes, table: pd.DataFrame, text: str | pd.DataFrame, centered: bool = False, cmap: str = "Blues"
) -> None:
    """Plot a table as coloured cells, with its first row at the bottom.

    Args:
        ax: The subplot.
        table: The values.
        text: A format specification for the values, or a table of each cell's text.
        centered: Whether to use a diverging colormap centered on 0.
        cmap: The colormap otherwise.
    """
    values = table.to_numpy(float)
    limit = max(np.nanmax(np.abs(values), initial=0), 1e-9)
    image = ax.imshow(values, "RdBu_r" if centered else cmap, origin="lower", aspect="auto")
    image.set_clim(-limit if centered else 0, limit)
    for (y, x), value in np.ndenumerate(values):
        label = format(value, text) if isinstance(text, str) else text.iat[y, x]
        ax.text(x, y, label, ha="center", va="center", color="w" if abs(value) > 0.62 * limit else "k")
    ax.set_xticks(range(table.shape[1]), [name if isinstance(name, str) else f"{name:g}" for name in table.columns])
    ax.set_yticks(range(table.shape[0]), [name if isinstance(name, str) else f"{name:g}" for name in table.index])
    ax.grid(False)


def _format_percent(fraction: float, _: float) -> str:
    """Format a tick with as many decimals as it needs, so that 0.5% is not shown as 0%."""
    return f"{round(100 * fraction, 6) + 0:g}%".replace("-", "−")
