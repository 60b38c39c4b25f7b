"""What every page shares: the templates, the embedding of figures and the writing of numbers."""

import base64
import io
import math
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from invfold import __version__
from invfold.atomic import PathLike, atomic_path

DPI = 140


def number(value: float) -> str:
    """Three significant digits, at any scale."""
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e6 else f"{value:.3g}"


def decibels(value: float) -> str:
    """An SNR or PSNR with its unit, in ASCII so that any terminal can print it."""
    return f"{value:.1f} dB" if math.isfinite(value) else f"{'-' if value < 0 else ''}infinite"


def embed_figure(figure: Figure) -> str:
    """A data URL for `<img src>`: SVG for a chart, and WebP where pictures would make that heavy."""
    file = io.BytesIO()
    if any(axes.images for axes in figure.axes):
        kind = "webp"
        figure.savefig(file, format="webp", dpi=DPI, pil_kwargs={"quality": 93, "method": 2})
    else:
        kind = "svg+xml"
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


ENVIRONMENT = Environment(
    loader=PackageLoader("invfold.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
ENVIRONMENT.filters.update(number=number, decibels=decibels)
ENVIRONMENT.globals["version"] = __version__


def render(template: str, **context: Any) -> str:
    """Fill a file of templates/. A page extends base.html, which needs `title`."""
    return ENVIRONMENT.get_template(template).render(context)


def write_html(html: str, path: PathLike, overwrite: bool = False) -> None:
    with atomic_path(path, overwrite) as draft:
        # A title taken from a file name can hold bytes that are not text.
        draft.write_text(html, encoding="utf-8", errors="replace")
