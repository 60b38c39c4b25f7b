"""`audit`: every method at several input SNRs, on one record and one spectrum."""

import math
import platform
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from invfold import __version__
from invfold.errors import InvfoldError
from invfold.jacobian.jumps import JUMP_NOTE
from invfold.jacobian.modes import entry_point
from invfold.jacobian.problem import Problem
from invfold.jacobian.replay import Replay
from invfold.jacobian.space import leaves, map_tensors, norm, same_but_for_unit_axes
from invfold.limits import whole_number
from invfold.stability import radii
from invfold.stability.attack import race
from invfold.stability.finding import state_finding
from invfold.stability.manifold import (
    Dimension,
    build_manifold,
    choose_dim,
    grid_size,
    linear_radius,
    values_needed,
)
from invfold.stability.results import Audit, Level, Samples
from invfold.stability.sampling import draw_samples
from invfold.stability.search import Found
from invfold.stability.spectrum import DEFAULT_COUNT, count_within, find_directions


@entry_point
def audit(
    solver: Callable[[Any], Any],
    y: Any,
    snr_db: float | Sequence[float] | None = None,
    *,
    radius: float | Sequence[float] | None = None,
    truth: Any = None,
    k: int | None = None,
    dim: Dimension = None,
    tol: float = 1e-3,
    count: int = 200,
    starts: int = 20,
    steps: int = 20,
    grid: int = 9,
    mask: Any = None,
    noise_std: Any = None,
    region: Any = None,
    quantity: Callable[[Any], Any] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Audit:
    """How far can this reconstruction be trusted? Runs the spectrum, the manifold, sampling and the attack.

    Args:
        solver: Any callable from measurement to reconstruction; for a deepinv model,
            `lambda y: model(y, physics)`. It is left as it was found.
        y: What the solver takes: a real or complex tensor or NumPy array, or a tuple, list or dict of them.
        snr_db: Input SNRs, 20 log10(|y| / |b|). By default 50 and 70; lower for half-precision y.
        radius: Sizes |b| of the perturbations, instead of `snr_db`.
        truth: The true image. With it, accuracy is reported beside stability.
        k: How many singular values. By default 5.
        dim: The manifold's dimension D, or "auto" for the widest gap in the spectrum. By default 2.
        tol: The largest relative residual of a singular triplet.
        count: Random samples for each SNR.
        starts: Random starts of the attack.
        steps: The attack's budget of steps for one start.
        grid: Nodes on each axis of the manifold's map, an odd number.
        mask: Nonzero where y was measured. Only those entries are perturbed. Broadcasts to y.
        noise_std: The noise level of each entry of y. Then |b| and |y| are taken in those units.
        region: Nonzero where the output matters. Changes and SNRs count those entries only.
        quantity: A function of the output, such as the mean of a lesion, to audit in its place.
        seed: Seeds everything random, the solver's own noise included.
        progress: Whether to show progress bars, on a terminal or in a notebook.

    Raises:
        InvfoldError: The input is bad, or the solver has no Jacobian that passes the checks.
    """
    request, grid = radii.requested(snr_db, radius, several=True), grid_size(grid)
    count, starts, steps = (
        whole_number("count", count, 1),
        whole_number("starts", starts, 0),
        whole_number("steps", steps, 1),
    )
    problem = Problem(solver, y, mask, noise_std, region, quantity, seed)
    sizes = radii.resolve(problem, request, [50, 70])
    k = max(count_within(problem, "k", k, DEFAULT_COUNT), values_needed(problem, dim))
    if truth is not None and quantity is not None:
        truth = _true_quantity(Problem(solver, y, seed=seed), truth, quantity)
    true = None if truth is None else _flat_truth(problem, truth)

    replay = Replay(problem)
    directions = find_directions(replay, k, tol, None, progress)
    spectrum, linear_to = directions.spectrum, linear_radius(replay, directions)
    chosen = choose_dim(dim, spectrum.values)
    levels: dict[float, Level] = {}
    smaller: list[Found] = []
    for size in sorted(set(sizes)):
        samples = draw_samples(replay, size, count, "sphere", progress)
        manifold, worst = build_manifold(replay, directions, chosen, size, grid, linear_to, progress)
        # With the last radius among the leads, a larger radius never gives a weaker attack.
        leads = [worst, samples, *smaller]
        attack = race(replay, directions, size, leads, starts, steps, progress)
        smaller = [attack]
        assert isinstance(samples.result, Samples)
        levels[size] = Level(
            snr_db=round(radii.decibels(problem.y_norm, size), 9),
            radius=size,
            linear_snr_db=radii.decibels(problem.output_norm, size * spectrum.values[0].item()),
            samples=samples.result,
            manifold=manifold,
            attack=attack.result,
            attacked_psnr_db=_psnr(problem, leaves(attack.result.output), true),
        )

    psnr_db = _psnr(problem, problem.solver.first.outputs, true)
    finding, jumps = state_finding(list(levels.values()), spectrum.check, psnr_db)
    given = {"mask": mask, "noise_std": noise_std, "region": region, "quantity": quantity}
    settings = {"snr_db": [levels[size].snr_db for size in sizes], "radius": sizes, "k": k, "dim": chosen}
    settings |= {"tol": float(tol), "count": count, "starts": starts, "steps": steps, "grid": grid}
    settings |= {name: value is not None for name, value in given.items()} | {"device": str(problem.device)}
    return Audit(
        finding=finding,
        jumps=jumps,
        notes=tuple(note for note in spectrum.check.notes if not note.startswith(JUMP_NOTE)),
        y=problem.domain.assemble(problem.solver.parts),
        output=problem.codomain.assemble(problem.solver.first.outputs),
        truth=None if true is None else problem.codomain.unflatten(true),
        psnr_db=psnr_db,
        spectrum=spectrum,
        levels=tuple(levels[size] for size in sizes),
        seed=problem.seed,
        settings=settings,
        versions=dict(_versions()),
    )


@cache
def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "numpy", "deepinv")}
    return {"invfold": __version__, "python": platform.python_version(), **libraries}


