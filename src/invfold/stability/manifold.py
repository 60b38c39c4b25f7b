"""`instability_manifold`: Algorithm 1 of Munier, Soubies and Weiss (2024)."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Literal

import torch
from torch import Tensor

from invfold.errors import InvfoldError
from invfold.jacobian.jumps import warn_of_jumps
from invfold.jacobian.modes import entry_point
from invfold.jacobian.problem import Problem
from invfold.jacobian.replay import Replay
from invfold.jacobian.space import norm
from invfold.limits import whole_number
from invfold.progress import progress_bar
from invfold.stability import radii
from invfold.stability.results import Manifold
from invfold.stability.search import Found, confirmed, into_ball, size_of
from invfold.stability.spectrum import Directions, count_within, find_directions

Dimension = int | Literal["auto"] | None

DEFAULT_DIM = 2
# How many values are searched for a gap.
_GAP_COUNT = 8
_KEPT_BYTES = 2**28
_LINEAR_WITHIN = 0.1


def values_needed(problem: Problem, dim: Dimension) -> int:
    """One more than the dimension, for the error bound."""
    wanted = _GAP_COUNT if dim == "auto" else count_within(problem, "dim", dim, DEFAULT_DIM) + 1
    return count_within(problem, "k", None, wanted)


def choose_dim(dim: Dimension, values: Tensor) -> int:
    if dim != "auto":
        return min(DEFAULT_DIM, len(values)) if dim is None else int(dim)
    # Values that are zero to rounding must not make gaps among themselves.
    levels = values.double().clamp(min=1e-6 * values[0].item() + 1e-300)
    return int((levels[:-1] / levels[1:]).argmax()) + 1 if len(values) > 1 else 1


def grid_size(grid: int) -> int:
    if whole_number("grid", grid, 3) % 2 == 0:
        raise InvfoldError(f"grid is {grid}. Give an odd number, so that y itself is a node.")
    return int(grid)


def grid_nodes(vectors: Tensor, radius: float, grid: int) -> tuple[Tensor, Tensor]:
    """An axis, and the coordinates of a Cartesian grid on the first two of `vectors`."""
    axis = (torch.arange(grid) - grid // 2).to(vectors) * (radius / (grid // 2))
    plane = torch.cartesian_prod(axis, axis) if len(vectors) > 1 else axis[:, None]
    return axis, torch.nn.functional.pad(plane, (0, len(vectors) - plane.shape[1]))


def build_manifold(
    replay: Replay,
    directions: Directions,
    dim: int,
    radius: float,
    grid: int,
    linear_to: float,
    progress: bool,
) -> tuple[Manifold, Found]:
    """Algorithm 1, given the singular vectors V: evaluate S(y + V g) for each g of a grid."""
    problem, spectrum, vectors = replay.problem, directions.spectrum, directions.right[:dim]
    axis, nodes = grid_nodes(vectors, radius, grid)
    shape = (grid,) * min(dim, 2)

    def search() -> tuple[Tensor, Any]:
        keep = len(nodes) * problem.output.nbytes <= _KEPT_BYTES
        outputs, sizes = problem.output.repeat(len(nodes) if keep else 0, 1), []
        with progress_bar("manifold", progress, len(nodes)) as bar:
            for index, (_, change) in enumerate(replay.changes((g @ vectors for g in nodes), len(nodes))):
                sizes.append(size_of(problem, change))
                if keep:
                    outputs[index] += change
                bar.update()
        g = worst_coordinates(replay, vectors, radius, list(zip(sizes, nodes, strict=True)))
        return g @ vectors, (g, sizes, outputs if keep else None)

    worst, (g, sizes, outputs) = confirmed(replay, search)
    sizes[len(nodes) // 2] = 0.0
    reach = (
        radius * spectrum.values[:dim, None].to(problem.output.device, torch.float64) * directions.left[:dim]
    )
    manifold = Manifold(
        spectrum=spectrum,
        dim=dim,
        radius=radius,
        output=problem.codomain.assemble(problem.solver.first.outputs),
        axis=axis,
        snr_map=axis.new_tensor([radii.decibels(problem.output_norm, size) for size in sizes]).view(shape),
        grid_outputs=None if outputs is None else problem.codomain.unflatten(outputs.unflatten(0, shape)),
        worst=worst.result,
        worst_coordinates=g,
        error_bound=spectrum.values[dim].item() if dim < len(spectrum.values) else 0.0,
        pixel_map=problem.codomain.magnitudes(problem.embedded(reach.square().sum(0))),
        linear_radius=linear_to,
        _evaluate=_evaluator(problem, vectors),
    )
    return manifold, worst


def _evaluator(problem: Problem, vectors: Tensor) -> Callable[[Tensor], Any]:
    @entry_point
    def evaluate(coordinates: Tensor) -> Any:
        outputs = [problem.solver(problem.solver_input(g @ vectors)) for g in torch.atleast_2d(coordinates)]
        stacked = [torch.stack(parts) for parts in zip(*outputs, strict=True)]
        return problem.codomain.assemble(stacked if coordinates.ndim == 2 else outputs[0])

    return evaluate


def worst_coordinates(
    replay: Replay, vectors: Tensor, radius: float, known: Sequence[tuple[float, Tensor]] = ()
) -> Tensor:
    """Maximise the change over the ball, by pattern search from the best of the axes and diagonals.

    `known` pairs changes with their coordinates. One that beats the result starts another search.
    """
    problem, dim = replay.problem, len(vectors)
    identity = torch.eye(dim, dtype=vectors.dtype, device=vectors.device)
    axes = torch.cat([identity, -identity])

    def best_of(points: list[Tensor]) -> tuple[float, Tensor]:
        sizes = [
            size_of(problem, change)
            for _, change in replay.changes((g @ vectors for g in points), len(points))
        ]
        return max(zip(sizes, points, strict=True), key=itemgetter(0))

    def climb(size: float, best: Tensor) -> tuple[float, Tensor]:
        step = radius / 4
        while step > radius / 50:
            # The first axis of this frame is radial, so that on the sphere the others run along it.
            frame = torch.linalg.qr(torch.cat([best[:, None] / radius, identity], dim=1)).Q.T
            moves = [into_ball(best + step * move, radius) for move in (*frame, *-frame)]
            found = best_of([g for g in moves if norm(g - best) > step / 10 and g.any()] or [best])
            if found[0] > size * (1 + 1e-5):
                size, best = found
            else:
                step /= 2
        return size, best

    diagonals = [(a + b) / 2**0.5 for i, a in enumerate(axes) for b in axes[:i] if dim <= 4 and a @ b == 0]
    size, best = climb(*best_of([radius * g for g in (*axes, *diagonals)]))
    better = [pair for pair in known if pair[0] > size and 0 < norm(pair[1]) <= radius]
    return climb(*max(better, key=itemgetter(0)))[1] if better else best


def linear_radius(replay: Replay, directions: Directions) -> float:
    """Halve the radius from |y| until the prediction holds twice running, on both sides of y."""
    problem = replay.problem
    slope = directions.spectrum.values[0].item() * directions.left[0]

    def holds(radius: float) -> bool:
        try:
            return all(
                norm(problem.observed(replay.change(r * directions.right[0])) - r * slope)
                <= _LINEAR_WITHIN * radius * norm(slope)
                for r in (radius, -radius)
            )
        except InvfoldError:
            return False

    radius, held = problem.scale, False
    while radius > max(problem.rounding, 1e-9) * problem.scale:
        held_before, held = held, holds(radius)
        if held and held_before:
            return 2 * radius
        radius /= 2
    return 0.0


@entry_point
def instability_manifold(
    solver: Callable[[Any], Any],
    y: Any,
    dim: Dimension = None,
    snr_db: float | None = None,
    *,
    radius: float | None = None,
    grid: int = 9,
    tol: float = 1e-3,
    mask: Any = None,
    noise_std: Any = None,
    region: Any = None,
    quantity: Callable[[Any], Any] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Manifold:
    """The `dim`-dimensional manifold of reconstructions that small perturbations move furthest along.

    The arguments are those of `audit`, but for one `snr_db` (50 by default) or `radius`.
    """
    request, grid = radii.requested(snr_db, radius), grid_size(grid)
    problem = Problem(solver, y, mask, noise_std, region, quantity, seed)
    [size], k = radii.resolve(problem, request, [50]), values_needed(problem, dim)
    replay = Replay(problem)
    directions = find_directions(replay, k, tol, None, progress)
    warn_of_jumps(directions.spectrum.check)
    chosen = choose_dim(dim, directions.spectrum.values)
    return build_manifold(
        replay, directions, chosen, size, grid, linear_radius(replay, directions), progress
    )[0]
