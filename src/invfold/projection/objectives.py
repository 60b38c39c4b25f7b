"""What a critic is trained to minimise. Each is a module, so that DDP can wrap it."""

import torch
from torch import Tensor, nn

from invfold.projection.critics import gradients, is_image, values
from invfold.projection.stage import per_signal

_PENALTY = 20.0


class Wasserstein(nn.Module):
    """The paper's objective, for unpaired batches: J low on clean signals and high on estimates."""

    def __init__(self, critic: nn.Module) -> None:
        super().__init__()
        self.critic = critic

    def forward(self, clean: Tensor, start: Tensor, current: Tensor) -> Tensor:
        low, high = values(self.critic, torch.cat([clean, current])).chunk(2)
        slopes = gradients(self.critic, between(clean, current)).flatten(1).norm(dim=1)
        too_steep = (slopes - 1).relu().square().mean()
        # Holding J at zero on the clean set makes it the distance to that set. Without this, its
        # gradient would also slide estimates along the set, until the two densities matched.
        pinned = 0.1 * low.square().mean() if is_image(clean.shape[1:]) else 4 * low.abs().mean()
        return low.mean() - high.mean() + _PENALTY * too_steep + pinned


class PairedStep(nn.Module):
    """For pairs: the squared error that is left after an update with a step of length `reach`.

    Expanded, this is -2 <grad J(u), u - x> / reach + |grad J(u)|^2: the paper's J(x) - J(u) to first
    order, and a penalty on the slope. Its minimiser points at the mean of the truths that could lie
    behind u, which lowers the error, where the paper's points at a typical one, which need not.
    """

    def __init__(self, critic: nn.Module, anchor: float, reach: float) -> None:
        super().__init__()
        self.critic, self.anchor, self.reach = critic, anchor, reach

    def forward(self, clean: Tensor, start: Tensor, current: Tensor) -> Tensor:
        wanted = ideal_step(clean, start, current, self.anchor) / self.reach
        error = gradients(self.critic, current) - wanted / current[0].numel() ** 0.5
        return error.square().sum() / len(error)


def ideal_step(clean: Tensor, start: Tensor, current: Tensor, anchor: float) -> Tensor:
    """The step after which the Halpern update would land on the truth."""
    return current - (clean - anchor * start) / (1 - anchor)


def between(clean: Tensor, current: Tensor) -> Tensor:
    """Random points on the segments that join the two batches."""
    return torch.lerp(clean, current, per_signal(torch.rand(len(clean)).to(clean), clean))
