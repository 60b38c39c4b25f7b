"""The figures of an audit that show its signals: the paper's 1.1, 1.3 and 1.4, and the per-pixel map."""

from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from invfold.report import panels
from invfold.report.html import decibels
from invfold.report.style import INK, WIDTH, new_figure, set_title
from invfold.report.views import Box, View, busiest_boxes, magnitude, ranked_views, value_range
from invfold.stability.results import Audit, Level, Perturbation

ZOOM = 5
WIDE_RANGE = 300  # Peak over median of a complex measurement, past which it is drawn as k-space is.


@dataclass(frozen=True)
class Scene:
    """What the figures show of an audit: the view that changes most, at the largest radius."""

    level: Level
    view: View
    nominal: np.ndarray
    truth: np.ndarray | None
    limits: tuple[float, float]
    counted: np.ndarray

    @classmethod
    def of(cls, audit: Audit) -> "Scene":
        level = max(audit.levels, key=lambda level: level.radius)
        (view,) = changing_views(audit, level, 1)
        nominal, truth = view(audit.output), None if audit.truth is None else view(audit.truth)
        limits = value_range(nominal, nominal if truth is None else truth)
        return cls(level, view, nominal, truth, limits, counted(audit, level, view))

    def change(self, perturbation: Perturbation) -> np.ndarray:
        return self.view(perturbation.output) - self.nominal

    def zooms(self, level: Level, least: int = 1) -> list[Box]:
        """Where the attack changes most, then the manifold's worst point if that is somewhere else."""
        height, width = self.view.size
        side = max(8, (width if height == 1 else min(height, width)) // ZOOM)
        attack, manifold = (self.counted * self.change(p) for p in (level.attack, level.manifold.worst))
        if width <= side or not attack.any():
            return []
        first, second = busiest_boxes(attack, (side, side), 2)
        (other,) = busiest_boxes(manifold, (side, side))
        return [first, other] if manifold.any() and not _near(first, other) else [first, second][:least]


def changing_views(audit: Audit, level: Level, limit: int) -> list[View]:
    """The views that the attack changes most; with a region, those where the manifold moves it most."""
    if audit.settings.get("region"):
        return ranked_views(audit.output, lambda view: view.slices(level.manifold.pixel_map), limit)
    return ranked_views(
        audit.output, lambda view: view.slices(level.attack.output) - view.slices(audit.output), limit
    )


def counted(audit: Audit, level: Level, view: View) -> np.ndarray:
    """Which pixels of a view the audit counted. It keeps no region, but its map is zero outside one."""
    return (magnitude(view(level.manifold.pixel_map)) > 0)[..., None] | (not audit.settings.get("region"))


def methods(level: Level) -> dict[str, Perturbation]:
    return {"Sampling": level.samples, "Manifold": level.manifold.worst, "Attack": level.attack}


def images_figure(audit: Audit, scene: Scene) -> Figure:
    """The truth, the measurement and the reconstruction, with zooms on the places that change most."""
    accuracy = "" if audit.psnr_db is None else f", PSNR {decibels(audit.psnr_db)}"
    columns = [_measurement(audit, scene), (f"Reconstruction{accuracy}", scene.nominal, scene.limits)]
    if scene.truth is not None:
        columns.insert(0, ("Truth", scene.truth, scene.limits))
    boxes = scene.zooms(scene.level, least=2)
    tall = max(min(panels.panel_aspect(array.shape[:2]), 1.4) for _, array, _ in columns)
    heights = [tall, 0.49] if boxes else [tall]
    figure = new_figure(WIDTH, WIDTH / len(columns) * sum(heights) + 0.35)
    grid = figure.add_gridspec(len(heights), 2 * len(columns), height_ratios=heights)
    for column, (title, array, limits) in enumerate(columns):
        axes = figure.add_subplot(grid[0, 2 * column : 2 * column + 2])
        panels.draw_values(axes, array, limits)
        set_title(axes, title)
        if limits is not None:  # A measurement in another space has no such places.
            panels.mark_boxes(axes, boxes)
            for place, box in enumerate(boxes):
                zoom = figure.add_subplot(grid[1, 2 * column + place])
                panels.draw_values(zoom, array, limits, box)
                panels.frame(zoom, panels.BOX_COLOURS[place])
    return figure


def methods_figure(level: Level, scene: Scene) -> Figure:
    """The worst output of each method, a zoom on it, and its change on a scale that they share."""
    boxes = scene.zooms(level)
    changes = {name: scene.change(worst) for name, worst in methods(level).items()}
    peak = max(magnitude(change).max() for change in changes.values())
    tall = min(panels.panel_aspect(scene.view.size), 1.4)
    heights = [tall, *[1 if scene.view.kind == "image" else tall] * len(boxes), tall]
    figure = new_figure(WIDTH, 0.222 * WIDTH * sum(heights) + 0.55)
    rows = figure.subplots(len(heights), 4, height_ratios=heights)
    shown = {"Unperturbed\n": scene.nominal}
    for name, worst in methods(level).items():
        shown[f"{name}\noutput SNR {decibels(worst.output_snr_db)}"] = scene.view(worst.output)
    for column, (title, array) in zip(rows.T, shown.items(), strict=True):
        panels.draw_values(column[0], array, scene.limits)
        panels.mark_boxes(column[0], boxes)
        set_title(column[0], title)
        for zoom, box, colour in zip(column[1:], boxes, panels.BOX_COLOURS, strict=False):
            panels.draw_values(zoom, array, scene.limits, box)
            panels.frame(zoom, colour)
    for axes, change in zip(rows[-1, 1:], changes.values(), strict=True):
        picture = panels.draw_change(axes, change, peak)
    panels.add_colour_bar(rows[-1, -1], picture)
    rows[-1, 0].set_axis_off()
    label = f"Change of the output\nat input SNR {decibels(level.snr_db)}"
    rows[-1, 0].text(0.95, 0.5, label, ha="right", va="center", color=INK, fontsize=10.5)
    return figure


def pixel_figure(scene: Scene) -> Figure:
    """How far each entry moves over the manifold, beside how far noise moves it."""
    maps = {
        "Largest change on the manifold": scene.level.manifold.pixel_map,
        "Standard deviation under noise": scene.level.samples.deviation,
    }
    figure = new_figure(WIDTH, 0.28 * WIDTH * min(panels.panel_aspect(scene.view.size), 1.4) + 0.45)
    first, *others = figure.subplots(1, 3)
    panels.draw_values(first, scene.nominal, scene.limits)
    set_title(first, "Reconstruction")
    for axes, (title, sizes) in zip(others, maps.items(), strict=True):
        panels.add_colour_bar(axes, panels.draw_heat(axes, magnitude(scene.view(sizes))))
        set_title(axes, title)
    return figure


def _near(box: Box, other: Box) -> bool:
    """Whether the middle of each box is well inside the other."""
    return all(abs(a.start - b.start) <= 0.4 * (a.stop - a.start) for a, b in zip(box, other, strict=True))


def _measurement(audit: Audit, scene: Scene) -> tuple[str, np.ndarray, tuple[float, float] | None]:
    """A title, a view of y, and the output's grey scale if y looks like a picture of the same thing."""
    (view,) = ranked_views(audit.y, lambda view: view.slices(audit.y))
    if (view.path, view.shape, view.values) == (scene.view.path, scene.view.shape, scene.view.values):
        view = scene.view
    array, title = view(audit.y), f"Measurement {view.name}".strip()
    sizes = magnitude(array)
    if (
        array.shape[-1] == 2
        and sizes.any()
        and sizes.max() > WIDE_RANGE * (median := np.median(sizes[sizes > 0]))
    ):
        return f"{title} (log magnitude)", np.log1p(sizes / median)[..., None], None
    low, high = value_range(array)
    alike = array.shape == scene.nominal.shape and np.allclose(
        (low, high), scene.limits, rtol=0, atol=(scene.limits[1] - scene.limits[0]) / 2
    )
    return title, array, scene.limits if alike else None
