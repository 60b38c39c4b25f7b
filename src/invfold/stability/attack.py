"""`attack`: the perturbation that changes the output most (equation 1.1 of Munier, Soubies and Weiss).

Starts from the manifold converge in a few steps at small radii, and get trapped at large ones, where random
starts do better. So both kinds race, and the losers drop out early.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from invfold.jacobian.problem import Problem
from invfold.jacobian.replay import Replay
from invfold.limits import whole_number
from invfold.progress import progress_bar
from invfold.stability import radii
from invfold.stability.manifold import choose_dim, values_needed, worst_coordinates
from invfold.stability.results import Perturbation
from invfold.stability.search import Found, confirmed, size_of, unit
from invfold.stability.spectrum import Directions, find_directions

# After each share of the steps, this share of the starts goes on.
_ROUNDS = ((0.1, 0.4), (0.25, 0.2), (0.5, 0.1), (1.0, 0.05), (1.5, 0.0))
_MOMENTUM = 0.5


class _Ascent:
    """Gradient ascent on the sphere, in which a full step is one of the power method."""

    def __init__(self, start: Tensor, radius: float) -> None:
        self.size, self.best, self.steps, self.finished = -1.0, start, 0, False
        self._next, self._radius, self._stride = start, radius, 1.0
        self._target = start

    def step(self, gradient_at: Callable[[Tensor], tuple[float, Tensor]]) -> None:
        z = self._next
        size, gradient = gradient_at(z)
        self.steps += 1
        if size > self.size:
            gain = size - self.size
            moved = z - self.best
            self.size, self.best, self._target = size, z, self._radius * unit(gradient)
            self._stride = min(1.0, 1.5 * self._stride)
            self.finished = not gradient.any() or gain < 1e-5 * size
        else:
            moved = torch.zeros_like(z)
            self._stride /= 2
            self.finished = self._stride < 1e-2
        towards = self._stride * (self._target - self.best)
        self._next = self._radius * unit(self.best + towards + (_MOMENTUM * moved if self.steps > 2 else 0))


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

    def gradient_at(z: Tensor) -> tuple[float, Tensor]:
        if directions.black_box is None:
            change, products = replay.linearize(z)
        else:
            change, products = replay.change(z), directions.black_box
        gradient = products.backward(unit(problem.observed(change)), rough=True).to(z)
        return size_of(problem, change), gradient.nan_to_num(0, 0, 0)

    def search() -> tuple[Tensor, None]:
        generator = problem.generator("attack")
        singular = [sign * vector for vector in directions.right[:2] for sign in (1, -1)]
        random = [unit(problem.gaussian(generator)) for _ in range(starts)]
        field = [
            _Ascent(z, radius)
            for z in (*(lead.z for lead in leads), *(radius * v for v in singular + random))
        ]
        entrants = len(field)
        with progress_bar("attack", progress) as bar:
            for share_of_steps, share_of_starts in _ROUNDS:
                for ascent in field:
                    while ascent.steps < max(share_of_steps * steps, 2) and not ascent.finished:
                        ascent.step(gradient_at)
                        bar.update()
                field.sort(key=lambda ascent: -ascent.size)
                del field[max(1, math.ceil(share_of_starts * entrants)) :]
        return field[0].best, None

    found = max([confirmed(replay, search)[0], *leads], key=lambda found: found.result.change)
    fields = {name: getattr(found.result, name) for name in Perturbation.__dataclass_fields__}
    return Found(found.z, replace(Perturbation(**fields), notes=directions.spectrum.check.notes))


@torch.inference_mode(False)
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
