"""Draw one view, (height, width, channels), on one pair of axes."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, ListedColormap
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle

from invfold.report.style import BLUE, GREEN, INK, MUTED, ORANGE, RULE, style_chart
from invfold.report.views import Box, value_range, visible, visible_change

BOX_COLOURS = (ORANGE, GREEN)
SIGNED = colormaps["RdBu_r"]
UNSIGNED = ListedColormap(SIGNED(np.linspace(0.5, 1, 128)))
LONGEST_ASPECT = 3  # A picture longer than this for its width is stretched, to stay legible.
MAX_POINTS = 4000


def draw_values(
    axes: Axes, array: np.ndarray, limits: tuple[float, float] | None = None, box: Box | None = None
) -> None:
    """A reconstruction or a measurement; only its `box`, if one is given."""
    low, high = limits or value_range(array)
    shown = visible(array)
    if shown.ndim == 3:
        shown, low, high = np.clip((shown - low) / (high - low), 0, 1), 0, 1
    _draw(axes, shown, colormaps["gray"], (low, high), BLUE, box)


def draw_change(axes: Axes, change: np.ndarray, peak: float) -> AxesImage | None:
    """A difference of two views, on a scale that ends at `peak`. Returns what a colour bar needs."""
    signed, peak = change.shape[-1] == 1, peak or 1.0
    limits = (-peak if signed else 0, peak)
    picture = _draw(axes, visible_change(change), SIGNED if signed else UNSIGNED, limits, ORANGE)
    if axes.lines:
        axes.set_ylim(1.05 * limits[0], 1.05 * peak)
    return picture


def draw_heat(axes: Axes, heat: np.ndarray) -> AxesImage | None:
    """Sizes (height, width), from zero up."""
    return _draw(axes, heat, colormaps["inferno"], (0, heat.max() or 1.0), ORANGE)


def mark_boxes(axes: Axes, boxes: Sequence[Box]) -> None:
    for (rows, columns), colour in zip(boxes, BOX_COLOURS, strict=False):
        if axes.images:
            corner = (columns.start - 0.5, rows.start - 0.5)
            width, height = columns.stop - columns.start, rows.stop - rows.start
            axes.add_patch(Rectangle(corner, width, height, fill=False, edgecolor=colour, linewidth=1.3))
        else:
            axes.axvspan(columns.start, columns.stop - 1, color=colour, alpha=0.15, linewidth=0)


def frame(axes: Axes, colour: str, width: float = 2) -> None:
    for spine in axes.spines.values():
        spine.set(visible=True, color=colour, linewidth=width)


def add_colour_bar(axes: Axes, picture: ScalarMappable | None, label: str = "") -> None:
    """Beside `axes`, and exactly as tall. Signals and numbers have no picture and get no bar."""
    if picture is not None:
        bar = axes.figure.colorbar(picture, cax=axes.inset_axes((1.03, 0, 0.045, 1)), format="%.3g")
        bar.set_label(label, color=INK, fontsize=9)
        bar.ax.tick_params(color=MUTED, labelcolor=MUTED, labelsize=8.5)
        bar.ax.spines[:].set_visible(False)


def panel_aspect(size: tuple[int, int]) -> float:
    """Height over width of the panel for a view of this size."""
    if size[0] == 1:
        return 0.25 if size[1] == 1 else 0.6
    return float(np.clip(size[0] / size[1], 1 / LONGEST_ASPECT, LONGEST_ASPECT))


def _draw(
    axes: Axes,
    shown: np.ndarray,
    colours: Colormap,
    limits: tuple[float, float],
    line: str,
    box: Box | None = None,
) -> AxesImage | None:
    if shown.size == 1:
        axes.text(0.5, 0.5, f"{shown.item():.6g}", ha="center", va="center", fontsize=17, color=INK)
        axes.set_axis_off()
        return None
    is_signal, start = len(shown) == 1, box[1].start if box else 0
    shown = shown[box] if box else shown
    if is_signal:
        positions = _extremes(shown[0])
        axes.plot(start + positions, shown[0, positions], ".-" if shown.size < 40 else "-", color=line, lw=1)
        style_chart(axes)
        axes.locator_params("x", integer=True, nbins=4)
        return None
    # Single pixels are what a reader looks for, so smooth only where they outnumber the screen's.
    smoothing = "nearest" if max(shown.shape) <= 400 else "antialiased"
    picture = axes.imshow(
        shown, colours, vmin=limits[0], vmax=limits[1], interpolation=smoothing, aspect="auto", origin="upper"
    )
    axes.set(xticks=[], yticks=[], box_aspect=panel_aspect(shown.shape[:2]))
    frame(axes, RULE, 0.8)
    return picture


def _extremes(signal: np.ndarray) -> np.ndarray:
    """Positions enough to draw a signal: of a long one, the lowest and highest in each stretch."""
    if len(signal) <= MAX_POINTS:
        return np.arange(len(signal))
    stretches = np.array_split(np.arange(len(signal)), MAX_POINTS // 2)
    return np.unique([(part[signal[part].argmin()], part[signal[part].argmax()]) for part in stretches])
