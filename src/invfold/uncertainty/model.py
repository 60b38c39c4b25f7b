"""The forward model around the estimate, and the Gauss-Newton corrector.

A signal is a flat float64 offset z from the estimate, as in `Problem`.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from invfold.errors import InvfoldError
from invfold.jacobian.blackbox import best_step, dense_jacobian
from invfold.jacobian.problem import Problem
from invfold.jacobian.products import as_operator
from invfold.jacobian.replay import Replay
from invfold.jacobian.space import is_inexact, norm
from invfold.krylov.basis import Operator, Product
from invfold.krylov.dense import dense_matrix
from invfold.uncertainty.least_squares import by_conjugate_gradients, by_svd
from invfold.uncertainty.preconditioning import Preconditioner

# With a side this short, the whole Jacobian costs less than conjugate gradients do.
_SHORT_SIDE = 64
_MOST_STEPS, _MOST_FAILURES = 30, 4


class Fit(NamedTuple):
    """The best signal found, its misfit, and the misfit of the guess. Infinite where the model fails."""

    z: Tensor
    misfit: float
    guess_misfit: float


class _Local(NamedTuple):
    """Phi(x + z) - Phi(x), the product with the Jacobian at z, and a solver of (residual, fixed, damping)."""

    change: Tensor
    forward: Product
    solve: Callable[[Tensor, Tensor, float], tuple[Tensor, float]]


def epsilon_of(problem: Problem) -> float:
    """The relative rounding of the coarsest type that the model takes or returns."""
    dtypes = filter(is_inexact, (*problem.domain.dtypes, *problem.codomain.dtypes))
    return max(torch.finfo(dtype).eps for dtype in dtypes)


class Model:
    """`recorded` says whether the record gives the Jacobian. If not, finite differences do."""

    def __init__(self, replay: Replay, recorded: bool, radius: float, preconditioner: Preconditioner) -> None:
        self.replay, self.problem, self.radius = replay, replay.problem, radius
        self._preconditioner, self._was_hard = preconditioner, True
        self._precondition: Product | None = None
        self._difference_step = None if recorded else best_step(self.problem)
        self._dense = not recorded or min(self.problem.size, self.problem.output_size) <= _SHORT_SIDE
        rounding = epsilon_of(self.problem) * self.problem.output_norm
        # A gain in misfit below this is not worth another step.
        self._accuracy = max(radius * (1e-7 if self._dense else 2e-4), rounding / 2)
        # A misfit below this counts as none. Iterations would grind for long to lower it further.
        self._target = max(self._accuracy, 0 if self._dense else 1e-2 * radius)

    def correct(self, guess: Tensor, fixed: Tensor) -> Fit:
        """Minimise the misfit from `guess`, without moving along the rows of `fixed`."""
        z = guess
        misfit, local = self._try(z)
        guess_misfit, failures = misfit, 0
        for _ in range(_MOST_STEPS):
            if local is None or misfit <= self._target or failures > _MOST_FAILURES:
                break
            # Damping in proportion to the misfit keeps convergence quadratic towards an exact solution,
            # and keeps a step along a null direction about as short as z.
            damping = 0.3 * 8**failures * misfit / (norm(guess) or self.problem.scale)
            step, promised = local.solve(local.change, fixed, damping)
            enough = max(self._accuracy, 1e-6 * misfit)
            if self._dense and misfit - promised <= enough:
                break
            reached, there = self._try(z + step)
            settled = not failures and abs(reached - promised) <= enough and reached > misfit / 2
            if reached < misfit:
                z, misfit, local, failures = z + step, reached, there, max(failures - 1, 0)
            else:
                failures += 1
            if settled and not self._dense:
                break
        return Fit(z, misfit, guess_misfit)

    def tangent(self, z: Tensor, guess: Tensor, fixed: Tensor, reach: float) -> tuple[Tensor, float]:
        """The unit direction t of least |J t| that agrees with `guess` along `fixed`, and that |J t|.

        It is accurate enough to predict a point at the distance `reach`.
        """
        local = self._at(z)
        residual = local.forward(guess) * reach
        step, misfit = torch.zeros_like(guess), norm(residual)
        if misfit > self._target:
            step, misfit = local.solve(residual, fixed, 0.1 * self.radius / reach)
        tangent = guess * reach + step
        return tangent / norm(tangent), misfit / norm(tangent)

    def crosses_a_ridge(self, start: Tensor, guess: Tensor, found: Tensor) -> bool:
        """Whether the correction from `guess` to `found` acts otherwise than it would at `start`.

        A step over a pole, as from one branch of a hyperbola to the other, looks smooth in every other way.
        """
        actual = (self.replay.change(found) - self.replay.change(guess)).double()
        expected = self._at(start).forward(found - guess)
        return (actual @ expected).item() < 0.5 * norm(actual) * norm(expected)

    def _try(self, z: Tensor) -> tuple[float, _Local | None]:
        try:
            local = self._at(z)
        except InvfoldError:  # z is outside the model's domain.
            return math.inf, None
        return norm(local.change), local

    def _at(self, z: Tensor) -> _Local:
        problem = self.problem
        if self._difference_step is not None:
            change = problem.solver_change(z)
            return _dense_local(change.to(z), partial(dense_jacobian, problem, self._difference_step, z))
        change, products = self.replay.linearize(z)
        jacobian = as_operator(problem, products)
        if self._dense:
            return _dense_local(change.to(z), partial(dense_matrix, jacobian))
        return _Local(change, lambda v: jacobian.forward(v).double(), partial(self._iterate, jacobian))

    def _iterate(
        self, jacobian: Operator, residual: Tensor, fixed: Tensor, damping: float
    ) -> tuple[Tensor, float]:
        # While the guesses need next to no correction, a new preconditioner would cost more than it saves.
        if self._was_hard:
            self._precondition = self._preconditioner(jacobian, damping)
        step, misfit = by_conjugate_gradients(
            jacobian, residual, fixed, damping, self._accuracy, self._target / 2, self._precondition
        )
        self._was_hard = norm(residual) - misfit > 10 * self._accuracy
        return step, misfit


def _dense_local(change: Tensor, build: Callable[[], Tensor]) -> _Local:
    @cache
    def matrix() -> Tensor | None:
        try:
            return build()
        except InvfoldError:  # On the edge of the domain, a point has a value but no slope.
            return None

    def forward(v: Tensor) -> Tensor:
        return torch.zeros_like(change) if (found := matrix()) is None else found @ v

    def solve(residual: Tensor, fixed: Tensor, damping: float) -> tuple[Tensor, float]:
        if (found := matrix()) is None:
            return torch.zeros_like(fixed[0]), norm(residual)
        return by_svd(found, residual, fixed, damping)

    return _Local(change, forward, solve)
