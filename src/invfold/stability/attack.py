"""`attack`: the perturbation that changes the output most (equation 1.1 of Munier, Soubies and Weiss).

Starts from the manifold converge in a few steps at small radii, and get trapped at large ones, where random
starts do better. So both kinds race, and the losers drop out early.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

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

# Once they have taken each share of the steps, this share of the starts goes on.
_ROUNDS = ((0.15, 0.4), (0.3, 0.2), (0.5, 0.1))
# A full step is one of the power method. Going this much further nearly halves the steps needed.
_OVERSHOOT = 1.7
# A step that gains less than this (0.003 dB) ends an ascent.
_LEAST_GAIN = 3e-4


class _Ascent:
    """Gradient ascent on the sphere."""

    def __init__(self, start: Tensor, radius: float) -> None:
        self.size, self.best, self.steps, self.finished = -1.0, start, 0, False
        self.trial, self._target, self._radius, self._stride = start, start, radius, 1.0

    def step(self, size: float, gradient: Tensor) -> None:
        """Take in the size of the change at `trial` and its gradient, and choose the next trial."""
        self.steps += 1
        if size > self.size:
            self.finished = size - self.size < _LEAST_GAIN * size or not gradient.any()
            self.size, self.best, self._target = size, self.trial, self._radius * unit(gradient)
            self._stride = min(_OVERSHOOT, 1.7 * self._stride) if self.steps > 1 else 1.0
        else:
            self._stride /= 3
            self.finished = self._stride < 0.05
        self.trial = self._radius * unit(self.best.lerp(self._target, self._stride))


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
    problem = replay.problem

    def gradients(points: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        if (fixed := directions.black_box) is None:
            return replay.gradients(points)
        # A black box's Jacobian costs thousands of calls, so the one at y has to serve everywhere.
        return ((change, fixed.backward(problem.observed(change))) for change in map(replay.change, points))

    def search() -> tuple[Tensor, None]:
        generator = problem.generator("attack")
        singular = [sign * vector for vector in directions.right[:2] for sign in (1, -1)]
        random = [unit(problem.gaussian(generator)) for _ in range(starts)]
        field = [
            _Ascent(z, radius)
            for z in (*(lead.z for lead in leads), *(radius * v for v in singular + random))
        ]
        everyone = list(field)
        with progress_bar("attack", progress) as bar:

            def run(ascents: list[_Ascent], until: float) -> list[_Ascent]:
                while running := [a for a in ascents if a.steps < max(until, 2) and not a.finished]:
                    results = gradients([ascent.trial for ascent in running])
                    for ascent, (change, gradient) in zip(running, results, strict=True):
                        ascent.step(size_of(problem, change), gradient.to(ascent.trial).nan_to_num(0, 0, 0))
                        bar.update()
                # One that has finished keeps its result, but no place in the race.
                return sorted((a for a in ascents if not a.finished), key=lambda ascent: -ascent.size)

            for share_of_steps, share_of_starts in _ROUNDS:
                field = run(field, share_of_steps * steps)[: math.ceil(share_of_starts * len(everyone))]
            # Instabilities are local, so a blend of the leaders lets their best parts compete.
            everyone.sort(key=lambda ascent: -ascent.size)
            everyone.append(_Ascent(radius * unit(_blend([ascent.best for ascent in everyone[:6]])), radius))
            run([*field, everyone[-1]], steps)
        return max(everyone, key=lambda ascent: ascent.size).best, None

    found = max([confirmed(replay, search)[0], *leads], key=lambda found: found.result.change)
    fields = {name: getattr(found.result, name) for name in Perturbation.__dataclass_fields__}
    return Found(found.z, replace(Perturbation(**fields), notes=directions.spectrum.check.notes))


def _blend(points: list[Tensor]) -> Tensor:
    total = points[0]
    for z in points[1:]:
        if abs(unit(total) @ unit(z)) < 0.7:  # Neither a copy, nor an opposite that would cancel.
            total = total + z
    return total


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