@torch.no_grad()
def _true_quantity(plain: Problem, truth: Any, quantity: Callable[[Any], Any]) -> Any:
    """The quantity was written for the solver's output, so the truth takes that shape and type first."""
    shaped = plain.codomain.unflatten(_flat_truth(plain, truth))
    with suppress(Exception):  # It may be NumPy code.
        return quantity(shaped)
    try:
        return quantity(map_tensors(lambda part: part.numpy(force=True), shaped))
    except Exception as error:
        raise InvfoldError(f"quantity fails on the truth ({error}). Mend it, or leave truth out.") from error


def _flat_truth(problem: Problem, truth: Any) -> Tensor:
    space, parts = problem.codomain, leaves(truth)
    if not parts:
        raise InvfoldError(f"truth is a {type(truth).__name__}. Give an array, as from invfold.read_array.")
    shapes: list[Any] = [part.shape for part in parts]
    if len(shapes) != len(space.shapes) or not all(map(same_but_for_unit_axes, shapes, space.shapes)):
        shapes = [[tuple(shape) for shape in some] for some in (shapes, space.shapes)]
        raise InvfoldError(f"truth has shape {shapes[0]}, and the output {shapes[1]}. Give the same shape.")
    if any(part.is_complex() > dtype.is_complex for part, dtype in zip(parts, space.dtypes, strict=True)):
        raise InvfoldError("truth is complex, and the output is real. Pass truth.abs() or truth.real.")
    parts = [part.to(torch.promote_types(part.dtype, t)) for part, t in zip(parts, space.dtypes, strict=True)]
    flat = space.flatten(parts).to(problem.output, copy=True)
    if not flat.isfinite().all():
        raise InvfoldError("truth holds NaN or infinity. Replace those entries.")
    return flat


def _psnr(problem: Problem, outputs: list[Tensor], truth: Tensor | None) -> float | None:
    """Within the region. The peak is the truth's max - min, or for complex images its largest magnitude."""
    if truth is None:
        return None
    space = problem.codomain
    error = norm(problem.observed(space.flatten(outputs) - truth)) / math.sqrt(problem.output_size)
    if any(dtype.is_complex for dtype in space.dtypes):
        return radii.decibels(
            max(part.abs().max().item() for part in space.split(truth)), error * math.sqrt(2)
        )
    return radii.decibels((truth.max() - truth.min()).item() or truth.abs().max().item(), error)
