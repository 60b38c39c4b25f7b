"""The charts of a comparison."""

from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from invfold.batch.comparison import Comparison
from invfold.report.style import (
    BLUE,
    GREEN,
    INK,
    ORANGE,
    WIDTH,
    default_style,
    new_figure,
    set_title,
    style_chart,
)

_COLOURS = (BLUE, ORANGE, GREEN, "#8e4fb5", "#c8384a", "#5d6877", "#17a2b8")
_MARKERS = "os^Dv"
_AMPLIFICATION = "Amplification under attack (dB): further right is less stable"


def figures(comparison: Comparison) -> dict[str, Figure]:
    if not any(comparison.finished.values()):
        return {}
    has_truth = any(record.psnr_db is not None for record in comparison.records)
    with default_style():
        found = {"accuracy": _accuracy(comparison)} if has_truth else {}
        return found | {"distributions": _distributions(comparison)}


def _accuracy(comparison: Comparison) -> Figure:
    figure = new_figure(WIDTH, 4.8)
    axes = figure.subplots()
    for records, colour, marker in zip(comparison.finished.values(), cycle(_COLOURS), cycle(_MARKERS)):
        x, y = [r.amplification_db for r in records], np.array([r.psnr_db for r in records], float)
        size, alpha = (6, 0.7) if len(records) <= 300 else (3, 0.35)
        axes.plot(x, y, marker, color=colour, markersize=size, alpha=alpha, markeredgewidth=0)
    style_chart(axes, _AMPLIFICATION, "PSNR (dB): higher is more accurate")
    _legend(figure, comparison)
    return figure


def _distributions(comparison: Comparison) -> Figure:
    count = max(len(record.levels) for record in comparison.records)
    columns = min(count, 3)
    rows = -(-count // columns)
    figure = new_figure(WIDTH, 0.4 + 3.2 * rows)
    first = None
    for index, label in enumerate(level_labels(comparison)):
        axes = figure.add_subplot(rows, columns, index + 1, sharex=first)
        first = first or axes
        for records, colour in zip(comparison.finished.values(), cycle(_COLOURS)):
            levels = [record.levels[index] for record in records]
            _share_above(axes, [level["input_snr_db"] - level["attack_snr_db"] for level in levels], colour)
        style_chart(axes, "Amplification under attack (dB)", "" if index % columns else "Items above it (%)")
        set_title(axes, f"Perturbations of {label}")
    _legend(figure, comparison)
    return figure


def level_labels(comparison: Comparison) -> list[str]:
    """With radii, the input SNR differs from item to item."""
    if (radius := comparison.settings.get("radius")) is not None:
        return [f"radius {size:g}" for size in np.atleast_1d(radius)]
    levels = next((record.levels for record in comparison.records if not record.error), [])
    return [f"{level['input_snr_db']:g} dB" for level in levels]


def _share_above(axes: Axes, values: list[float], colour: str) -> None:
    if values:
        ordered = np.sort(values)
        shares = np.linspace(100, 0, len(values) + 1)
        axes.step([ordered[0], *ordered], shares, where="post", color=colour, linewidth=1.8)


def _legend(figure: Figure, comparison: Comparison) -> None:
    styles = zip(comparison.finished, cycle(_COLOURS), cycle(_MARKERS))
    handles = [Line2D([], [], color=colour, marker=marker, linestyle="") for _, colour, marker in styles]
    blank = [" "] * len(handles)
    legend = figure.legend(handles, blank, loc="outside upper center", ncols=4, frameon=False, labelcolor=INK)
    # Set afterwards: matplotlib would hide a name that starts with _ and typeset one with two $.
    for text, solver in zip(legend.get_texts(), comparison.finished, strict=True):
        text.set(text=solver, parse_math=False)
