"""The page that compares solvers over a data set."""

import heapq
from collections import Counter

from invfold.batch.charts import figures, level_labels
from invfold.batch.comparison import Comparison
from invfold.batch.records import Record, worst_first
from invfold.batch.store import Store
from invfold.files.results import load_result
from invfold.report.html import embed_figure, render, write_html
from invfold.report.style import default_style

MAX_ROWS = 500
MAX_ITEM_PAGES = 10


def write_page(comparison: Comparison, store: Store) -> None:
    """Write report.html, and a page for each of the least stable items whose audit was kept."""
    ranked = {
        s: heapq.nsmallest(MAX_ROWS, records, worst_first) for s, records in comparison.finished.items()
    }
    html = render(
        "comparison.html",
        title=f"Stability of {', '.join(comparison.finished)}",
        comparison=comparison,
        figures=_embedded(comparison),
        labels=level_labels(comparison),
        ranked=ranked,
        links={
            (r.solver, r.item): _item_page(r, store) for rs in ranked.values() for r in rs[:MAX_ITEM_PAGES]
        },
        notes=Counter((r.solver, note) for r in comparison.records for note in r.notes).most_common(12),
        max_rows=MAX_ROWS,
    )
    write_html(html, store.folder / "report.html", overwrite=True)


def notebook_html(comparison: Comparison) -> str:
    return render("comparison_notebook.html", comparison=comparison, figures=_embedded(comparison))


def _embedded(comparison: Comparison) -> dict[str, str]:
    with default_style():
        return {name: embed_figure(figure) for name, figure in figures(comparison).items()}


def _item_page(record: Record, store: Store) -> str | None:
    saved, page = store.audit_path(record), store.audit_path(record, ".html")
    if not saved.exists():
        return None
    if not page.exists():
        load_result(saved).report(
            page, overwrite=True, title=f"Stability of {record.solver} on {record.item}"
        )
    return page.relative_to(store.folder).as_posix()
