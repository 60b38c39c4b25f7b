"""The solvers of a run, by name."""

from collections.abc import Mapping
from typing import Any

import torch

from invfold.batch.importing import Reference
from invfold.errors import InvfoldError


def name_solvers(solvers: Any) -> dict[str, Any]:
    """Callables and references by name, from one solver, a list or a dict. Imports nothing."""
    if isinstance(solvers, Mapping):
        names, given = [str(name) for name in solvers], list(solvers.values())
    else:
        given = list(solvers) if isinstance(solvers, list | tuple) else [solvers]
        names = [_own_name(solver) for solver in given]
        if len(set(names)) < len(names):
            names = [s if isinstance(s, str) else name for s, name in zip(given, names, strict=True)]
    if not names or len(set(names)) < len(names):
        raise InvfoldError(
            f"Got the solvers {names}. Give one or more with different names, as a dict if need be."
        )
    parsed = [Reference.parse(s) if isinstance(s, str) else _checked(s, "A solver") for s in given]
    return dict(zip(names, parsed, strict=True))


def load_solver(solver: Any, device: str | None) -> Any:
    """The callable. A module that invfold itself imported moves to `device`; the caller's stays put."""
    if not isinstance(solver, Reference):
        return solver
    loaded = _checked(solver.load(), f"{solver.module}:{solver.name}")
    return loaded.to(device) if device and isinstance(loaded, torch.nn.Module) else loaded


def _own_name(solver: Any) -> str:
    if isinstance(solver, str):
        return solver.rsplit(":", 1)[-1]
    return getattr(solver, "__name__", type(solver).__name__).replace("<lambda>", "solver")


def _checked(solver: Any, label: str) -> Any:
    if isinstance(solver, type) or not callable(solver):
        kind = "a class" if isinstance(solver, type) else f"of type {type(solver).__name__}"
        raise InvfoldError(f"{label} is {kind}. Give a function or a model that takes y and returns x.")
    return solver
