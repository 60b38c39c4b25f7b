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


def dense_jacobian(problem: Problem) -> Tensor:
    remedy = "Look at a region of the output, or use sample, which needs no derivative."
    require_memory(8 * problem.size * problem.output_size, problem.device, "A dense Jacobian", remedy)
    step = _best_step(problem)
    matrix = torch.empty(problem.size, problem.output_size, dtype=torch.float64, device=problem.device)
    for index in range(problem.size):
        matrix[index] = _column(problem, index, step)
    return matrix.T


def _column(problem: Problem, index: int, step: float) -> Tensor:
    z = torch.zeros_like(problem.centre)
    # A large entry among small ones needs a step that its own rounding does not swallow.
    z[index] = step * max(problem.scale / math.sqrt(problem.size), abs(problem.centre[index].item()))
    ahead, behind = problem.solver_change(z), problem.solver_change(-z)
    return problem.observed(ahead - behind).double() / (2 * z[index].item())


def _best_step(problem: Problem) -> float:
    """Where rounding and curvature are both small, neighbouring steps agree. The solver's precision is unknown."""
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
    return min(gaps, key=gaps.__getitem__, default=_STEPS[2])
