"""`uncertainty_manifold`: the other signals that fit the same data."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from invfold.errors import ConvergenceError, DerivativeError, InvfoldError
from invfold.jacobian.check import Check
from invfold.jacobian.jumps import JUMP_NOTE
from invfold.jacobian.modes import entry_point
from invfold.jacobian.problem import Problem
from invfold.jacobian.products import as_operator
from invfold.jacobian.replay import Replay
from invfold.jacobian.space import norm
from invfold.jacobian.verified import Verified, with_jacobian
from invfold.krylov.dense import dense_matrix
from invfold.krylov.smallest import Smallest, smallest_triplets
from invfold.limits import finite_number, require_memory, whole_number
from invfold.progress import progress_bar
from invfold.uncertainty import wording
from invfold.uncertainty.grid import Grid, Point
from invfold.uncertainty.model import Model, epsilon_of
from invfold.uncertainty.parameters import MOST_PARAMETERS, describe_parameters
from invfold.uncertainty.preconditioning import Preconditioner, given_preconditioner, measured_preconditioner
from invfold.uncertainty.results import UncertaintyManifold

_DEFAULT_STEPS = {1: 16, 2: 8, 3: 4, 4: 2}
_MOST_POINTS = 100_000
# Each Gauss-Newton step calls a black box twice for each entry of x.
_LARGEST_BLACK_BOX = 256
_CAP = 10


class _Start(NamedTuple):
    """The Jacobian at x. `precision` is its relative error, and `matrix` is there for few parameters."""

    smallest: Smallest
    check: Check
    recorded: bool
    precision: float
    matrix: Tensor | None
    preconditioner: Preconditioner


@entry_point
@wording.in_terms_of_the_model()
def uncertainty_manifold(
    forward: Callable[[Any], Any],
    x: Any,
    dim: int,
    radius: float,
    *,
    steps: int | None = None,
    cap: float | None = None,
    scale: Any = None,
    preconditioner: Callable[[Any], Any] | None = None,
    max_products: int = 20_000,
    seed: int = 0,
    progress: bool = True,
) -> UncertaintyManifold:
    """Signals p with |forward(p) - forward(x)| <= radius, along the directions that the data fix least.

    With V the `dim` right singular vectors of the Jacobian that have the smallest values, each point
    minimises the misfit for its value of V^T (p - x), as in Jackpot (Munier, Soubies and Weiss, JMLR 26,
    2025). Where the manifold turns away from V, V turns with it. It is a part of the set of signals that
    fit, so it shows that the uncertainty is at least this large, and never that it is no larger.

    Args:
        forward: The forward model Phi, from a signal to its data. Divide its output by the noise level
            if that differs between entries. It may use NumPy or SciPy if x has at most 256 entries.
        x: The estimate: a real or complex tensor or array, a number, or a tuple, list or dict of them.
        dim: The manifold's dimension.
        radius: The largest misfit allowed, such as the norm of the noise.
        steps: How many equal steps lead from the middle of each curve to each end, which makes about
            (2 steps + 1)^dim points. By default 16, 8, 4 and 2 for `dim` 1 to 4, and then 1.
        cap: The length at which to leave a curve that has not ended. By default 10 times |x| or the
            longest finite extent that the Jacobian predicts, whichever is more.
        scale: The unit of each entry of x, where they differ in kind or size: anything that broadcasts to x.
            Directions and distances are then those of x / scale.
        preconditioner: For large, ill-conditioned models: a symmetric, positive definite approximation
            to the inverse of J^T J plus a small shift. It takes and returns tensors shaped like x.
            By default one is measured, which suits models that act much like a convolution.
        max_products: The most products with J^T J to spend on the singular vectors.
        seed: Seeds the start vectors, and any noise that `forward` draws.
        progress: Show a bar on a terminal or in a notebook.

    Raises:
        DerivativeError: No Jacobian passed the checks.
        ConvergenceError: The singular vectors did not converge within `max_products`.
    """
    dim, radius = whole_number("dim", dim, 1), finite_number("radius", radius, positive=True)
    steps = _DEFAULT_STEPS.get(dim, 1) if steps is None else whole_number("steps", steps, 1)
    cap = None if cap is None else finite_number("cap", cap, positive=True)
    max_products = whole_number("max_products", max_products, 1)
    problem = Problem(forward, _with_arrays(x), noise_std=scale, seed=seed)
    _refuse_impossible(problem, dim, radius, steps)
    replay = Replay(problem)
    _refuse_large_black_box(problem, replay.fault)
    given = None if preconditioner is None else given_preconditioner(problem, preconditioner)

    # A direction that uses a tenth of the radius on the whole way to the cap is as good as a null one.
    negligible = 0.1 * radius / (cap or _CAP * problem.scale)
    start = _start(replay, dim, max_products, given, negligible, progress)
    smallest = start.smallest
    null = max(smallest.floor, start.precision * smallest.largest)
    extents = [radius / value if value > null else None for value in smallest.values.tolist()]
    cap = cap or _CAP * max([problem.scale, *filter(None, extents)])
    model = Model(replay, start.recorded, radius, start.preconditioner)
    while True:
        trusted, points = replay.trusted, []
        grid = Grid(model, smallest.right, [min(extent or cap, cap) for extent in extents], cap, steps)
        with progress_bar("manifold", progress, (2 * steps + 1) ** dim) as bar:
            for point in grid:
                points.append(point)
                bar.update()
        # If the record misled the search, it has now been set aside for the user's own function.
        if replay.trusted == trusted:
            return _result(problem, start, points, grid.dropped, radius, cap, scale is not None)


def _refuse_impossible(problem: Problem, dim: int, radius: float, steps: int) -> None:
    if dim > problem.size:
        raise InvfoldError(f"dim is {dim}, but x has only {problem.size} real entries. Lower dim.")
    if (count := (2 * steps + 1) ** dim) > _MOST_POINTS:
        raise InvfoldError(
            f"dim {dim} and steps {steps} make over {_MOST_POINTS:,} points. Lower dim or steps."
        )
    require_memory(32 * count * problem.size, problem.device, "The manifold", "Lower dim or steps.")
    if radius < (least := 10 * epsilon_of(problem) * problem.output_norm):
        raise InvfoldError(
            f"radius is {radius:.3g}, which is lost in the rounding of the forward model's output. "
            f"Raise it above {least:.2g}, or compute in a higher precision."
        )


def _refuse_large_black_box(problem: Problem, fault: object) -> None:
    if fault and problem.size > _LARGEST_BLACK_BOX:
        raise DerivativeError(
            f"{fault}. With {problem.size:,} entries, x is too large for finite differences (at most "
            f"{_LARGEST_BLACK_BOX}). Keep every step in torch: drop .item() and .numpy(), and wrap a NumPy "
            "operator in invfold.linear_operator."
        )


def _with_arrays(x: Any) -> Any:
    """Python numbers in x are unknowns too. Left as they are, they would be held fixed in silence."""
    if isinstance(x, dict):
        return {key: _with_arrays(part) for key, part in x.items()}
    if isinstance(x, tuple | list):
        parts = [_with_arrays(part) for part in x]
        return x._make(parts) if hasattr(x, "_make") else type(x)(parts)
    return np.float64(x) if type(x) in (int, float) else x


def _start(
    replay: Replay, dim: int, budget: int, given: Preconditioner | None, negligible: float, progress: bool
) -> _Start:
    problem = replay.problem

    def find(verified: Verified) -> _Start:
        if verified.products.dtype != torch.float64:
            raise DerivativeError("Small singular values need the forward model's record in float64")
        _refuse_large_black_box(problem, not verified.is_recorded and "The record fails its checks")
        operator, generator = as_operator(problem, verified.products), problem.generator("smallest")
        preconditioner = given or measured_preconditioner(problem, operator)
        precondition = preconditioner(operator, negligible)
        try:
            with progress_bar("singular vectors", progress) as bar:
                found = smallest_triplets(
                    operator, dim, generator, budget, precondition, negligible, bar.update
                )
        except ConvergenceError as error:
            raise ConvergenceError(str(error), error.partial.values) from None
        # A singular vector's sign is arbitrary. Fixing it keeps curves comparable between runs.
        signs = found.right.gather(1, found.right.abs().argmax(1, keepdim=True)).sign()
        # Even in float64, the record's constants keep the rounding that they were made with.
        epsilon = epsilon_of(problem)
        return _Start(
            found._replace(right=signs * found.right),
            verified.check,
            verified.is_recorded,
            max(10 * epsilon, 1e-11) if verified.is_recorded else epsilon**0.5 * 10,
            dense_matrix(operator) if problem.size <= MOST_PARAMETERS else None,
            preconditioner,
        )

    return with_jacobian(replay, find)


def _result(
    problem: Problem,
    start: _Start,
    points: list[Point],
    dropped: int,
    radius: float,
    cap: float,
    scaled: bool,
) -> UncertaintyManifold:
    domain, smallest = problem.domain, start.smallest
    offsets, ends = torch.stack([point.z for point in points]), [point.end for point in points]
    signals = problem.solver_input(offsets)
    parameters, combinations = (), []  # type: tuple[Any, ...], list[dict[str, float]]
    if start.matrix is not None:
        flat = torch.stack([domain.flatten(parts) for parts in zip(*signals, strict=True)])
        parameters, combinations = describe_parameters(problem, start.matrix, start.precision, flat, radius)
    # Curvature at the radii of an audit is no news here.
    notes = tuple(wording.reworded(note) for note in start.check.notes if f"{JUMP_NOTE}: at" not in note)
    dim = len(smallest.values)
    return UncertaintyManifold(
        finding=wording.finding(
            offsets.norm(dim=1), norm(problem.centre), ends, radius, cap, len(combinations), scaled
        ),
        notes=(*wording.shortfalls(ends, dropped, len(combinations), dim), *notes),
        x=domain.assemble(problem.solver.parts),
        dim=dim,
        radius=radius,
        cap=cap,
        points=domain.assemble(signals),
        misfits=offsets.new_tensor([point.misfit for point in points]).to(problem.dtype),
        coordinates=(offsets @ smallest.right.T).to(problem.dtype),
        distances=offsets.new_tensor([point.distances for point in points]).to(problem.dtype),
        ends=ends,
        values=smallest.values.to(problem.dtype),
        directions=domain.unflatten(problem.perturbation(smallest.right).to(problem.dtype)),
        residuals=smallest.residuals.to(problem.dtype),
        products=smallest.products,
        check=replace(start.check, notes=notes),
        parameters=parameters,
        unidentifiable=combinations,
    )
