"""`attack`: the perturbation that changes the output most (equation 1.1 of Munier, Soubies and Weiss).

Starts from the manifold converge in a few steps at small radii, and get trapped at large ones, where random
starts do better. So both kinds race. An early lead says little, since the strongest finish is often a
slow start: an ascent drops out only when it has flattened out behind the leader, or follows a better one.

The worst instabilities often wake only at full amplitude, which a random start reaches in one place at
most. So most random starts come down from a larger radius, where they try many places at once.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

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
from invfold.stability.manifold import choose_dim, values_needed, worst_coordinates
from invfold.stability.results import Perturbation
from invfold.stability.search import Found, confirmed, size_of
from invfold.stability.spectrum import Directions, find_directions

# An ascent is credited with this many times the decibels that its last step gained.
_OPTIMISM = 2.0
# Two ascents whose directions have a larger cosine are climbing the same peak.
_SAME_PEAK = 0.9
# A full step is one of the power method. Going this much further nearly halves the steps needed.
_OVERSHOOT = 1.7
# A step that gains less than this (0.003 dB) ends an ascent.
_LEAST_GAIN = 3e-4
# The multiples of the radius that starts come down by, and the share of them that do not.
_WIDTHS, _PLAIN_SHARE = (4, 3, 2), 0.2

Gradients = Callable[[list[Tensor]], Iterator[tuple[float, Tensor]]]


class _Ascent:
    """Gradient ascent on the sphere."""

    def __init__(self, start: Tensor, radius: float) -> None:
        self.size, self.best, self.finished = -1.0, start, False
        self.trial, self._target, self._radius, self._stride = start, start, radius, 1.0
        self._before = -1.0

    def may_reach(self, size: float) -> bool:
        return self._before <= 0 or self.size * (self.size / self._before) ** _OPTIMISM >= size

    def step(self, size: float, gradient: Tensor) -> None:
        """Take in the size of the change at `trial` and its gradient, and choose the next trial."""
        self._before = self.size
        if size > self.size:
            self.finished = size - self.size < _LEAST_GAIN * size or not gradient.any()
            self.size, self.best, self._target = size, self.trial, self._radius * unit(gradient)
            self._stride = min(_OVERSHOOT, 1.7 * self._stride) if self._before >= 0 else 1.0
        else:
            self._stride /= 3
            self.finished = self._stride < 0.05
        self.trial = self._radius * unit(self.best.lerp(self._target, self._stride))


def _contenders(field: list[_Ascent]) -> list[_Ascent]:
    """The ascents that are worth another step."""
    ranked = sorted(field, key=lambda ascent: -ascent.size)
    directions = torch.stack([unit(ascent.best) for ascent in ranked])
    follows = ((directions @ directions.T).tril(-1) > _SAME_PEAK).any(1).tolist()
    pairs = zip(ranked, follows, strict=True)
    return [a for a, follower in pairs if not (a.finished or follower) and a.may_reach(ranked[0].size)]


def _from_above(starts: list[Tensor], gradients: Gradients, radius: float, cap: float) -> list[Tensor]:
    """Unit starts after a step at each wider radius. Capping their entries keeps them spread out."""

    def spread(z: Tensor, width: float) -> Tensor:
        z = width * z
        for _ in range(3):
            z = width * unit(z.clamp(-cap, cap))
        return radius * z

    with suppress(InvfoldError):  # The wider radii may lie outside the solver's domain.
        for width in _WIDTHS:
            results = gradients([spread(z, width) for z in starts])
            starts = [unit(g) if g.any() else z for z, (_, g) in zip(starts, results, strict=True)]
    return starts


def race(
    replay: Replay,
    directions: Directions,
    radius: float,
    leads: Sequence[Found],
    starts: int,
    steps: int,
    progress: bool,
) -> Found:
    """The strongest perturbation that ascent finds from `leads`, singular vectors and random starts."""
    problem, fixed = replay.problem, directions.black_box

    def gradients(points: list[Tensor]) -> Iterator[tuple[float, Tensor]]:
        if fixed is None:
            results = replay.gradients(points)
        else:  # A black box's Jacobian costs thousands of calls, so the one at y has to serve everywhere.
            results = ((c, fixed.backward(problem.observed(c))) for c in map(replay.change, points))
        for change, gradient in results:
            bar.update()
            yield size_of(problem, change), gradient.to(problem.centre).nan_to_num(0, 0, 0)

    def search() -> tuple[Tensor, None]:
        generator, cap = problem.generator("attack"), directions.right[0].abs().max().item()
        singular = [sign * vector for vector in directions.right[:2] for sign in (1, -1)]
        random = [unit(problem.gaussian(generator)) for _ in range(starts)]
        plain = math.ceil(_PLAIN_SHARE * starts)
        units = singular + random[:plain] + _from_above(random[plain:], gradients, radius, cap)
        field = [_Ascent(z, radius) for z in (*(lead.z for lead in leads), *(radius * v for v in units))]
        running = field
        for _ in range(max(steps, 2)):
            for ascent, result in zip(running, gradients([a.trial for a in running]), strict=True):
                ascent.step(*result)
            running = [ascent for ascent in _contenders(field) if ascent in running]
        return max(field, key=lambda ascent: ascent.size).best, None

    with progress_bar("attack", progress) as bar:
        found = max([confirmed(replay, search)[0], *leads], key=lambda found: found.result.change)
    fields = {name: getattr(found.result, name) for name in Perturbation.__dataclass_fields__}
    return Found(found.z, replace(Perturbation(**fields), notes=directions.spectrum.check.notes))


@entry_point
def attack(
    solver: Callable[[Any], Any],
    y: Any,
    snr_db: float | None = None,
    *,
    radius: float | None = None,
    starts: int = 20,
    steps: int = 20,
    mask: Any = None,
    noise_std: Any = None,
    region: Any = None,
    quantity: Callable[[Any], Any] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Perturbation:
    """The strongest perturbation of a given size that gradient ascent finds. Stronger ones may exist.

    It is never weaker than the worst point of the two-dimensional instability manifold. The arguments
    are those of `audit`, but for one `snr_db` (50 by default) or `radius`.
    """
    request = radii.requested(snr_db, radius)
    starts, steps = whole_number("starts", starts, 0), whole_number("steps", steps, 1)
    problem = Problem(solver, y, mask, noise_std, region, quantity, seed)
    [size], replay = radii.resolve(problem, request, [50]), Replay(problem)
    directions = find_directions(replay, values_needed(problem, None), 1e-3, None, progress)
    vectors = directions.right[: choose_dim(None, directions.spectrum.values)]
    lead, _ = confirmed(replay, lambda: (worst_coordinates(replay, vectors, size) @ vectors, None))
    return race(replay, directions, size, [lead], starts, steps, progress).result
