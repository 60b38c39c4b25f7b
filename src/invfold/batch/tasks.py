"""The work that goes to an executor: picklable, and safe to run twice."""

import math
import threading
import uuid
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from invfold.batch.inputs import Layout
from invfold.batch.items import Items, digest
from invfold.batch.records import INTERRUPTED, Record, record_of
from invfold.batch.solvers import load_solver
from invfold.batch.store import AFRESH, Store
from invfold.errors import InvfoldError, StabilityWarning
from invfold.stability.audit import audit
from invfold.stability.results import Audit

Pair = tuple[str, int]  # A solver's name and an item's index.

# Audits seed the global generators, which an executor's threads share.
_ONE_AT_A_TIME = threading.Lock()


def run_audit(solver: Any, y: Any, layout: Layout, settings: dict[str, Any]) -> Audit:
    arguments = layout.arguments(y, settings)
    arguments["quantity"] = load_solver(settings.get("quantity"), layout.device)
    try:
        return audit(solver, **arguments)
    except InvfoldError as error:
        if not str(error).startswith("The solver raised") or not (hint := layout.hint(arguments["y"])):
            raise
        raise InvfoldError(f"{error}{hint}") from error.__cause__


@dataclass(frozen=True)
class Task:
    """Audit some pairs of a solver and an item, and write each to the store."""

    solvers: dict[str, Any]
    items: Items
    layout: Layout
    settings: dict[str, Any]
    store: Store
    pairs: tuple[Pair, ...] = ()
    # Dask would take an equal task for one that it has already run.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def part(self, pairs: list[Pair]) -> "Task":
        solvers = {name: self.solvers[name] for name, _ in pairs}
        return replace(
            self, solvers=solvers, items=self.items.only({i for _, i in pairs}), pairs=tuple(pairs)
        )

    def __call__(self, on_done: Callable[[], Any] = lambda: None) -> None:
        solvers = self._loaded()
        for name, index in self.pairs:
            blank = Record(name, self.items.names[index], self.items.seed(index), INTERRUPTED)
            if not self.store.is_finished(name, blank.item):
                # Left behind if the solver takes the process down, so that a rerun tries this item last.
                self.store.write(blank)
                try:
                    record, result = self._audit(name, solvers[name], index, self.settings)
                except Exception as error:
                    record, result = replace(blank, error=describe(error)), None
                self.store.write(record, result)
                del result  # Or two audits would be in memory at once.
            on_done()

    def checkpoint(self) -> Any:
        """With this, submitit requeues a job that reaches its time limit."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)

    def changed_solver(self) -> str:
        """Repeat these finished pairs, and describe the first whose result is no longer the same.

        Code and weights can hide anywhere in a callable, so only its behaviour can identify it.
        """
        solvers = self._loaded()
        brief = self.settings | {"count": 2, "starts": 0, "steps": 1, "grid": 3}
        for name, index in self.pairs:
            before = self.store.read(name, self.items.names[index])
            if before is None:
                return f"The workers cannot see {self.store.folder}. Choose a folder that they share."
            now, _ = self._audit(name, solvers[name], index, brief)
            moved = math.dist(now.output_sketch, before.output_sketch) > 1e-3 * math.hypot(
                *before.output_sketch
            )
            tolerance = max(1e-2, 2 * self.settings["tol"])
            if moved or not math.isclose(
                now.singular_values[0], before.singular_values[0], rel_tol=tolerance
            ):
                return (
                    f"The solver {name!r} no longer gives the result in {self.store.folder} for the item "
                    f"{before.item!r}: its code, weights or device have changed. {AFRESH}"
                )
        return ""

    def _loaded(self) -> dict[str, Any]:
        self.layout.check_device()
        with _ONE_AT_A_TIME:
            return {name: load_solver(solver, self.layout.device) for name, solver in self.solvers.items()}

    def _audit(self, name: str, solver: Any, index: int, settings: dict[str, Any]) -> tuple[Record, Audit]:
        with _ONE_AT_A_TIME, warnings.catch_warnings():
            warnings.simplefilter("ignore", StabilityWarning)  # The record has it, as `jumps`.
            y, own = self.items.read(index)
            fingerprint = digest((y, own))
            own |= {"seed": self.items.seed(index), "progress": False}
            result = run_audit(solver, y, self.layout, settings | own)
        return record_of(result, name, self.items.names[index], fingerprint), result


def describe(error: BaseException) -> str:
    """One line. A cluster's error is a whole traceback, whose end says the most."""
    text = " ".join(str(error).split())
    text = text if len(text) <= 1000 else f"{text[:200]} ... {text[-800:]}"
    return text if isinstance(error, InvfoldError) else f"{type(error).__name__}: {text}"
