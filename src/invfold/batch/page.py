"""The page that compares solvers over a data set."""

import heapq
import os
from collections import Counter
from pathlib import Path
from urllib.parse import quote

from invfold.atomic import refuse_existing
from invfold.batch.charts import figures, level_labels
from invfold.batch.comparison import Comparison
from invfold.batch.records import Record, worst_first
from invfold.batch.store import Store
from invfold.files.results import load_result
from invfold.report.html import embed_figure, render, write_html
from invfold.report.style import default_style

MAX_ROWS = 500
MAX_ITEM_PAGES = 10


def write_page(comparison: Comparison, path: Path, overwrite: bool, title: str | None) -> None:
    """Write the page, and one for each of the least stable items whose audit was kept."""
    refuse_existing(path, overwrite)
    store = Store(comparison.folder, comparison.settings["keep"])
    ranked = {
        s: heapq.nsmallest(MAX_ROWS, records, worst_first) for s, records in comparison.finished.items()
    }
    html = render(
        "comparison.html",
        title=title or f"Stability of {', '.join(comparison.finished)}",
        comparison=comparison,
        figures=_embedded(comparison),
        labels=level_labels(comparison),
        ranked=ranked,
        links={
            (r.solver, r.item): _item_page(r, store, path.parent)
            for rs in ranked.values()
            for r in rs[:MAX_ITEM_PAGES]
        },
        notes=Counter((r.solver, note) for r in comparison.records for note in r.notes).most_common(12),
        max_rows=MAX_ROWS,
    )
    write_html(html, path, overwrite)


def notebook_html(comparison: Comparison) -> str:
    return render("comparison_notebook.html", comparison=comparison, figures=_embedded(comparison))


def _embedded(comparison: Comparison) -> dict[str, str]:
    with default_style():
        return {name: embed_figure(figure) for name, figure in figures(comparison).items()}


def _item_page(record: Record, store: Store, linked_from: Path) -> str | None:
    saved, page = store.audit_path(record), store.audit_path(record, ".html")
    if not saved.exists():
        return None
    if not page.exists():
        load_result(saved).report(
            page, overwrite=True, title=f"Stability of {record.solver} on {record.item}"
        )
    return quote(os.fsencode(Path(os.path.relpath(page, linked_from)).as_posix()))
