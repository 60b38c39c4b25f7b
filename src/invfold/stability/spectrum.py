"""`jacobian_spectrum`: the directions in which a solver is most sensitive."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from invfold.errors import ConvergenceError, InvfoldError
from invfold.jacobian.jumps import warn_of_jumps
from invfold.jacobian.modes import entry_point
from invfold.jacobian.problem import Problem
from invfold.jacobian.products import Products
from invfold.jacobian.replay import Replay
from invfold.jacobian.verified import Verified, with_jacobian
from invfold.krylov.basis import Triplets
from invfold.krylov.largest import largest_triplets
from invfold.limits import finite_number, whole_number
from invfold.progress import progress_bar
from invfold.stability.results import Spectrum

DEFAULT_COUNT = 5


class Directions(NamedTuple):
    """A spectrum with its input directions in flat coordinates, and a black box's Jacobian."""

    spectrum: Spectrum
    right: Tensor
    left: Tensor
    black_box: Products | None


def count_within(problem: Problem, name: str, count: int | None, default: int) -> int:
    """A number of singular values: the user's, or as much of the default as the Jacobian has."""
    most = min(problem.size, problem.output_size)
    if count is not None and whole_number(name, count, 1) > most:
        raise InvfoldError(
            f"{name} is {count}, but the Jacobian is {problem.output_size} x {problem.size} and has only "
            f"{most} singular values. Lower {name}."
        )
    return min(default, most) if count is None else int(count)


def find_directions(
    replay: Replay, k: int, tol: float, max_products: int | None, progress: bool
) -> Directions:
    if not 1e-12 <= finite_number("tol", tol, positive=True) <= 0.1:
        raise InvfoldError(f"tol is {tol!r}. Give a tolerance between 1e-12 and 0.1.")
    budget = 2000 + 100 * k if max_products is None else whole_number("max_products", max_products, 1)
    problem = replay.problem

    def find(verified: Verified) -> Directions:
        operator = verified.operator()
        try:
            with progress_bar("spectrum", progress) as bar:
                triplets = largest_triplets(
                    operator, k, tol, problem.generator("spectrum"), budget, bar.update
                )
        except ConvergenceError as error:
            raise ConvergenceError(str(error), _directions(verified, error.partial).spectrum) from None
        verified.verify(triplets.right[0], triplets.values[0] * triplets.left[0], "the top singular vector")
        return _directions(verified, triplets)

    return with_jacobian(replay, find)


def _directions(verified: Verified, triplets: Triplets) -> Directions:
    problem = verified.problem
    # A singular vector's sign is arbitrary. Fixing it keeps maps comparable between runs.
    signs = triplets.right.gather(1, triplets.right.abs().argmax(1, keepdim=True)).sign()
    right, left = (signs * triplets.right).to(problem.dtype), (signs * triplets.left).to(problem.output)
    spectrum = Spectrum(
        values=triplets.values.to(problem.dtype),
        input_directions=problem.domain.unflatten(problem.perturbation(right)),
        output_directions=problem.codomain.unflatten(problem.embedded(left)),
        residuals=triplets.residuals.to(problem.dtype),
        products=triplets.products,
        check=verified.check,
    )
    return Directions(spectrum, right, left, None if verified.is_recorded else verified.products)


@entry_point
def jacobian_spectrum(
    solver: Callable[[Any], Any],
    y: Any,
    k: int | None = None,
    tol: float = 1e-3,
    *,
    max_products: int | None = None,
    mask: Any = None,
    noise_std: Any = None,
    region: Any = None,
    quantity: Callable[[Any], Any] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Spectrum:
    """The top singular values and vectors of the solver's Jacobian at `y`.

    Repeated values appear as often as they occur. The arguments not listed here are those of `audit`.

    Args:
        k: How many. By default 5, or all if there are fewer.
        tol: The largest relative residual |J^T J v - sigma^2 v| / sigma^2.
        max_products: The most products with J^T J to spend. By default 2000 + 100 k.

    Raises:
        DerivativeError: No Jacobian passed the checks.
        ConvergenceError: The budget ran out. Its `partial` is the `Spectrum` reached.
    """
    problem = Problem(solver, y, mask, noise_std, region, quantity, seed)
    k = count_within(problem, "k", k, DEFAULT_COUNT)
    spectrum = find_directions(Replay(problem), k, tol, max_products, progress).spectrum
    warn_of_jumps(spectrum.check)
    return spectrum
