"""Fit the surrogate to two unpaired sets, by the method of simulated moments."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from invfold.projection.stage import chunks
from invfold.projection.surrogate import Surrogate

# A regularised reconstruction from few measurements; a noisy one; a blurred one.
_STARTS = (
    Surrogate(-2.5, -1.0, 0.0, -2.0, -1.5, 1.5, 0.0, -0.5),
    Surrogate(-3.0, -1.5, 0.0, -3.0, -2.0, 5.0, 0.0, 2.0),
    Surrogate(0.0, -1.5, 1.0, 0.0, -2.0, 5.0, 0.0, 2.0),
)
# Where the statistics cannot tell, prefer flat spectra.
_FLATNESS = Surrogate(0.0, 0.0, 0.1, 0.0, 0.0, 0.0, 0.1, 0.0)[:-1]
_LIMIT = 12.0
# Gaussian blur and white noise alone: only the first two parameters are free.
_PLAIN = Surrogate(-0.5, -3.5, 0.0, -_LIMIT, -_LIMIT, _LIMIT, 0.0, _LIMIT)
# The other parameters can pass off what the images show as coarse noise, whose removal does harm.
# So they are used only if they halve the mismatch, or cut it by this much.
_WORTH_IT = 2.0
_CONTRASTS = 0.05, 0.15, 0.5, 1.5


@dataclass(frozen=True)
class Match:
    """A fitted surrogate, and how far two sets' statistics are from those of the estimates.

    Attributes:
        surrogate: The fit.
        before: The distance for the clean images.
        after: The distance for the surrogate's imitations.
    """

    surrogate: Surrogate
    before: float
    after: float

    @property
    def trust(self) -> float:
        """How much of the move that was learnt on imitations to make on real estimates, from 0 to 1.

        What the surrogate leaves unexplained is damage of another kind, or a difference in what the sets
        show, and undoing the wrong damage does harm. benchmarks/projector_damage.py tries these limits.
        """
        unexplained = self.after / max(self.before, 1e-12)
        explains_the_gap = min(max((0.3 - unexplained) / 0.15, 0.0), 1.0)
        # A distance of 1 is the spread between patches: past it, imitations can be told from estimates.
        looks_right = max(1 / max(self.after, 1.0), 0.4)
        return min(explains_the_gap, looks_right)


def match_surrogate(clean: Tensor, estimates: Tensor, in_time: Callable[[], bool]) -> Match:
    """The surrogate that gives patches of clean images the statistics of patches of estimates."""
    observed = statistics(estimates)
    target = observed.mean(0)
    # Whitening discounts the ways in which statistics vary with what an image happens to show.
    covariance = (observed / target).T.cov()
    variances = covariance.diag() + 1e-3 * covariance.diag().mean() + 1e-12
    factor = torch.linalg.cholesky(covariance + 0.1 * variances.diag())

    def mismatch(patches: Tensor) -> Tensor:
        ratios = (statistics(patches).mean(0) / target).log()
        return torch.linalg.solve_triangular(factor, ratios[:, None], upper=False)[:, 0]

    floor = float(estimates.min())
    build = lambda parameters: Surrogate(*parameters.tolist())._replace(floor=floor)

    def residual(parameters: Tensor, count: int) -> Tensor:
        surrogate, same_noise = build(parameters), torch.Generator().manual_seed(0)
        imitations = torch.cat([surrogate(chunk, same_noise) for chunk in chunks(clean[:count])])
        return torch.cat([mismatch(imitations), torch.tensor(_FLATNESS) * parameters])

    start, fixed = torch.tensor(_PLAIN[:-1]).double().split([2, 6])
    free, _ = _least_squares(
        lambda free, count: residual(torch.cat([free, fixed]), count),
        start,
        max(32, len(clean) // 4),
        6,
        in_time,
    )
    plain = torch.cat([free, fixed])
    plain_after = float(residual(plain, len(clean)).norm())

    few = max(16, len(clean) // 8)
    trials = [_least_squares(residual, torch.tensor(each[:-1]).double(), few, 6, in_time) for each in _STARTS]
    best, _ = min(trials, key=lambda trial: trial[1])
    best, after = _least_squares(residual, best, len(clean), 8, in_time)
    if plain_after <= after + min(after, _WORTH_IT):
        best, after = plain, plain_after
    return Match(build(best), float(mismatch(clean).norm()), after)


def statistics(patches: Tensor) -> Tensor:
    """For each patch, how often slopes, bends and wiggles of edges pass several sizes at several scales."""
    return torch.cat(
        [_statistics(chunk.reshape(len(chunk), -1, *chunk.shape[-2:])) for chunk in chunks(patches)]
    )


def _statistics(images: Tensor) -> Tensor:
    columns = []
    for _ in range(4):
        down, right = images.diff(dim=2), images.diff(dim=3)
        yy, xx, twist = down.diff(dim=2)[..., 1:-1], right.diff(dim=3)[..., 1:-1, :], down.diff(dim=3)
        y, x = down[..., 1:, 1:-1] + down[..., :-1, 1:-1], right[..., 1:-1, 1:] + right[..., 1:-1, :-1]
        along_edge = (xx * y * y - 2 * F.avg_pool2d(twist, 2, 1) * x * y + yy * x * x) / (
            x * x + y * y + 1e-4
        )
        for energy in (
            down[..., 1:] ** 2 + right[..., 1:, :] ** 2,
            xx * xx + yy * yy,
            twist**2,
            along_edge**2,
        ):
            columns += [(energy / (energy + contrast**2)).mean((1, 2, 3)) for contrast in _CONTRASTS]
            columns.append(energy.mean((1, 2, 3)))
        images = F.avg_pool2d(images, 2)
        if min(images.shape[-2:]) < 4:
            break
    return torch.stack(columns, 1).cpu().double() + 1e-12


def _least_squares(
    residual: Callable[[Tensor, int], Tensor],
    point: Tensor,
    count: int,
    rounds: int,
    in_time: Callable[[], bool],
) -> tuple[Tensor, float]:
    """Levenberg-Marquardt on `count` patches. A rough Jacobian does, from an eighth of them."""
    few, nudge, damping = max(8, count // 8), 0.05, 0.1
    identity = torch.eye(len(point), dtype=point.dtype)
    current = residual(point, count)
    for _ in range(rounds):
        if not in_time():
            break
        base = residual(point, few)
        jacobian = torch.stack([(residual(point + nudge * axis, few) - base) / nudge for axis in identity], 1)
        for _ in range(4):
            step = torch.linalg.solve(jacobian.T @ jacobian + damping * identity, jacobian.T @ current)
            moved = (point - step / step.abs().max().clamp(min=1)).clamp(-_LIMIT, _LIMIT)
            trial = residual(moved, count)
            if trial.norm() < current.norm():
                point, current, damping = moved, trial, damping / 3
                break
            damping *= 10
        else:
            break
    return point, float(current.norm())
