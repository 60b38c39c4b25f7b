"""The report of any result: a page, its figures, or a view for a notebook."""

from types import ModuleType
from typing import Any

from matplotlib.figure import Figure

from invfold.atomic import PathLike, refuse_existing
from invfold.default_device import cpu_by_default
from invfold.errors import InvfoldError
from invfold.report import audit, uncertainty
from invfold.report.html import write_html
from invfold.report.style import default_style
from invfold.stability.results import Audit
from invfold.uncertainty.results import UncertaintyManifold

# Each module has figures(result), page_html(result, title) and notebook_html(result).
PAGES: dict[type, ModuleType] = {
    Audit: audit,
    UncertaintyManifold: uncertainty,
}


@cpu_by_default()
def write_report(result: Any, path: PathLike, overwrite: bool = False, title: str | None = None) -> None:
    """Write one self-contained HTML page, which needs no network.

    Args:
        result: What `invfold.audit`, `invfold.uncertainty_manifold` or `invfold.load` returned.
        path: The file to write.
        overwrite: Replace the file if it exists.
        title: The page's heading, as plain text.
    """
    refuse_existing(path, overwrite)
    with default_style():
        write_html(_page(result).page_html(result, title), path, overwrite)


@cpu_by_default()
def figures(result: Any) -> dict[str, Figure]:
    """The page's figures by name. Each has `savefig`, and none is registered with pyplot."""
    with default_style():
        return _page(result).figures(result)


@cpu_by_default()
def notebook_html(result: Any) -> str:
    """A fragment of HTML for `_repr_html_`."""
    with default_style():
        return _page(result).notebook_html(result)


def _page(result: Any) -> ModuleType:
    if type(result) not in PAGES:
        kinds = " or ".join(kind.__name__ for kind in PAGES)
        raise InvfoldError(f"A {type(result).__name__} has no report. Give a result of type {kinds}.")
    return PAGES[type(result)]
