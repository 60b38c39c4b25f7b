"""A projector in deepinv's plug-and-play algorithms."""

from typing import Any

from deepinv.models import Denoiser
from deepinv.optim import PnP
from torch import Tensor

from invfold.projection.projector import Projector


class ProjectorDenoiser(Denoiser):
    """A projector as a deepinv denoiser. A projection has no noise level, so `sigma` is ignored."""

    def __init__(self, projector: Projector) -> None:
        super().__init__()
        self.projector = projector

    def forward(self, x: Tensor, sigma: Any = None, **kwargs: Any) -> Tensor:
        return self.projector(x)


class ProjectorPrior(PnP):
    """A projector as a deepinv prior: the projection is the proximal map of the clean set's indicator."""

    def __init__(self, projector: Projector) -> None:
        super().__init__(ProjectorDenoiser(projector))
