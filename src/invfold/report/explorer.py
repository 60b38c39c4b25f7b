"""What the page's explorer needs: the maps that it draws, and the change at each of their points."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.colors import to_hex

from invfold.report.charts import plane_coordinates, snr_colours
from invfold.report.compression import compress, pack
from invfold.report.html import decibels, number
from invfold.report.panels import SIGNED
from invfold.report.pictures import Scene, changing_views, counted, methods
from invfold.report.views import Box, View, busiest_boxes, magnitude, value_range
from invfold.stability.results import Audit, Level

MAX_VIEWS = 16
MAX_VALUES = 2**19  # Over all views. Each also stops at half as many pixels: 512x512.


@dataclass(frozen=True)
class Explorer:
    """The context of explorer.html.

    Attributes:
        maps: For each level, what the template draws.
        data: What explorer.js reads. A level's frames are its grid, then the three methods' worst.
        error: The largest relative error that compression left in a frame.
        cropped: Whether a view was too large to keep whole.
    """

    maps: list[dict[str, Any]]
    data: dict[str, Any]
    error: float
    cropped: bool


def build_explorer(audit: Audit, scene: Scene, budget: float) -> Explorer:
    """Keep the views that change most, in about `budget` characters."""
    chosen: list[tuple[View, Box, np.ndarray]] = []
    total = 0
    for view in changing_views(audit, scene.level, MAX_VIEWS):
        nominal = view(audit.output)
        change = counted(audit, scene.level, view) * (view(scene.level.attack.output) - nominal)
        height = min(view.size[0], max(512, MAX_VALUES // 2 // view.size[1]))
        (box,) = busiest_boxes(change, (height, MAX_VALUES // 2 // height))
        if not chosen or total + nominal[box].size <= MAX_VALUES:
            chosen.append((view, box, nominal[box]))
            total += nominal[box].size
    views, errors = [], []
    for view, box, nominal in sorted(chosen, key=lambda entry: (str(entry[0].path), entry[0].index)):
        entry = _describe(view, nominal, scene.limits if view == scene.view else value_range(nominal))
        # Every view gets a little, for a number beside an image still has weights to store.
        share = budget * (0.9 * nominal.size / total + 0.1 / len(chosen)) - len(entry["nominal"]["data"])
        for level in audit.levels:
            changes = _changes(level, view, box, nominal)
            factors, error = compress(changes.reshape(len(changes), -1), max(share / len(audit.levels), 4000))
            entry["levels"].append({**factors, **_framing(changes, counted(audit, level, view)[box])})
            errors.append(error)
        views.append({**entry, "first": view == scene.view, "start": box[1].start})
    data = {
        "views": views,
        "captions": [_captions(level) for level in audit.levels],
        "firstLevel": audit.levels.index(scene.level),
        "colours": SIGNED(np.linspace(0, 1, 255), bytes=True)[:, :3].tolist(),
    }
    cropped = any(nominal.shape[:2] != view.size for view, _, nominal in chosen)
    return Explorer([_map(level) for level in audit.levels], data, max(errors), cropped)


def _describe(view: View, nominal: np.ndarray, limits: tuple[float, float]) -> dict[str, Any]:
    middle = float(nominal.min() + nominal.max()) / 2
    return {
        "name": view.name,
        "kind": view.kind,
        "shape": nominal.shape,
        "limits": limits,
        "middle": middle,
        "nominal": pack(nominal - middle)[0],
        "levels": [],
    }


def _nodes(level: Level) -> np.ndarray:
    """The grid's coordinates, (nodes, 1 or 2), in the order of its outputs."""
    axes = [level.manifold.axis.cpu().double().numpy()] * level.manifold.snr_map.ndim
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))


def _changes(level: Level, view: View, box: Box, nominal: np.ndarray) -> np.ndarray:
    manifold, crop = level.manifold, (..., *box, slice(None))
    if manifold.grid_outputs is None:
        nodes = _nodes(level)
        dim = nodes.shape[1]
        gains = manifold.spectrum.values[:dim].cpu().double().numpy()
        grid = np.tensordot(nodes * gains, view(manifold.spectrum.output_directions)[:dim][crop], 1)
    else:
        grid = view(manifold.grid_outputs)[crop].reshape(-1, *nominal.shape) - nominal
    return np.concatenate([grid, [view(worst.output)[box] - nominal for worst in methods(level).values()]])


def _framing(changes: np.ndarray, region: np.ndarray) -> dict[str, Any]:
    """The end of each frame's colour scale, and where each method's change peaks, for the zoom."""
    peaks = np.array([magnitude(change).max() for change in changes])
    # The points of the map share a scale, so that moving over it shows the change grow.
    peaks[:-3] = peaks[-2] = max(peaks[:-3].max(), peaks[-2])
    spots = [busiest_boxes(region * change, (9, 9))[0] for change in changes[-3:]]
    return {
        "peaks": peaks.tolist(),
        "spots": [[(side.start + side.stop) / 2 for side in spot] for spot in spots],
    }


def _captions(level: Level) -> list[str]:
    snrs = level.manifold.snr_map.flatten().tolist()
    captions = [
        f"Point ({', '.join(f'{g:.2f}' for g in node / level.radius)}) of the map: output SNR {decibels(snr)}"
        for node, snr in zip(_nodes(level), snrs, strict=True)
    ]
    names = ("Worst random sample", "Worst point of the manifold", "Attack")
    for name, worst in zip(names, methods(level).values(), strict=True):
        captions.append(f"{name}: output SNR {decibels(worst.output_snr_db)}, gain {number(worst.gain)}")
    return captions


def _map(level: Level) -> dict[str, Any]:
    """Cells and star in units of the radius, and the colour bar."""
    manifold, colours = level.manifold, snr_colours(level.manifold)
    snrs = manifold.snr_map.flatten().cpu().double().numpy()
    fills = map(to_hex, colours.to_rgba(snrs.clip(*colours.get_clim())))
    return {
        "cells": list(zip((_nodes(level) / level.radius).round(4).tolist(), fills, strict=True)),
        "spacing": 2 / max(len(manifold.axis) - 1, 1),
        "flat": manifold.snr_map.ndim == 1,
        "star": [g / level.radius for g in plane_coordinates(level)],
        "range": colours.get_clim() if np.isfinite(snrs).any() else (np.inf, np.inf),
        "ramp": [to_hex(colour) for colour in colours.cmap(np.linspace(0, 1, 9))],
    }
