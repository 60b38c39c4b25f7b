"""`invfold report`: rebuild the page of a saved result."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from invfold.atomic import refuse_existing
from invfold.errors import InvfoldError


def report(
    result: Annotated[
        Path, Argument(help="A saved result, such as audit.h5, or the folder of a run on a data set.")
    ],
    out: Annotated[
        Path | None, Option(help="The page, or a folder for report.html. By default, the result's folder.")
    ] = None,
    title: Annotated[str | None, Option(help="The page's heading.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the page if it exists.")] = False,
) -> None:
    """Write the HTML page of a saved result, without running the solver."""
    page = out or (result if result.is_dir() else result.parent)
    if page.is_dir() or not page.suffix:
        page = page / "report.html"
    if page.suffix.lower() not in (".html", ".htm"):
        raise InvfoldError(f"{page} is no name for a page. End it with .html, or give a folder.")
    refuse_existing(page, overwrite)

    from invfold.batch.comparison import Comparison
    from invfold.files.loading import load
    from invfold.report.page import write_report

    if result.is_dir() and not (result / "audit.h5").exists():
        Comparison.load(result).report(page, overwrite, title)
    else:
        write_report(load(result / "audit.h5" if result.is_dir() else result), page, overwrite, title)
    print(f"Open {page}")
