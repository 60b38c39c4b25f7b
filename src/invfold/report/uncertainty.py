"""The report of an uncertainty manifold."""

import math
from collections import Counter
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from invfold.jacobian.space import Space, leaves, map_tensors
from invfold.report import panels
from invfold.report.charts import STAR
from invfold.report.html import embed_figure, number, render
from invfold.report.style import BLUE, GREY, MUTED, ORANGE, WIDTH, new_figure, set_title, style_chart
from invfold.report.views import View, magnitude, ranked_views, value_range
from invfold.uncertainty.results import UncertaintyManifold

MOST_VIEWS, MOST_CURVES, MOST_CHARTS, CHARTS_IN_A_ROW = 3, 3, 12, 4


def figures(manifold: UncertaintyManifold) -> dict[str, Figure]:
    found = {"misfit": _misfit_figure(manifold)}
    if manifold.parameters:
        found["parameters"] = _parameter_figure(manifold)
    if views := _views(manifold):
        for level in range(min(manifold.dim, MOST_CURVES)):
            found[f"curve_{level + 1}"] = _curve_figure(manifold, views, level)
    return found


def page_html(manifold: UncertaintyManifold, title: str | None) -> str:
    embedded = {name: embed_figure(figure) for name, figure in figures(manifold).items()}
    return render(
        "uncertainty.html",
        title=title or "Uncertainty manifold",
        figures=embedded,
        curves=[figure for name, figure in embedded.items() if name.startswith("curve")],
        ends=Counter(filter(None, manifold.ends)),
        most_charts=MOST_CHARTS,
        is_complex=any(part.is_complex() for part in leaves(manifold.x)),
        **_facts(manifold),
    )


def notebook_html(manifold: UncertaintyManifold) -> str:
    views = _views(manifold)
    figure = _curve_figure(manifold, views, 0) if views else _parameter_figure(manifold)
    return render("uncertainty_notebook.html", figure=embed_figure(figure), **_facts(manifold))


def _facts(manifold: UncertaintyManifold) -> dict[str, Any]:
    estimates = {parameter.name: parameter.estimate for parameter in manifold.parameters}
    changes = [_in_words(weights, estimates) for weights in manifold.unidentifiable]
    return {"manifold": manifold, "precise": _precise, "changes": changes}


def _in_words(weights: dict[str, float], estimates: dict[str, float]) -> str:
    """In percent where no estimate is zero, which makes a symmetry of scale plain to see."""
    relative = all(estimates[name] for name in weights)
    amounts = {name: weight / abs(estimates[name] if relative else 1) for name, weight in weights.items()}
    largest, unit = max(map(abs, amounts.values())), "%" if relative else ""
    return ", ".join(
        f"{'raise' if amount > 0 else 'lower'} {name} by {number(abs(amount) / largest)}{unit}"
        for name, amount in amounts.items()
    )


def _precise(value: float, spread: float) -> str:
    """With digits enough to tell apart values that are `spread` apart, unless that is only rounding."""
    digits = 3 + math.ceil(math.log10(abs(value) / spread)) if abs(value) > spread > 1e-12 * abs(value) else 4
    return f"{value:.{digits}g}"


def _array(values: Tensor) -> np.ndarray:
    return values.cpu().double().numpy()


def _through_estimate(manifold: UncertaintyManifold, *levels: int) -> np.ndarray:
    """The indices of the points that are reached from the estimate along the curves of these levels alone."""
    return np.flatnonzero(~np.delete(_array(manifold.distances), levels, axis=1).any(axis=1))


def _views(manifold: UncertaintyManifold) -> list[View]:
    """The slice of each tensor that varies most. None where the table of parameters says it better."""
    count = min(len(leaves(manifold.x)), MOST_VIEWS)
    views = ranked_views(
        manifold.x, lambda view: (view.slices(manifold.points) - view.slices(manifold.x)).abs().amax(0), count
    )
    views.sort(key=lambda view: -math.prod(view.size))
    return views if not manifold.parameters or views[0].kind == "image" else []


