"""Follow one curve of least misfit outward, with steps as long as its shape allows, until it ends.

A frame is an orthonormal set of rows, at first the singular vectors V. The curve of level k moves along
row k, holds the rows before it still, and leaves all else free to lower the misfit.
"""

import bisect
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from invfold.jacobian.space import norm
from invfold.uncertainty.model import Fit, Model

# A curve has reached the radius once its misfit is within this fraction of it.
_NEAR = 1e-3
# The corrector's move over the step's length: what steps are sized for, and what is refused.
_GOOD_BEND, _BAD_BEND = 0.05, 0.3
# The cosine between the curve and its frame's row at which the frame is turned, well before a fold.
_STEEP = 0.5
_MOST_ATTEMPTS = 400


@dataclass
class Piece:
    """A stretch of the curve within one frame: its first tangent, and its points by length of path."""

    frame: Tensor
    first_tangent: Tensor
    lengths: list[float]
    points: list[Tensor]

    def predict(self, length: float) -> tuple[Tensor, Tensor]:
        """The point at `length` and the unit tangent there, from a polynomial through the nearest points."""
        # A cubic is the better between points, but beyond them it amplifies their errors too much.
        order = 4 if length < self.lengths[-1] else 3
        first = max(0, min(bisect.bisect(self.lengths, length) - 2, len(self.lengths) - order))
        known, offsets = (
            self.points[first : first + order],
            np.array(self.lengths[first : first + order]) - length,
        )
        unit = np.abs(offsets).max() or 1.0
        powers = np.arange(min(order, len(known) + 1))
        conditions = (offsets[:, None] / unit) ** powers
        if len(known) < order:
            slope = powers * (offsets[0] / unit) ** np.maximum(powers - 1, 0)
            known, conditions = [*known, self.first_tangent * unit], np.vstack([conditions, slope])
        point, tangent = torch.from_numpy(np.linalg.inv(conditions)[:2]).to(known[0]) @ torch.stack(known)
        return point, tangent / norm(tangent)

    def append(self, length: float, point: Tensor) -> None:
        # Two points that nearly coincide would make the polynomial swing.
        if len(self.points) > 1 and length - self.lengths[-1] < 0.2 * (self.lengths[-1] - self.lengths[-2]):
            del self.lengths[-1], self.points[-1]
        self.lengths.append(length)
        self.points.append(point)


@dataclass
class Curve:
    """`end` is one of the reasons listed in `UncertaintyManifold.ends`."""

    pieces: list[Piece]
    length: float
    end: str

    def piece_at(self, length: float) -> Piece:
        return next(piece for piece in reversed(self.pieces) if piece.lengths[0] <= length)


def follow(
    model: Model, start: Fit, frame: Tensor, level: int, tangent: Tensor, slope: float, cap: float
) -> Curve:
    """The curve that leaves `start` along the unit `tangent`, in which direction J has the gain `slope`."""

    def rise(misfit: float) -> float:
        """In a linear model, this grows in proportion to the length of path."""
        return math.sqrt(max(misfit**2 - start.misfit**2, 0))

    goal = rise((1 - _NEAR / 2) * model.radius)
    pieces = [Piece(frame, tangent, [0.0], [start.z])]
    here, length, heading, growth = start, 0.0, tangent, 3.0
    step = min(0.1 * model.problem.scale, cap / 4, goal / (2 * slope) if slope else cap)
    shortest = 1e-8 * step
    for _ in range(_MOST_ATTEMPTS):
        if here.misfit >= (1 - _NEAR) * model.radius:
            return Curve(pieces, length, "radius")
        if length >= cap:
            return Curve(pieces, cap, "cap")
        if step < max(shortest, 1e-5 * length):
            break
        piece, step = pieces[-1], min(step, 1.001 * cap - length)
        guess, ahead = piece.predict(length + step)
        steep = abs(ahead @ piece.frame[level]) < _STEEP
        if ahead @ heading < 0.8 or (steep and abs(heading @ piece.frame[level]) > 0.99):
            step /= 2
            continue
        if steep:
            turned = _turned(piece.frame, level, heading)
            here, heading = _begin_piece(model, pieces, here, turned, level, step)
            continue
        fixed = piece.frame[: level + 1]
        if len(pieces) > 1 and heading @ tangent > 0 and _closes(model, piece, start.z, step, fixed):
            piece.append(length + norm(start.z - here.z), start.z)
            return Curve(pieces, piece.lengths[-1], "closed")

        fit = model.correct(guess, fixed)
        bend, climb = norm(fit.z - guess) / step, rise(fit.misfit) - rise(here.misfit)
        if fit.misfit > model.radius:
            fraction = (goal - rise(here.misfit)) / climb if math.isfinite(climb) else 0.4
            step, growth = step * min(max(fraction, 0.1), 0.99), 1.0
        elif fit.guess_misfit > model.radius and (
            bend > _BAD_BEND or model.crosses_a_ridge(here.z, guess, fit.z)
        ):  # The step left its valley, and the corrector may have found another.
            step, growth = step / 2, 1.0
            if len(piece.points) > 1 and step < 0.1 * (length - piece.lengths[-2]):
                # The points behind are too far apart to say where the curve is heading.
                here, heading = _begin_piece(model, pieces, here, piece.frame, level, step)
        else:
            length, here = length + norm(fit.z - here.z), fit
            piece.append(length, here.z)
            heading = piece.predict(length)[1]
            to_goal = (goal - rise(here.misfit)) / climb if climb > 0 else math.inf
            step *= min(max(math.sqrt(_GOOD_BEND / max(bend, 1e-9)), 1), growth, to_goal)
            growth = 3.0
    return Curve(pieces, min(length, cap), "radius" if here.misfit > 0.9 * model.radius else "stalled")


def _begin_piece(
    model: Model, pieces: list[Piece], here: Fit, frame: Tensor, level: int, step: float
) -> tuple[Fit, Tensor]:
    """Add a piece that starts at the bottom of the valley in `frame`. Returns that point and its tangent."""
    fixed, length = frame[: level + 1], pieces[-1].lengths[-1]
    here = model.correct(here.z, fixed)
    tangent, _ = model.tangent(here.z, pieces[-1].predict(length)[1], fixed, step)
    pieces.append(Piece(frame, tangent, [length], [here.z]))
    return here, tangent


def _turned(frame: Tensor, level: int, heading: Tensor) -> Tensor:
    """The frame after the least rotation that lays its row `level` along `heading`."""
    old = frame[level]
    new = heading - frame[:level] @ heading @ frame[:level]
    new = new / math.copysign(norm(new), (new @ old).item())
    turned = frame - torch.outer(frame @ new / (1 + old @ new), old + new)
    turned[level] = new
    return turned


def _closes(model: Model, piece: Piece, start: Tensor, step: float, fixed: Tensor) -> bool:
    """Whether the next step passes through `start`, and not merely near it, as a spiral's would."""
    gap = norm(start - piece.points[-1])
    guess, _ = piece.predict(piece.lengths[-1] + gap)
    if gap > 1.2 * step or norm(guess - start) > _BAD_BEND * gap:
        return False
    level_with_start = guess + fixed @ (start - guess) @ fixed
    return norm(model.correct(level_with_start, fixed).z - start) <= 1e-3 * step
