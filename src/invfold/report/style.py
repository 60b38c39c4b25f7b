"""The look of every figure, which neither depends on matplotlib's global settings nor changes them."""

from contextlib import AbstractContextManager

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

INK, MUTED, RULE = "#1c2430", "#5d6877", "#d9dee5"
BLUE, ORANGE, GREEN, GREY = "#1f5fa8", "#e07b1a", "#2fbf71", "#9aa5b3"
WIDTH = 10.0  # Inches, of a figure that fills the page.


def default_style() -> AbstractContextManager[None]:
    """Set the user's settings aside for a while: with TeX on, for one, the labels would not draw."""
    return matplotlib.style.context("default")


def new_figure(width: float, height: float) -> Figure:
    """A figure that pyplot does not know, so it needs no display and no closing."""
    figure = Figure((width, height), layout="constrained", facecolor="white")
    FigureCanvasAgg(figure)
    return figure


def style_chart(axes: Axes, xlabel: str = "", ylabel: str = "") -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(color=GREY, labelcolor=MUTED, labelsize=9)
    axes.set_xlabel(xlabel, color=INK, fontsize=10)
    axes.set_ylabel(ylabel, color=INK, fontsize=10)


def set_title(axes: Axes, text: str) -> None:
    """Dollar signs stay text, since a title can hold a user's name for something."""
    axes.set_title(text, color=INK, fontsize=10.5, parse_math=False)