def _misfit_figure(manifold: UncertaintyManifold) -> Figure:
    shown = _through_estimate(manifold, *range(min(manifold.dim, 2)))
    distances, misfits = (
        _array(manifold.distances)[shown].T,
        _array(manifold.misfits)[shown] / manifold.radius,
    )
    figure = new_figure(WIDTH / 2, 3.3)
    axes, label = figure.subplots(), "Misfit, in radii"
    if manifold.dim == 1:
        axes.plot(distances[0], misfits, "o-", color=BLUE, ms=4)
        axes.axhline(1, color=ORANGE, linestyle="--")
        axes.set_ylim(-0.05, 1.08)
    else:
        dots = axes.scatter(distances[0], distances[1], c=misfits, s=18, vmin=0, vmax=1)
        panels.add_colour_bar(axes, dots, label)
        label = "Distance along curve 2"
    axes.plot(0, 0, **STAR)  # type: ignore[arg-type]
    axes.locator_params("x", nbins=5)
    style_chart(axes, "Distance along curve 1", label)
    return figure


def _parameter_figure(manifold: UncertaintyManifold) -> Figure:
    """Each parameter along the first curve. Of many, those that move most for their size."""
    space, parameters = Space(manifold.x), manifold.parameters
    points = _array(torch.stack([space.flatten(p) for p in zip(*leaves(manifold.points), strict=True)]))
    sizes = np.abs(points).max(0)
    chosen = np.sort(np.argsort(-np.ptp(points, axis=0) / np.where(sizes, sizes, 1))[:MOST_CHARTS])
    distances, curve = _array(manifold.distances)[:, 0], _through_estimate(manifold, 0)
    rows = math.ceil(len(chosen) / CHARTS_IN_A_ROW)
    columns = max(math.ceil(len(chosen) / rows), 2)
    figure = new_figure(WIDTH, 2.4 * rows)
    for place, index in enumerate(chosen, 1):
        axes, parameter = figure.add_subplot(rows, columns, place), parameters[index]
        if manifold.dim > 1:
            axes.plot(distances, points[:, index], ".", color=GREY, ms=3, rasterized=len(points) > 1000)
        axes.plot(distances[curve], points[curve, index], color=BLUE)
        axes.plot(0, parameter.estimate, **STAR)  # type: ignore[arg-type]
        # The axis takes in what the data allow, so that a parameter that stays put does not seem to swing.
        if parameter.high - parameter.low < parameter.linear_error < math.inf:
            axes.update_datalim([(0, parameter.estimate + side * parameter.linear_error) for side in (-1, 1)])
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.locator_params(nbins=4)
        style_chart(axes, "Distance along curve 1")
        set_title(axes, parameter.name)
    return figure


def _curve_figure(manifold: UncertaintyManifold, views: list[View], level: int) -> Figure:
    """Five points of a curve through the estimate: a row for each view, and the change of the first."""
    curve = _through_estimate(manifold, level)
    distances = _array(manifold.distances)[curve, level]
    places = np.array([distances.min(), distances.min() / 2, 0, distances.max() / 2, distances.max()])
    nearest = np.abs(distances - places[:, None]).argmin(1)
    points = map_tensors(lambda part: part[curve[nearest]], manifold.points)
    arrays = [view(points) for view in views]
    changes = arrays[0] - arrays[0][2]
    heights = [min(panels.panel_aspect(view.size), 1.4) for view in (*views, views[0])]
    figure = new_figure(WIDTH, 0.178 * WIDTH * sum(heights) + 0.22 * len(views) + 0.5)
    *rows, last = figure.subplots(len(heights), len(places), height_ratios=heights)
    for row, view, shown in zip(rows, views, arrays, strict=True):
        for axes, array in zip(row, shown, strict=True):
            if view.kind == "signal":
                axes.sharey(row[-1])
            panels.draw_values(axes, array)
            if axes.images:
                axes.set_xlabel(" to ".join(map(number, value_range(array))), color=MUTED, fontsize=8.5)
        _name_row(row, view.name)
    for axes, below, change, index in zip(rows[0], last, changes, nearest, strict=True):
        misfit = manifold.misfits[curve[index]].item()
        title = f"Distance {number(distances[index])}\nmisfit {number(misfit)}"
        set_title(axes, title if distances[index] else "The estimate\n")
        picture = panels.draw_change(below, change, magnitude(changes).max())
    panels.add_colour_bar(last[-1], picture)
    _name_row(last, f"Change {views[0].name}")
    return figure


def _name_row(row: np.ndarray, name: str) -> None:
    """As an annotation, since the panel of a single number has its axes turned off."""
    shift = -6 if not row[0].lines else -42
    row[0].annotate(
        name, (0, 0.5), (shift, 0), "axes fraction", "offset points",
        rotation=90, ha="right", va="center", color=MUTED, fontsize=9, parse_math=False,
    )  # fmt: skip
