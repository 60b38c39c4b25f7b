"""`sample`: what random perturbations do."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from invfold.errors import InvfoldError
from invfold.jacobian.modes import entry_point
from invfold.jacobian.problem import Problem
from invfold.jacobian.replay import Replay
from invfold.jacobian.space import unit
from invfold.limits import whole_number
from invfold.progress import progress_bar
from invfold.stability import radii
from invfold.stability.results import Samples
from invfold.stability.search import Found, confirmed, size_of

Distribution = Literal["sphere", "gaussian"]

_COMPONENTS = 5
# The principal components come from the first samples: this many, or as many as fit in these bytes.
_MOST_KEPT, _KEPT_BYTES = 1000, 2**29


def draw_samples(
    replay: Replay, radius: float, count: int, distribution: Distribution, progress: bool
) -> Found:
    problem = replay.problem

    def search() -> tuple[Tensor, dict[str, Any]]:
        generator = problem.generator("sample")
        noise = (problem.gaussian(generator) for _ in range(count))
        points = (radius * (unit(z) if distribution == "sphere" else z) for z in noise)
        kept = problem.output.new_empty(
            min(count, _MOST_KEPT, max(_KEPT_BYTES // problem.output.nbytes, 2)), problem.output_size
        )
        mean, spread = (torch.zeros_like(problem.output, dtype=torch.float64) for _ in range(2))
        sizes, worst = [], (-1.0, problem.centre)
        with progress_bar("sampling", progress, count) as bar:
            for index, (z, change) in enumerate(replay.changes(points, count)):
                sizes.append(size_of(problem, change))
                if sizes[-1] > worst[0]:
                    worst = sizes[-1], z
                if index < len(kept):
                    kept[index] = problem.observed(change)
                surprise = change - mean  # Welford's update.
                mean.add_(surprise, alpha=1 / (index + 1))
                spread.addcmul_(surprise, surprise, value=index / (index + 1))
                bar.update()
        deviations, components = _principal_components(kept)
        variance = spread / max(count - 1, 1)
        return worst[1], {
            "changes": problem.output.new_tensor(sizes),
            "mean": problem.codomain.unflatten((problem.output + mean).to(problem.output)),
            "deviation": problem.codomain.magnitudes(variance),
            "components": problem.codomain.unflatten(problem.embedded(components)),
            "component_deviations": deviations,
        }

    (z, worst), statistics = confirmed(replay, search)
    return Found(z, Samples(**vars(worst), **statistics))


def _principal_components(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrites `samples`. Works on their Gram matrix, which is small."""
    scale = torch.linalg.vector_norm(samples.sub_(samples.mean(0)), float("inf")).item() or 1.0
    samples /= scale
    count = min(_COMPONENTS, max(len(samples) - 1, 1), samples.shape[1])
    weights = torch.linalg.eigh((samples @ samples.T).double()).eigenvectors.T.flip(0)[:count]
    components, triangle = torch.linalg.qr((weights.to(samples) @ samples).T)
    return triangle.diagonal().abs() * scale / max(len(samples) - 1, 1) ** 0.5, components.T


@entry_point
def sample(
    solver: Callable[[Any], Any],
    y: Any,
    snr_db: float | None = None,
    count: int = 200,
    *,
    radius: float | None = None,
    distribution: Distribution = "sphere",
    mask: Any = None,
    noise_std: Any = None,
    region: Any = None,
    quantity: Callable[[Any], Any] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Samples:
    """The worst of `count` random perturbations, and statistics of them all. Needs no derivative.

    Random directions almost never meet the few unstable ones, so a small result here does not show that
    a solver is stable. The arguments not listed here are those of `audit`.

    Args:
        snr_db: The input SNR. 50 if neither this nor `radius` is given.
        count: How many perturbations.
        distribution: "sphere" for perturbations of exactly the radius; "gaussian" for white noise whose
            mean squared norm is the radius squared.
    """
    request, count = radii.requested(snr_db, radius), whole_number("count", count, 1)
    if distribution not in ("sphere", "gaussian"):
        raise InvfoldError(f'distribution is {distribution!r}. Choose "sphere" or "gaussian".')
    problem = Problem(solver, y, mask, noise_std, region, quantity, seed)
    [size] = radii.resolve(problem, request, [50])
    samples = draw_samples(Replay(problem), size, count, distribution, progress).result
    assert isinstance(samples, Samples)
    return samples
