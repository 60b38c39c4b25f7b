"""Solvers that use what was learnt together with the measurements.

`physics` is anything with `A` and `A_adjoint`, such as a deepinv `LinearPhysics`.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from invfold.errors import InvfoldError
from invfold.projection.projector import Projector
from invfold.projection.stage import Stage
from invfold.projection.training import train_projector


def projected_gradient(
    projector: Callable[[Tensor], Tensor],
    y: Tensor,
    physics: Any,
    start: Tensor,
    iterations: int = 10,
    relaxation: float = 0.1,
    step: float = 1.0,
) -> Tensor:
    """Relaxed projected gradient: u <- (1 - relaxation) u + relaxation P(u - step A^T (A u - y)).

    A trained projector moves its own output again, so keep `iterations` * `relaxation` near 1.

    Args:
        projector: P.
        y: A batch of measurements.
        physics: The linear operator A.
        start: The first estimates.
        iterations: How many updates to make.
        relaxation: The share of each update that is taken.
        step: The step on the data misfit, under 2 / |A|^2.
    """
    if iterations < 0 or not 0 < relaxation <= 1 or not step >= 0:
        raise InvfoldError("Give iterations >= 0, a relaxation above 0 and at most 1, and step >= 0.")
    estimate = start
    for _ in range(iterations):
        descended = estimate - step * physics.A_adjoint(physics.A(estimate) - y)
        estimate = estimate.lerp(projector(descended), relaxation)
    return estimate


class AdversarialRegularizer(nn.Module):
    """The baseline of Lunz, Öktem and Schönlieb: descent on |A u - y|^2 / 2 + weight * J(u), for a critic J.

    Args:
        clean: Clean signals.
        estimates: Unrelated reconstructions.
        **training: The budget, seed and so on, as for `train_projector`.
    """

    def __init__(self, clean: Any, estimates: Any, **training: Any) -> None:
        super().__init__()
        self.trained: Projector = train_projector(clean, estimates, stages=1, surrogate=False, **training)

    def forward(
        self,
        y: Tensor,
        physics: Any,
        start: Tensor,
        weight: float,
        iterations: int,
        step: float = 1.0,
        bounds: tuple[float, float] | None = None,
    ) -> Tensor:
        """The estimates after `iterations` steps of descent from `start`."""
        descent = self.iterates(y, physics, start, weight, step, bounds)
        for _ in range(iterations):
            start = next(descent)
        return start

    def iterates(
        self,
        y: Tensor,
        physics: Any,
        start: Tensor,
        weight: float,
        step: float = 1.0,
        bounds: tuple[float, float] | None = None,
    ) -> Iterator[Tensor]:
        """The estimates after each step, without end.

        J is 1-Lipschitz, so `weight` is a length. `bounds` are the least and greatest value of an entry.
        """
        estimate = start
        while True:
            gradient = physics.A_adjoint(physics.A(estimate) - y)
            for stage in self.trained.stages:  # None, if the critic could not tell the sets apart.
                assert isinstance(stage, Stage)
                gradient = gradient + weight * stage.gradient(self.trained.standardise(estimate)).to(estimate)
            estimate = estimate - step * gradient
            if bounds is not None:
                estimate = estimate.clamp(*bounds)
            yield estimate
