"""Audit several solvers on a whole data set."""

import inspect
import json
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from invfold import __version__
from invfold.atomic import PathLike
from invfold.batch.comparison import Comparison
from invfold.batch.executors import run_tasks
from invfold.batch.importing import Reference
from invfold.batch.inputs import Layout
from invfold.batch.items import Items, Key, digest
from invfold.batch.solvers import load_solver, name_solvers
from invfold.batch.store import AFRESH, Store
from invfold.batch.table import write_table
from invfold.batch.tasks import Pair, Task, describe
from invfold.errors import InvfoldError
from invfold.limits import whole_number
from invfold.stability.audit import audit
from invfold.stability.radii import requested

PER_ITEM = ("mask", "noise_std", "region")


def audit_dataset(
    solvers: Any,
    data: Any,
    out: PathLike,
    *,
    truth: Any = None,
    key: Key = None,
    truth_key: Key = None,
    per_item: Mapping[str, Any] | None = None,
    per_item_keys: Mapping[str, Key] | None = None,
    axis: int | None = None,
    ndim: int | None = None,
    dtype: str | None = None,
    device: str | None = None,
    keep: int = 3,
    executor: Any = None,
    jobs: int = 100,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Comparison:
    """Audit each solver on each item, and write `results.csv` and `report.html` into `out`.

    Called again, it skips what is finished and retries what failed. It refuses to go on if the
    settings, an item's data or a solver's behaviour have changed. An item that fails is recorded,
    the rest go on, and a warning at the end says how many failed.

    Args:
        solvers: One solver, a list, or a dict by name. A string `file.py:name` or `module:name`
            is imported by each worker.
        data: The measurements: a folder, a pattern, a stack in a file, a tensor of shape (n, ...),
            a list, or a `Dataset`.
        out: The run's folder. Workers must be able to reach it.
        truth: The true images, in any of the forms of `data`, in the same order.
        key: The measurement's name in each file, or its key or index in each item of a `Dataset`.
        truth_key: The same for the truth. Without `truth`, it is looked up in `data`.
        per_item: A "mask", "noise_std" or "region" for each item, by that name, each given like `truth`.
        per_item_keys: Their keys, each like `truth_key`.
        axis: Split each file into items along this axis.
        ndim: Add leading axes of length 1 until y has this many; 4 suits deepinv.
        dtype: Convert y to "float32" or "float64". Complex values stay complex.
        device: Move each item there, and any `nn.Module` that was given as a string.
        keep: For each solver, save the whole audits of this many least stable items.
        executor: Anything with `submit(function)` that returns a future: submitit, Dask or
            `concurrent.futures`. By default the work runs in this process.
        jobs: The most tasks to submit to the executor.
        seed: Each item's seed follows from this and the item's name.
        overwrite: Discard the run in `out`, and start afresh.
        progress: Show a progress bar.
        **settings: For `audit`, the same for every item. `mask="nonzero"` perturbs only the
            entries of each y that are not zero. `quantity` may be a string, like a solver.
    """
    keep, jobs = whole_number("keep", keep, 0), whole_number("jobs", jobs, 1)
    if executor is not None and not hasattr(executor, "submit"):
        raise InvfoldError(
            f"The executor, a {type(executor).__name__}, has no submit(). For Dask, give a Client."
        )
    named, layout, settings = name_solvers(solvers), Layout(ndim, dtype, device), _complete(settings)
    own = _per_item(per_item or {}, per_item_keys or {}, settings)
    items = Items(data, key, {"truth": (truth, truth_key)} | own, axis, seed)
    if executor is None:  # A login node may lack the GPU that importing a solver needs.
        layout.check_device()
        named = {name: load_solver(solver, device) for name, solver in named.items()}
        load_solver(settings["quantity"], device)
    store = Store(Path(os.path.abspath(out)), keep)
    fixed = {"seed": seed, "ndim": ndim, "dtype": dtype, "keep": keep, "invfold": __version__}
    fixed |= dict.fromkeys(own, "per item")
    described = json.loads(json.dumps(settings | fixed, default=_as_json))
    store.open(described, overwrite)

    whole = Task(named, items, layout, settings, store)
    pending = _resume(whole, executor)
    store.write_contents(list(named), {item: items.seed(i) for i, item in enumerate(items.names)})
    total = len(named) * len(items.names)
    with tqdm(
        total=total, initial=total - len(pending), unit="audit", disable=None if progress else True
    ) as bar:
        causes = _run(whole, pending, executor, jobs, bar.update)

    unshared = f"Its worker wrote nothing to {store.folder}. Is it shared?"
    comparison = Comparison(store.folder, store.read_all(lambda *pair: causes.get(pair, unshared)), described)
    write_table(comparison, store.folder / "results.csv")
    for name in named:
        store.prune(name)
    comparison.report(store.folder / "report.html", overwrite=True)
    if failures := comparison.failures:
        warnings.warn(
            f"{len(failures)} of {total} audits failed. The first: {failures[0].error}", stacklevel=2
        )
    return comparison


def _complete(settings: dict[str, Any]) -> dict[str, Any]:
    """With `audit`'s defaults filled in, so that spelling one out is no change of settings."""
    parameters = inspect.signature(audit).parameters
    own = ("solver", "y", "truth", "seed", "progress")
    defaults = {name: parameter.default for name, parameter in parameters.items() if name not in own}
    if unknown := sorted(settings.keys() - defaults.keys()):
        raise InvfoldError(f"There is no setting {unknown[0]!r}. Choose among {', '.join(defaults)}.")
    snr_db, radius = requested(settings.get("snr_db"), settings.get("radius"), several=True)
    if isinstance(quantity := settings.get("quantity"), str):
        settings = settings | {"quantity": Reference.parse(quantity)}
    return defaults | settings | {"snr_db": snr_db or None, "radius": radius or None}


def _per_item(
    sources: Mapping[str, Any], keys: Mapping[str, Key], settings: dict[str, Any]
) -> dict[str, tuple[Any, Key]]:
    for name in (*sources, *keys):
        if name not in PER_ITEM:
            raise InvfoldError(f"{name!r} cannot differ between items. Choose among {', '.join(PER_ITEM)}.")
        if settings[name] is not None:
            raise InvfoldError(f"{name} is given both for all items and for each. Give one of the two.")
    return {name: (sources.get(name), keys.get(name)) for name in PER_ITEM if name in {*sources, *keys}}


def _as_json(value: Any) -> Any:
    if isinstance(value, Reference):
        return value.name
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist() if np.prod(value.shape) <= 16 else f"array {digest(value)}"
    return getattr(value, "__qualname__", type(value).__name__) if callable(value) else repr(value)


def _resume(whole: Task, executor: Any) -> list[Pair]:
    """What is left to do, untried pairs first, once sure that the finished ones still hold."""
    untried: list[Pair] = []
    failed: list[Pair] = []
    finished: dict[str, int] = {}
    for index, item in enumerate(whole.items.names):
        fingerprint = None
        for name in whole.solvers:
            record = whole.store.read(name, item)
            if record is None or record.error:
                (untried if record is None else failed).append((name, index))
                continue
            finished.setdefault(name, index)
            fingerprint = fingerprint or digest(whole.items.read(index))
            if record.data_digest != fingerprint:
                raise InvfoldError(
                    f"The item {item!r} has changed since the run in {whole.store.folder}, or its truth, "
                    f"mask, noise level or region has. {AFRESH}"
                )
    # Without a finished item in common, nothing shows that this is the same run.
    unproven: list[Any] = [name for name in whole.solvers if name not in finished] if finished else [None]
    if any(map(whole.store.has_results, unproven)):
        raise InvfoldError(f"{whole.store.folder} holds a run on other items or solvers. {AFRESH}")
    if finished:
        check = whole.part(list(finished.items())).changed_solver
        (outcome,) = [check()] if executor is None else run_tasks(executor, [check], lambda _: None)
        if isinstance(outcome, Exception):
            raise InvfoldError(f"Cannot repeat a finished item, to check the solvers. {describe(outcome)}")
        if outcome:
            raise InvfoldError(outcome)
    return untried + failed


def _run(
    whole: Task, pending: list[Pair], executor: Any, jobs: int, advance: Callable[..., Any]
) -> dict[Pair, str]:
    """Do the pending pairs. Returns, for those of a job that died, why it did."""
    if executor is None:
        replace(whole, pairs=tuple(pending))(advance)
        return {}
    # Neighbours go together, as they tend to share a file.
    shares = np.array_split(np.arange(len(pending)), min(jobs, len(pending))) if pending else []
    tasks = [whole.part([pending[i] for i in share]) for share in shares]
    outcomes = run_tasks(executor, tasks, lambda index: advance(len(tasks[index].pairs))) if tasks else []
    return {
        pair: f"Its job ended early. {describe(outcome)}"
        for task, outcome in zip(tasks, outcomes, strict=True)
        if isinstance(outcome, Exception)
        for pair in task.pairs
    }
