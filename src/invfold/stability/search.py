"""Searches for a worst perturbation run on the replay, and the user's solver has the last word."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from torch import Tensor

from invfold.jacobian.problem import Problem
from invfold.jacobian.replay import Replay
from invfold.jacobian.space import norm
from invfold.stability.radii import decibels
from invfold.stability.results import Perturbation

T = TypeVar("T")


class Found(NamedTuple):
    """A perturbation in flat coordinates, and as users see it."""

    z: Tensor
    result: Perturbation


def size_of(problem: Problem, change: Tensor) -> float:
    return norm(problem.observed(change))


def into_ball(z: Tensor, radius: float) -> Tensor:
    return z * (radius / max(norm(z), radius))


def confirmed(replay: Replay, search: Callable[[], tuple[Tensor, T]]) -> tuple[Found, T]:
    """Run `search`, and put its perturbation to the user's solver. If the replay misled it, run it again."""
    problem = replay.problem
    while True:
        z, extras = search()
        outputs = problem.solver(problem.solver_input(z))
        change = problem.difference(outputs, problem.output)
        if replay.confirm(z, change):
            break
    parts = problem.domain.split(problem.perturbation(z))
    radius, size = norm(z), size_of(problem, change)
    result = Perturbation(
        delta=problem.domain.assemble(
            [p.to(y, copy=True) for p, y in zip(parts, problem.solver.parts, strict=True)]
        ),
        output=problem.codomain.assemble(outputs),
        radius=radius,
        change=size,
        input_snr_db=decibels(problem.y_norm, radius),
        output_snr_db=decibels(problem.output_norm, size),
        notes=problem.solver.notes,
    )
    return Found(z, result), extras
