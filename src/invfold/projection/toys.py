"""Sets whose exact projection is known, to show and to test a projector."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from invfold.seeding import seeded


@dataclass(frozen=True)
class Toy:
    """A clean set, a cloud of estimates around it, and the exact projection."""

    draw_clean: Callable[[int], Tensor]
    draw_estimates: Callable[[int], Tensor]
    project: Callable[[Tensor], Tensor]

    def sets(self, count: int, seed: int) -> tuple[Tensor, Tensor]:
        """Unrelated clean points and estimates."""
        with seeded(seed):
            return self.draw_clean(count), self.draw_estimates(count)

    def distance_left(self, start: Tensor, end: Tensor) -> float:
        """The mean distance from `end` to the exact projection of `start`, over that from `start`."""
        exact = self.project(start)
        return float((end - exact).norm(dim=1).mean() / (start - exact).norm(dim=1).mean())


def _on_circle(angles: Tensor) -> Tensor:
    return torch.stack([angles.cos(), angles.sin()], 1)


def _box(count: int, low: list[float], high: list[float]) -> Tensor:
    return torch.lerp(torch.tensor(low), torch.tensor(high), torch.rand(count, len(low)))


def _onto_half_circle(points: Tensor) -> Tensor:
    return _on_circle(torch.atan2(points[:, 1].relu(), points[:, 0]).abs())


# Two orthonormal directions in five dimensions, along no axis.
_PLANE = torch.tensor([[1.0, 1, 1, 1, 1], [2, 1, 0, -1, -2]]) / torch.tensor([[5.0], [10]]).sqrt()

TOYS = {
    "half-circle": Toy(
        lambda n: _on_circle(math.pi * torch.rand(n)),
        lambda n: _box(n, [-2.0, -0.5], [2.0, 2.0]),
        _onto_half_circle,
    ),
    "disc": Toy(
        lambda n: torch.rand(n, 1).sqrt() * _on_circle(2 * math.pi * torch.rand(n)),
        lambda n: _box(n, [-2.0, -2.0], [3.0, 3.0]),
        lambda u: u / u.norm(dim=1, keepdim=True).clamp(min=1),
    ),
    "square": Toy(
        lambda n: _box(n, [-1.0, -1.0], [1.0, 1.0]) @ _PLANE,
        lambda n: torch.randn(n, 5),
        lambda u: (u @ _PLANE.T).clamp(-1, 1) @ _PLANE,
    ),
}
