"""The smallest singular triplets, by a preconditioned block Davidson iteration on J^T J.

The basis grows by the residuals of the lowest Ritz pairs. A restart keeps the pairs of the step before
as well, which is what makes LOBPCG converge, and far more of the history than LOBPCG does. A block of
k start vectors finds up to k copies of a repeated value, such as the zeros of a null space.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from invfold.errors import ConvergenceError
from invfold.krylov.basis import Basis, Operator, Product, length
from invfold.krylov.dense import dense_matrix
from invfold.limits import require_memory

# J^T J squares the values, so below this fraction of the largest, float64 cannot tell one from zero.
_ZERO = 1e-7
# With a side this short, an iteration would take more products than the whole matrix does.
_SHORT_SIDE, _MOST_ENTRIES = 256, 2**25
# Up to this side, the whole matrix takes over from an iteration that has cost three times as much.
_MODEST_SIDE = 2048
# Steps in which a value gets the chance to converge, before being negligible is enough.
_PATIENCE = 300


class Smallest(NamedTuple):
    """Singular values, ascending, with their right vectors as rows.

    `largest` is the largest singular value met on the way, and those up to `floor` count as zero.
    A residual is |J^T J v - sigma^2 v| over sigma^2, or over `largest`^2 where sigma counts as zero.
    """

    values: Tensor
    right: Tensor
    residuals: Tensor
    largest: float
    floor: float
    products: int


def smallest_triplets(
    operator: Operator,
    k: int,
    generator: torch.Generator,
    max_products: int,
    precondition: Product | None = None,
    negligible: float = 0.0,
    on_product: Callable[[], object] = lambda: None,
) -> Smallest:
    """The `k` smallest values of a float64 operator. One with fewer rows than columns has zeros among them.

    `precondition` approximates the inverse of J^T J plus a small shift. Ill-posed problems have a crowd of
    tiny values that no iteration can separate, so a vector with |J v| <= `negligible` is accepted as it is.

    Raises:
        ConvergenceError: `max_products` did not suffice. It carries the values reached.
    """
    rows, columns = operator.rows, operator.columns
    side, fits = min(rows, columns), rows * columns <= _MOST_ENTRIES
    if side <= (_SHORT_SIDE if fits else 2 * k + 30):
        return _from_matrix(operator, k, generator)
    capacity = 6 * k + 18
    needed = capacity * (2 * columns + rows) * operator.dtype.itemsize
    require_memory(needed, operator.device, f"The {k} smallest singular vectors", "Ask for fewer, or crop.")
    # A start vector has a weight near columns^-1/2 on each direction. A looser test could pass before
    # a lone small value has shown in the residual.
    tol = min(1e-4, 3e-3 / math.sqrt(columns))
    basis, largest = Basis(operator, capacity), 0.0
    directions = [operator.random(generator) for _ in range(k)]
    previous = torch.zeros(0, 0, dtype=torch.float64)
    while True:
        for direction in directions:
            while not basis.extend(direction):
                direction = operator.random(generator)
            on_product()
        squares, coefficients = (part.flip(0) for part in basis.ritz())
        largest = max(largest, squares[-1].item())
        vectors = basis.residuals(squares[:k], coefficients[:k])
        errors = length(vectors).cpu()
        small = negligible / (basis.scale or 1) if basis.products >= min(_PATIENCE * k, max_products) else 0
        floor = max(_ZERO * largest**0.5, small)
        zero = squares[:k] <= floor**2
        unsettled = ~zero & (errors > tol * squares[:k] + _ZERO**2 * largest)
        if not unsettled.any() or basis.products >= max_products:
            residuals = errors / torch.where(zero, largest or 1, squares[:k])
            values, right, _, residuals, _ = basis.triplets(coefficients[:k], residuals)
            levels = (largest**0.5 * basis.scale, floor * basis.scale)
            found = Smallest(values.flip(0), right.flip(0), residuals.flip(0), *levels, basis.products)
            if not unsettled.any():
                return found
            raise ConvergenceError(
                f"The {k} smallest singular values did not converge in {max_products} products (worst "
                f"residual {residuals.max():.1e}, tolerance {tol:.1e}). Give a preconditioner, or raise "
                "max_products.",
                found,
            )
        if fits and side <= _MODEST_SIDE and basis.products >= 3 * side:
            return _from_matrix(operator, k, generator)._replace(products=basis.products + side)
        directions = [vectors[i] / errors[i] for i in unsettled.nonzero()[:, 0].tolist()]
        directions = [*map(precondition, directions)] if precondition else directions
        if basis.size + len(directions) > basis.capacity:
            previous = torch.nn.functional.pad(previous, (0, basis.size - previous.shape[1]))
            kept = torch.linalg.qr(torch.cat([coefficients[: 2 * k + 6], previous]).T).Q.T
            basis.restart(kept)
            coefficients = coefficients @ kept.T
        previous = coefficients[:k]


def _from_matrix(operator: Operator, k: int, generator: torch.Generator) -> Smallest:
    matrix = dense_matrix(operator)
    _, values, right = torch.linalg.svd(matrix, full_matrices=False)
    largest = values[0].item()
    # A thin SVD leaves out the null space of a wide matrix: all that is orthogonal to its rows.
    if missing := min(k, operator.columns - len(values)):
        random = torch.stack([operator.random(generator) for _ in range(missing)])
        null = torch.linalg.qr(torch.cat([right, random]).T).Q.T[-missing:]
        values, right = torch.cat([values, values.new_zeros(missing)]), torch.cat([right, null])
    values, right = values[-k:].flip(0), right[-k:].flip(0)
    matrix, squares = matrix / (largest or 1), (values / (largest or 1)) ** 2
    errors = length(right @ matrix.T @ matrix - squares[:, None] * right)
    residuals = errors / squares.where(squares > _ZERO**2, 1)
    return Smallest(values, right, residuals, largest, _ZERO * largest, min(matrix.shape))
