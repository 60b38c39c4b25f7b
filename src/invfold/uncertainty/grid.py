"""Cover the manifold with curves: one through the estimate, one across each point of that, and so on.

Each curve starts at the bottom of its valley and finds its own ends. So the grid bends with the set,
where a Cartesian one would soon step out of a thin, curved valley.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from invfold.errors import InvfoldError
from invfold.jacobian.space import norm
from invfold.uncertainty.curve import Curve, follow
from invfold.uncertainty.model import Fit, Model

# Users add up a misfit's squares in their own precision, and must still find it within the radius.
_MARGIN = 1e-5
# If rounding puts the end of a curve outside the radius, it moves inward by these parts of a step.
_RETREATS = (0, 0.01, 0.05, 0.25)


class Point(NamedTuple):
    """`misfit` is that of the user's own function."""

    z: Tensor
    misfit: float
    frame: Tensor
    distances: tuple[float, ...]
    end: str


class Grid:
    """`reaches` are the lengths to expect along each direction.

    Attributes:
        dropped: How many points the user's function put outside the radius.
    """

    def __init__(
        self, model: Model, directions: Tensor, reaches: list[float], cap: float, steps: int
    ) -> None:
        self._model, self._reaches, self._cap, self._steps = model, reaches, cap, steps
        self._centre = Point(torch.zeros_like(directions[0]), 0.0, directions, (), "")
        self._tangents = list(directions)
        self.dropped = 0

    def __iter__(self) -> Iterator[Point]:
        return self._cover(self._centre)

    def _cover(self, start: Point) -> Iterator[Point]:
        if len(start.distances) == len(start.frame):
            yield start
        else:
            for point in self._line(start):
                yield from self._cover(point)

    def _line(self, start: Point) -> list[Point]:
        """The points of the next curve through `start`, in order."""
        middle = start._replace(distances=(*start.distances, 0.0))
        if start.end == "radius":
            return [middle]
        model, level = self._model, len(start.distances)
        # The neighbouring curve's tangent is nearly this one's.
        fixed, known = start.frame[: level + 1], self._tangents[level]
        along = (known @ fixed[-1]).item()
        guess = fixed[-1] + ((known - fixed @ known @ fixed) / along if abs(along) > 0.1 else 0)
        tangent, slope = model.tangent(start.z, guess, fixed, self._reaches[level])
        self._tangents[level] = tangent
        origin = Fit(start.z, start.misfit, start.misfit)
        ahead = follow(model, origin, start.frame, level, tangent, slope, self._cap)
        if ahead.end == "closed":
            spacing = ahead.length / (2 * self._steps)
            places = [(i * spacing % ahead.length, i * spacing) for i in range(-self._steps, self._steps + 1)]
            loop = [self._point(start, ahead, *place) if place[1] else middle for place in places[1:]]
            loop[-1] = loop[-1] and loop[-1]._replace(end="closed")
            return [point for point in loop if point]
        behind = follow(model, origin, start.frame, level, -tangent, slope, self._cap)
        if not (ahead.length and behind.length):
            middle = middle._replace(end=behind.end if ahead.length else ahead.end)
        return [*self._half(start, behind, -1)[::-1], middle, *self._half(start, ahead, 1)]

    def _half(self, start: Point, curve: Curve, sign: int) -> list[Point]:
        if not curve.length:
            return []
        spacing = curve.length / self._steps
        points = [self._point(start, curve, i * spacing, sign * i * spacing) for i in range(1, self._steps)]
        for retreat in _RETREATS:
            length = curve.length - retreat * spacing
            if last := self._point(start, curve, length, sign * length, counted=retreat == _RETREATS[-1]):
                break
        found = [point for point in (*points, last) if point]
        return [*found[:-1], *(point._replace(end=curve.end) for point in found[-1:])]

    def _point(
        self, start: Point, curve: Curve, length: float, distance: float, counted: bool = True
    ) -> Point | None:
        model, piece = self._model, curve.piece_at(length)
        if length == piece.lengths[-1]:
            z = piece.points[-1]
        else:
            z = model.correct(piece.predict(length)[0], piece.frame[: len(start.distances) + 1]).z
        try:
            change = model.problem.solver_change(z)
        except InvfoldError:
            change = None
        if change is not None and (misfit := norm(change)) <= (1 - _MARGIN) * model.radius:
            return Point(z, misfit, piece.frame, (*start.distances, distance), start.end)
        self.dropped += counted
        if counted and change is not None:
            model.replay.confirm(z, change)
        return None
