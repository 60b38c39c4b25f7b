"""The largest singular triplets, by thick-restart Lanczos on J^T J.

The basis grows by the residual of a Ritz pair. That spans the same space as the Lanczos recurrence,
and also works after a restart, from warm starts, and after a missed direction has been added.

Where there are quicker, rough products, they do the search. Exact ones then measure the residuals of
what it found, and refine it if need be.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from invfold.errors import ConvergenceError, DerivativeError
from invfold.krylov.basis import Basis, Operator, Triplets, length, residual_scale
from invfold.krylov.dense import dense_triplets
from invfold.krylov.missed import missed_direction
from invfold.limits import require_memory

# Rough products leave residuals of about 1e-3. Far below that, too much of the work would be done twice.
_FINEST_ROUGH_TOL = 5e-4


def largest_triplets(
    operator: Operator,
    k: int,
    tol: float,
    generator: torch.Generator,
    max_products: int,
    on_product: Callable[[], object] = lambda: None,
) -> Triplets:
    """The top `k` triplets, each with |J^T J v - sigma^2 v| <= tol sigma^2.

    Raises:
        ConvergenceError: `max_products` did not suffice. It carries the triplets reached.
        DerivativeError: The operator's precision cannot resolve the `k`-th value to `tol`.
    """
    if min(operator.rows, operator.columns) <= min(2 * k + 30, max_products):
        triplets = dense_triplets(operator, k, tol)
        _require_precision(triplets.values**2, operator.dtype, tol)
        return triplets
    search = _Search(k, tol, generator, max_products, on_product)
    guess = None
    if operator.rough is not None and tol >= _FINEST_ROUGH_TOL:
        # Where the rough products are too rough, the exact ones start afresh.
        with suppress(DerivativeError, ConvergenceError):
            guess = replace(search, tol=tol / 2).run(search.basis(operator.rough), is_rough=True)
    basis = search.basis(operator)
    if guess is None:
        return search.run(basis)
    basis.products = guess.products
    for vector in guess.right:
        basis.extend(vector)
    values = basis.scale * basis.ritz()[0].sqrt()
    return search.run(basis, is_complete=torch.allclose(values, guess.values.cpu(), rtol=2 * tol, atol=0))


@dataclass(frozen=True)
class _Search:
    k: int
    tol: float
    generator: torch.Generator
    max_products: int
    on_product: Callable[[], object]

    def basis(self, operator: Operator) -> Basis:
        capacity = 2 * self.k + 30
        needed = capacity * (2 * operator.columns + operator.rows) * operator.dtype.itemsize
        what, remedy = f"The top {self.k} singular vectors", "Ask for fewer, or audit a crop."
        require_memory(needed, operator.device, what, remedy)
        return Basis(operator, capacity)

    def run(self, basis: Basis, is_rough: bool = False, is_complete: bool = False) -> Triplets:
        """Grow the basis until its top triplets converge. If it `is_complete`, it misses no value."""
        k, tol, operator = self.k, self.tol, basis.operator
        if not basis.size:
            basis.extend(operator.random(self.generator))
        while True:
            self.on_product()
            squares, coefficients = basis.ritz()
            vectors = basis.residuals(squares[:k], coefficients[:k])
            # What lies within the basis is then rounding, which no further product removes.
            errors = length(basis.orthogonalized(vectors) if is_rough else vectors).cpu()
            residuals = errors / residual_scale(squares[:k], squares[0], tol)
            # Below this, a residual is rounding and points nowhere.
            settled = (residuals <= tol) | (errors <= 4 * torch.finfo(operator.dtype).eps * squares[0])
            budget = self.max_products - basis.products
            if not settled.all():
                direction = vectors[(errors * ~settled).argmax()]
            elif basis.size < k:
                direction = operator.random(self.generator)
            else:
                _require_precision(squares[:k], operator.dtype, tol)
                try:
                    levels, steps = _levels(squares[:k], tol), max(budget, 0)
                    missed = None if is_complete else missed_direction(basis, *levels, self.generator, steps)
                except TimeoutError:
                    budget = 0
                else:
                    if missed is None and (residuals <= tol).all():
                        return basis.triplets(coefficients[:k], residuals)
                    direction = vectors[residuals.argmax()] if missed is None else missed
            if budget <= 0:
                raise ConvergenceError(
                    f"The top {k} singular values were not confirmed in {self.max_products} products (worst "
                    f"residual {residuals.max():.1e}, tolerance {tol:.1e}). Raise max_products or tol, or "
                    "lower k.",
                    basis.triplets(coefficients[:k], residuals),
                )
            if basis.size == basis.capacity:
                if not is_rough:
                    _require_progress(basis, vectors[~settled])
                basis.restart(coefficients[: (k + basis.capacity) // 2])
            while not basis.extend(direction):
                direction = operator.random(self.generator)


def _levels(squares: Tensor, tol: float) -> tuple[float, float]:
    """Above the first, a missed value changes the answer. The second is the lowest that it could copy."""
    floor = (squares[-1] + 2 * tol * residual_scale(squares[-1], squares[0], tol)).item()
    above = squares[squares > floor * (1 + tol)]
    # With nothing to copy, what is left to rule out is a lone large value that the start vector missed.
    return floor, above[-1].item() * (1 - tol) if len(above) else 1.1 * floor


def _require_progress(basis: Basis, residuals: Tensor) -> None:
    """Where large gains cancel, products are noisier than their type. No vector removes what that leaves."""
    stuck = length(basis.orthogonalized(residuals)) < 0.1 * length(residuals)
    if basis.operator.dtype != torch.float64 and stuck.any():
        raise DerivativeError("Rounding in float32 keeps the singular values from converging")


def _require_precision(squares: Tensor, dtype: torch.dtype, tol: float) -> None:
    if dtype != torch.float64 and squares[-1] * tol < 4 * torch.finfo(dtype).eps * squares[0]:
        raise DerivativeError(
            f"Float32 cannot resolve singular value {len(squares)} to a tolerance of {tol:g}"
        )
