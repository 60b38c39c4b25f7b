"""What a run over a data set found."""

import math
import textwrap
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from invfold.atomic import PathLike
from invfold.batch.records import Record
from invfold.batch.store import Store, read_settings
from invfold.report.html import decibels


class Standing(NamedTuple):
    """One solver's figures. Medians and wins cover the items that every working solver finished."""

    solver: str
    finished: int
    failed: int
    jumps: int
    median_db: float
    worst_db: float
    wins: int
    psnr_db: float | None


@dataclass(frozen=True, eq=False)
class Comparison:
    """The results of `audit_dataset`. `print` gives a short table, and a notebook shows the charts.

    Attributes:
        folder: The run's folder, which holds results.csv and report.html.
        records: One for each item and solver, in the data's order.
        settings: The run's settings, as JSON values.
    """

    folder: Path
    records: tuple[Record, ...] = field(repr=False)
    settings: dict[str, Any] = field(repr=False)

    @classmethod
    def load(cls, folder: PathLike) -> "Comparison":
        """Read a run's folder, without its solvers or data. What is not finished counts as failed."""
        path = Path(folder).absolute()
        settings = read_settings(path)
        return cls(path, Store(path, settings["keep"]).read_all(lambda *_: "Not finished yet."), settings)

    @property
    def failures(self) -> list[Record]:
        """The records that have an error instead of a result."""
        return [record for record in self.records if record.error]

    @cached_property
    def finished(self) -> dict[str, list[Record]]:
        """The records that have a result, by solver."""
        groups: dict[str, list[Record]] = {record.solver: [] for record in self.records}
        for record in self.records:
            if not record.error:
                groups[record.solver].append(record)
        return groups

    @cached_property
    def shared(self) -> dict[str, list[Record]]:
        """The same, on common items only: a solver must not gain by failing on the hard ones."""
        working = {solver: records for solver, records in self.finished.items() if records}
        names = [{record.item for record in records} for records in working.values()]
        common = set.intersection(*names) if names else set()
        return {s: [r for r in records if r.item in common] for s, records in working.items() if common}

    @cached_property
    def standings(self) -> list[Standing]:
        """One for each solver that has a result on the common items, the least amplifying first."""
        rows = zip(*([r.amplification_db for r in records] for records in self.shared.values()), strict=True)
        winners = [row.index(min(row)) for row in rows if row.count(min(row)) == 1]
        standings = []
        for place, (solver, records) in enumerate(self.shared.items()):
            own, accuracy = self.finished[solver], [r.psnr_db for r in records if r.psnr_db is not None]
            standings.append(
                Standing(
                    solver,
                    finished=len(own),
                    failed=len(self.records) // len(self.finished) - len(own),
                    jumps=sum(record.jumps for record in own),
                    median_db=median(record.amplification_db for record in records),
                    worst_db=max(record.amplification_db for record in own),
                    wins=winners.count(place),
                    psnr_db=median(accuracy) if accuracy else None,
                )
            )
        return sorted(standings, key=lambda standing: standing.median_db)

    @property
    def finding(self) -> str:
        """The result in a few plain sentences."""
        failing = " and ".join(dict.fromkeys(record.solver for record in self.failures))
        failed = f"{len(self.failures)} of {len(self.records)} audits failed, in {failing}."
        if not self.standings:
            return f"{failed} No item is left to compare on."
        best, *others = self.standings
        count = len(self.shared[best.solver])
        scope = f"On {count:,} item{'s' * (count > 1)}"
        if others and others[0].median_db - best.median_db >= 0.05:
            against = " and ".join(f"{decibels(s.median_db)} for {s.solver}" for s in others)
            text = (
                f"{scope}, {best.solver} is the least unstable: the worst perturbation found "
                f"grows by a median of {decibels(best.median_db)}, against {against}."
            )
        else:
            alike = " and ".join(s.solver for s in self.standings if not s.median_db - best.median_db >= 0.05)
            growth = decibels(best.median_db)
            text = f"{scope}, the worst perturbation found grows by a median of {growth} in {alike}."
        worst = max(self.standings, key=lambda standing: standing.worst_db)
        if count > 1:
            text += f" The worst case of all is {decibels(worst.worst_db)}, in {worst.solver}."
        if best.psnr_db is None:
            text += " Accuracy is unknown, and a solver that ignores its data looks stable."
        elif others:
            sharpest = max(self.standings, key=lambda s: -math.inf if s.psnr_db is None else s.psnr_db)
            text += f" The highest median PSNR is {decibels(sharpest.psnr_db or 0)}, from {sharpest.solver}."
        else:
            text += f" The median PSNR is {decibels(best.psnr_db)}."
        if jumping := [standing.solver for standing in self.standings if standing.jumps]:
            text += f" The output jumps on some items in {' and '.join(jumping)}."
        return f"{text} {failed}" if self.failures else text

    def report(self, path: PathLike, overwrite: bool = False, title: str | None = None) -> None:
        """Write the HTML page. It links to the pages of the kept audits, in the run's folder."""
        from invfold.batch.page import write_page

        write_page(self, Path(path), overwrite, title)

    def figures(self) -> dict[str, Any]:
        """The page's charts by name, as matplotlib figures."""
        from invfold.batch.charts import figures

        return figures(self)

    def __str__(self) -> str:
        rows = [("Solver", "Finished", "Failed", "Median", "Worst", "PSNR")]
        for s in self.standings:
            psnr = "-" if s.psnr_db is None else decibels(s.psnr_db)
            rows.append(
                (s.solver, str(s.finished), str(s.failed), decibels(s.median_db), decibels(s.worst_db), psnr)
            )
        width = max(len(row[0]) for row in rows)
        table = [row[0].ljust(width) + "".join(cell.rjust(10) for cell in row[1:]) for row in rows]
        heading = ["", "Amplification: input SNR minus output SNR under attack (higher is less stable)"]
        return "\n".join([textwrap.fill(self.finding, 88), *(heading + table if self.standings else [])])

    def _repr_html_(self) -> str:
        from invfold.batch.page import notebook_html

        return notebook_html(self)
