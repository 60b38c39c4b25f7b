"""Look for singular values that a converged Krylov basis has missed.

One start vector finds one copy of a repeated value, however long it runs. So run Lanczos again, from a
fresh vector and outside the basis. Its polynomials p_j bound the weight that the vector can have on an
eigenvalue at or above a level L by 1 / sum p_j(L)^2. Once that is far below the weight that a random
vector has on every direction, no such eigenvalue exists.
"""

import math
from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from invfold.krylov.basis import Basis, length


def _lanczos(basis: Basis, start: Tensor) -> Iterator[tuple[Tensor, float, float]]:
    """Yield each vector with its diagonal and next off-diagonal entry. Only two vectors are stored."""
    operator, scale = basis.operator, basis.scale or 1
    previous, current, coupling = torch.zeros_like(start), start / length(start), 0.0
    while True:
        image = operator.backward(operator.forward(current) / scale) / scale
        basis.products += 1
        diagonal = (image @ current).item()
        following = basis.orthogonalized(image - diagonal * current - coupling * previous)
        coupling = length(following).item()
        yield current, diagonal, coupling
        previous, current = current, following / coupling


def missed_direction(
    basis: Basis, floor: float, level: float, generator: torch.Generator, most_steps: int
) -> Tensor | None:
    """A direction outside the basis with a Rayleigh quotient above `floor`, or None if none reaches `level`.

    Both are in the basis's units. A value at `level` is overlooked with a probability below 1%.

    Raises:
        TimeoutError: `most_steps` did not decide it.
    """
    outside = basis.operator.columns - basis.size
    if not outside:
        return None
    start = basis.orthogonalized(basis.orthogonalized(basis.operator.random(generator)))
    enough = max(3e4, 100 * math.sqrt(outside)) ** 2
    diagonals: list[float] = []
    couplings: list[float] = []
    before, polynomial, total = 0.0, 1.0, 1.0
    for _, diagonal, coupling in islice(_lanczos(basis, start), most_steps):
        diagonals.append(diagonal)
        lower = torch.tensor(diagonals, dtype=torch.float64).diag() + torch.tensor(couplings).diag(-1)
        values, vectors = torch.linalg.eigh(lower)
        if values[-1] > floor:
            steps = zip(vectors[:, -1].tolist(), _lanczos(basis, start), strict=False)
            return sum((weight * vector for weight, (vector, _, _) in steps), torch.zeros_like(start))
        if coupling == 0:
            return None
        following = (
            (level - diagonal) * polynomial - (couplings[-1] if couplings else 0) * before
        ) / coupling
        before, polynomial, total = polynomial, following, total + following * following
        if total >= enough:
            return None
        couplings.append(coupling)
    raise TimeoutError
