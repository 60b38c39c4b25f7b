"""The dense Jacobian of a solver that cannot be recorded, by central differences."""

import math
from contextlib import suppress
from itertools import pairwise

import torch
from torch import Tensor

from invfold.errors import InvfoldError
from invfold.jacobian.problem import Problem
from invfold.jacobian.space import norm
from invfold.limits import require_memory

# Two calls of the solver for each real entry of y.
LARGEST_BLACK_BOX = 4096
# Relative to a typical entry of y.
_STEPS = [10 ** (-exponent / 2) for exponent in range(3, 14)]


def dense_jacobian(problem: Problem, step: float | None = None, at: Tensor | None = None) -> Tensor:
    """J at the perturbation `at` (by default at y), with a step from `best_step`."""
    remedy = "Look at a region of the output, or use sample, which needs no derivative."
    require_memory(8 * problem.size * problem.output_size, problem.device, "A dense Jacobian", remedy)
    step = step or best_step(problem)
    matrix = torch.empty(problem.size, problem.output_size, dtype=torch.float64, device=problem.device)
    for index in range(problem.size):
        matrix[index] = _column(problem, index, step, at)
    return matrix.T


def _column(problem: Problem, index: int, step: float, at: Tensor | None = None) -> Tensor:
    z = torch.zeros_like(problem.centre)
    at = z.clone() if at is None else at
    # A large entry among small ones needs a step that its own rounding does not swallow.
    entry = abs((problem.centre[index] + at[index]).item())
    z[index] = step * max(problem.scale / math.sqrt(problem.size), entry)
    ahead, behind = problem.solver_change(at + z), problem.solver_change(at - z)
    return problem.observed(ahead - behind).double() / (2 * z[index].item())


def best_step(problem: Problem) -> float:
    """The solver's precision is unknown, but where a step suits it, neighbouring steps agree."""
    indices = torch.randperm(problem.size, generator=problem.generator("step"))[:4].tolist()
    trials = {}
    for step in _STEPS:
        with suppress(InvfoldError):
            trials[step] = torch.stack([_column(problem, index, step) for index in indices])
    gaps = {
        small: norm(trials[large] - trials[small]) / norm(trials[small])
        for large, small in pairwise(trials)
        if trials[small].any()
    }
    # Other columns may have kinks that these lack, so of the steps that do well, take the smallest.
    good_enough = max(min(gaps.values(), default=0), 1e-8)
    return min((step for step, gap in gaps.items() if gap <= good_enough), default=_STEPS[2])
