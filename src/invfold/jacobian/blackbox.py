"""The dense Jacobian of a solver that cannot be recorded, by central differences."""

import math
from contextlib import suppress
from itertools import pairwise
from statistics import median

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
# One-sided differences that agree this well have no kink between them that matters.
_USUAL_BEND = 3e-3


def dense_jacobian(problem: Problem, step: float | None = None, at: Tensor | None = None) -> Tensor:
    """J at the perturbation `at` (by default at y), with a step from `best_step`."""
    remedy = "Look at a region of the output, or use sample, which needs no derivative."
    require_memory(8 * problem.size * problem.output_size, problem.device, "A dense Jacobian", remedy)
    step = step or best_step(problem)
    matrix = torch.empty(problem.size, problem.output_size, dtype=torch.float64, device=problem.device)
    bends = [0.0] * problem.size
    for index in range(problem.size):
        matrix[index], bends[index] = _column(problem, index, step, at)
    # A step that crosses a kink, such as a ReLU's or a change of maximum, is shortened while that helps.
    usual = max(_USUAL_BEND, 4 * median(bends))
    for index, bend in enumerate(bends):
        shorter = step
        while bend > usual and (shorter := shorter / 8) > problem.rounding:
            column, new_bend = _column(problem, index, shorter, at)
            if new_bend >= bend or not column.any():
                break
            matrix[index], bend = column, new_bend
    return matrix.T


def _column(problem: Problem, index: int, step: float, at: Tensor | None = None) -> tuple[Tensor, float]:
    """A central difference, and how far its two halves disagree."""
    z = torch.zeros_like(problem.centre)
    at = z.clone() if at is None else at
    # A large entry among small ones needs a step that its own rounding does not swallow.
    entry = abs((problem.centre[index] + at[index]).item())
    z[index] = step * max(problem.scale / math.sqrt(problem.size), entry)
    ahead, behind = (problem.observed(problem.solver_change(at + z)) for z in (z, -z))
    span = (ahead - behind).double()
    return span / (2 * z[index].item()), norm(ahead + behind) / (norm(span) or math.inf)


def best_step(problem: Problem) -> float:
    """The solver's precision is unknown, but where a step suits it, neighbouring steps agree."""
    indices = torch.randperm(problem.size, generator=problem.generator("step"))[:4].tolist()
    trials = {}
    for step in _STEPS:
        with suppress(InvfoldError):
            trials[step] = torch.stack([_column(problem, index, step)[0] for index in indices])
    gaps = {
        small: norm(trials[large] - trials[small]) / norm(trials[small])
        for large, small in pairwise(trials)
        if trials[small].any()
    }
    # Other columns may have kinks that these lack, so of the steps that do well, take the smallest.
    good_enough = max(min(gaps.values(), default=0), torch.finfo(problem.dtype).eps ** 0.5)
    return min((step for step, gap in gaps.items() if gap <= good_enough), default=_STEPS[2])
