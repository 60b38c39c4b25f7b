"""What every page shares: the templates, the embedding of figures and the writing of numbers."""

import base64
import io
import math
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from PIL import Image

from invfold import __version__
from invfold.atomic import PathLike, atomic_path

DPI = 140
LOSSLESS_BYTES = 500_000


def number(value: float) -> str:
    """Three significant digits, at any scale."""
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e6 else f"{value:.3g}"


def decibels(value: float) -> str:
    """An SNR or PSNR with its unit, in ASCII so that any terminal can print it."""
    return f"{value:.1f} dB" if math.isfinite(value) else f"{'-' if value < 0 else ''}infinite"


def setting(value: Any) -> str:
    """A JSON value, as a table shows it."""
    if isinstance(value, list | tuple):
        return ", ".join(map(setting, value))
    return f"{value:g}" if isinstance(value, float) else "given" if value is True else str(value)


def embed_figure(figure: Figure) -> str:
    """A data URL for `<img src>`: SVG for a chart, PNG for pictures, and lossy WebP for heavy ones."""
    file = io.BytesIO()
    if not any(axes.images for axes in figure.axes):
        kind = "svg+xml"
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    else:
        kind = "png"
        figure.savefig(file, format="png", dpi=DPI, pil_kwargs={"compress_level": 3})
        if file.tell() > LOSSLESS_BYTES:
            picture, file, kind = Image.open(file), io.BytesIO(), "webp"
            picture.convert("RGB").save(file, "webp", quality=92, method=2)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


ENVIRONMENT = Environment(
    loader=PackageLoader("invfold.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
ENVIRONMENT.filters.update(number=number, decibels=decibels, setting=setting)
ENVIRONMENT.tests["finite"] = math.isfinite
ENVIRONMENT.globals["version"] = __version__


def render(template: str, **context: Any) -> str:
    """Fill a file of templates/. A page extends base.html, which needs `title`."""
    return ENVIRONMENT.get_template(template).render(context)


def write_html(html: str, path: PathLike, overwrite: bool = False) -> None:
    with atomic_path(path, overwrite) as draft:
        # A title taken from a file name can hold bytes that are not text.
        draft.write_text(html, encoding="utf-8", errors="replace")
