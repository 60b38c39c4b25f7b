"""For a model with few parameters: the range of each, and the combinations that cannot be identified."""

import math
from typing import Any

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from invfold.jacobian.problem import Problem
from invfold.uncertainty.results import Parameter

MOST_PARAMETERS = 64
# A column this small beside the largest is the rounding left by terms that cancel.
_CANCELLED = 1e-14


def describe_parameters(
    problem: Problem, jacobian: Tensor, precision: float, points: Tensor, radius: float
) -> tuple[tuple[Parameter, ...], list[dict[str, float]]]:
    """`points` are flat signals, and `precision` is the relative error of `jacobian`."""
    names, estimates = _names(problem), problem.domain.flatten(problem.solver.parts).tolist()
    # With columns of equal length, the rank does not depend on the parameters' units.
    matrix = jacobian.cpu().numpy()
    lengths = np.linalg.norm(matrix, axis=0)
    alive = lengths > _CANCELLED * lengths.max()
    lengths = np.where(alive, lengths, 1)
    triangle = np.linalg.qr(matrix * alive / lengths, mode="r")
    _, values, right = np.linalg.svd(triangle)
    rank = int((values > precision * values[0]).sum())
    units = problem.perturbation(torch.ones_like(problem.centre)).cpu().numpy() / lengths

    null = _sparse(right[rank:], precision * values[0] / values[rank - 1] if rank else 0) * units
    errors = radius * units * np.linalg.norm(right[:rank] / values[:rank, None], axis=0)
    errors[null.any(axis=0)] = math.inf
    columns = (names, estimates, points.amin(0).tolist(), points.amax(0).tolist(), errors.tolist())
    combinations = [
        {names[i]: float(row[i] / row[row != 0][0]) for i in row.nonzero()[0]}
        for row in sorted(null, key=lambda row: tuple(row == 0))
    ]
    return tuple(Parameter(*entry) for entry in zip(*columns, strict=True)), combinations


def _sparse(null: np.ndarray, noise: float) -> np.ndarray:
    """The echelon basis of the rows' span, in which unrelated combinations come apart."""
    if not len(null):
        return null
    pivots = scipy.linalg.qr(null, mode="r", pivoting=True)[1][: len(null)]
    rows = np.linalg.solve(null[:, pivots], null)
    return np.where(np.abs(rows) > min(noise, 1e-2), rows, 0)


def _names(problem: Problem) -> list[str]:
    names: list[str] = []
    space = problem.domain
    for path, shape, dtype in zip(_paths(space.structure), space.shapes, space.dtypes, strict=True):
        head, *rest = path if path and isinstance(path[0], str) else ("x", *path)
        stem = head + "".join(f"[{key!r}]" for key in rest)
        for index in np.ndindex(*shape):
            name = stem + (str(list(index)) if math.prod(shape) > 1 else "")
            names += [f"{name}.real", f"{name}.imag"] if dtype.is_complex else [name]
    return names


def _paths(tree: Any) -> list[tuple[Any, ...]]:
    if isinstance(tree, dict | tuple | list):
        branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
        return [(key, *path) for key, branch in branches for path in _paths(branch)]
    return [] if tree is None else [()]
