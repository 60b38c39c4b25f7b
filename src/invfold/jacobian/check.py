"""Hold Jacobian products against finite differences, and against each other."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor

from invfold.errors import InvfoldError
from invfold.jacobian.space import norm

# Steps relative to |y|, likeliest first. Large ones cross ReLUs' kinks; small ones drown in rounding.
SINGLE_STEPS = (1e-4, 1e-5, 1e-3)
DOUBLE_STEPS = (1e-7, 1e-10, 1e-5)
# One-sided differences of a sound solver differ by less than this. At a kink, such as |x| at 0, they do not.
_LARGEST_ASYMMETRY = 0.25


@dataclass(frozen=True)
class Check:
    """The evidence that a Jacobian is right.

    Attributes:
        method: Where products come from: "record", or "finite differences" for a black box.
        error: Relative difference between J v and a finite difference, in the worst direction tried.
        step: The step of that finite difference, relative to |y|.
        adjoint_error: Relative mismatch between <J v, u> and <v, J^T u>.
        notes: Sentences on what a reader should know: noise held fixed, state reset, train mode.
    """

    method: str
    error: float
    step: float
    adjoint_error: float
    notes: tuple[str, ...] = ()


def relative_error(one: Tensor, other: Tensor) -> float:
    gap, size = norm(one - other), max(norm(one), norm(other))
    return math.inf if not math.isfinite(gap) else gap / size if size else 0.0


def difference_errors(
    slope: Callable[[float], Tensor], product: Tensor, steps: Iterable[float]
) -> Iterator[tuple[float, float]]:
    """Yield (error, step), cheapest evidence first. `slope` is the difference quotient at a signed step."""
    for step in steps:
        try:
            ahead = slope(step)
            yield relative_error(ahead, product), step
            behind = slope(-step)
        except InvfoldError:  # This step left the solver's domain; a smaller one may not.
            continue
        if relative_error(ahead, behind) <= _LARGEST_ASYMMETRY:
            yield relative_error((ahead + behind) / 2, product), step
        yield relative_error(behind, product), step


def first_within(errors: Iterable[tuple[float, float]], tolerance: float) -> tuple[float, float]:
    """The first (error, step) that passes, or else the best."""
    best = (math.inf, math.nan)
    for candidate in errors:
        best = min(best, candidate, key=lambda pair: pair[0])
        if best[0] <= tolerance:
            break
    return best


def adjoint_error(v: Tensor, forward: Tensor, u: Tensor, backward: Tensor) -> float:
    """For forward = J v and backward = J^T u. Sharpest when u is not orthogonal to J v."""
    left, right = (forward.double() @ u.double()).item(), (v.double() @ backward.double()).item()
    size = max(norm(forward) * norm(u), abs(right))
    return math.inf if not math.isfinite(left - right) else abs(left - right) / size if size else 0.0
