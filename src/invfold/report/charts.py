"""The paper's figure 1.2: the spectrum, and the output SNR over the manifold."""

import math

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from invfold.report.html import decibels, number
from invfold.report.panels import add_colour_bar
from invfold.report.style import BLUE, GREEN, GREY, INK, ORANGE, WIDTH, new_figure, set_title, style_chart
from invfold.stability.results import Audit, Level, Manifold

STAR = {"marker": "*", "markersize": 15, "color": GREEN, "markeredgecolor": INK, "markeredgewidth": 0.7}
SNR_COLOURS = ListedColormap(colormaps["magma"](np.linspace(0.95, 0.15, 256)))
MAPS_IN_A_ROW = 3


def typical_gain(level: Level) -> float:
    """The root mean square of |S(y + b) - S(y)| / |b| over the random samples."""
    return float(level.samples.changes.double().square().mean().sqrt()) / level.radius


def snr_colours(manifold: Manifold) -> ScalarMappable:
    """Bright where the output changes most. Clip an SNR to `get_clim()` first: it can be infinite."""
    snrs = np.append(manifold.snr_map.cpu().double().numpy(), manifold.worst.output_snr_db)
    finite = snrs[np.isfinite(snrs)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    return ScalarMappable(Normalize(low, max(high, low + 1)), SNR_COLOURS)


def plane_coordinates(level: Level) -> tuple[float, float]:
    """The first two coordinates of the manifold's worst point."""
    first, second, *_ = [*level.manifold.worst_coordinates.tolist(), 0.0]
    return first, second


def spectrum_figure(audit: Audit) -> Figure:
    """The top singular values, against what a random direction gains."""
    values, level = (
        audit.spectrum.values.cpu().double().numpy(),
        min(audit.levels, key=lambda each: each.radius),
    )
    ranks, dim, typical = np.arange(1, len(values) + 1), level.manifold.dim, typical_gain(level)
    figure = new_figure(WIDTH / 2, 3.3)
    axes = figure.subplots()
    for part, colour, label in ((slice(dim), BLUE, "On the manifold"), (slice(dim, None), GREY, "Left out")):
        if len(values[part]):
            bars = axes.bar(ranks[part], values[part], 0.62, color=colour, label=label)
            if len(values) <= 10:
                axes.bar_label(bars, fmt=number, padding=2, color=INK, fontsize=9)
    axes.axhline(typical, color=ORANGE, linestyle="--", label=f"Random direction: {number(typical)}")
    axes.set_ylim(0, 1.12 * (max(values[0], typical) or 1))
    axes.locator_params("x", integer=True, min_n_ticks=1)
    style_chart(axes, "Direction", "Singular value σ")
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=8.5, columnspacing=1.2)
    return figure


def snr_map_figure(audit: Audit) -> Figure:
    """One map for each input SNR, with the circle and the worst point of every level that fits in it."""
    columns = min(len(audit.levels), MAPS_IN_A_ROW)
    rows = math.ceil(len(audit.levels) / columns)
    width = WIDTH / max(columns, 2)
    figure = new_figure(width * columns, 0.8 * width * rows)
    for place, level in enumerate(audit.levels, 1):
        axes = figure.add_subplot(rows, columns, place)
        inner = [other for other in audit.levels if other.radius <= level.radius]
        (_draw_curve if level.manifold.snr_map.ndim == 1 else _draw_map)(axes, level, inner)
        worst = decibels(level.manifold.worst.output_snr_db)
        set_title(axes, f"Input {decibels(level.snr_db)}: worst output {worst}")
    return figure


def _draw_map(axes: Axes, level: Level, inner: list[Level]) -> None:
    snrs, colours = level.manifold.snr_map.cpu().double().numpy(), snr_colours(level.manifold)
    edge = 1 + 1 / max(len(snrs) - 1, 1)
    picture = axes.imshow(
        snrs.T.clip(*colours.get_clim()),
        colours.cmap,
        Normalize(*colours.get_clim()),
        origin="lower",
        extent=(-edge, edge, -edge, edge),
        interpolation="nearest",
    )
    for other in inner:
        for colour, dashes in ((INK, "-"), ("white", (0, (3, 3)))):
            axes.add_patch(Circle((0, 0), other.radius / level.radius, fill=False, color=colour, ls=dashes))
        axes.plot(*(np.array(plane_coordinates(other)) / level.radius), **STAR)  # type: ignore[arg-type]
    axes.set(xticks=[-1, 0, 1], yticks=[-1, 0, 1])
    style_chart(axes, "Along v₁, in radii", "Along v₂, in radii")
    if np.isfinite(snrs).any():
        add_colour_bar(axes, picture, "Output SNR (dB)")


def _draw_curve(axes: Axes, level: Level, inner: list[Level]) -> None:
    manifold = level.manifold
    axes.plot(
        manifold.axis.cpu().double() / level.radius, manifold.snr_map.cpu().double(), "o-", color=BLUE, ms=4
    )
    for other in inner:
        for side in (-1, 1):
            axes.axvline(side * other.radius / level.radius, color=GREY, linestyle="--", linewidth=1)
        worst = plane_coordinates(other)[0] / level.radius, other.manifold.worst.output_snr_db
        axes.plot(*worst, **STAR)  # type: ignore[arg-type]
    style_chart(axes, "Along v₁, in radii", "Output SNR (dB)")
