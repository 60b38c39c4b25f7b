"""results.csv: a row for each item and solver."""

import csv
import re
from pathlib import Path
from typing import Any

from invfold.atomic import atomic_path
from invfold.batch.charts import level_labels
from invfold.batch.comparison import Comparison
from invfold.batch.records import Record
from invfold.batch.store import VERSION


def write_table(comparison: Comparison, path: Path) -> None:
    labels = [label.replace(" ", "") for label in level_labels(comparison)]
    widest = max(comparison.records, key=lambda record: len(record.singular_values))
    # The byte-order mark is how Excel tells UTF-8.
    with (
        atomic_path(path, overwrite=True) as draft,
        open(draft, "w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file,
    ):
        writer = csv.DictWriter(file, list(_row(widest, labels)))
        writer.writeheader()
        writer.writerows(_row(record, labels) for record in comparison.records)


def _row(record: Record, labels: list[str]) -> dict[str, Any]:
    row: dict[str, Any] = {"item": _text(record.item), "solver": _text(record.solver)}
    row |= {"status": "failed" if record.error else "finished"}
    if not record.error:
        row |= {"amplification_db": record.amplification_db, "psnr_db": record.psnr_db, "jumps": record.jumps}
    for label, level in zip(labels, record.levels, strict=False):
        row |= {f"{name}_at_{label}": value for name, value in level.items()}
    row |= {f"sigma_{rank}": value for rank, value in enumerate(record.singular_values, 1)}
    text = {"notes": _text(" ".join(record.notes)), "error": _text(record.error)}
    return row | {"seed": record.seed} | text | {"format_version": VERSION}


def _text(cell: str) -> str:
    """A spreadsheet would run these as formulas, also after a semicolon where that is its separator."""
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", cell)
