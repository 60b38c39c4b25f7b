"""One stage of a projector: a critic, its step size, and the Halpern update."""

import math

import torch
from torch import Tensor, nn

from invfold.projection.critics import gradients, values


class Stage(nn.Module):
    """A critic J, scaled to be 1-Lipschitz, and the step to take down its gradient.

    A stage works on standardised signals. Lengths are stored per root of the number of entries, so that
    they carry over to images of another size.

    Attributes:
        lipschitz: The network's steepest slope on the training data. J is the network divided by it.
        level: The mean of J over the clean signals.
        mean_step: The part of the step that all signals share.
        sample_step: The factor on each signal's own height above `level`.
    """

    lipschitz: Tensor
    level: Tensor
    mean_step: Tensor
    sample_step: Tensor

    def __init__(self, critic: nn.Module) -> None:
        super().__init__()
        self.critic = critic
        self.register_buffer("lipschitz", torch.ones(()))
        for name in ("level", "mean_step", "sample_step"):
            self.register_buffer(name, torch.zeros(()))

    def height(self, signals: Tensor) -> Tensor:
        """J(u) less its mean over the clean signals."""
        return values(self.critic, signals) / self.lipschitz - self.level * root_size(signals)

    def gradient(self, signals: Tensor) -> Tensor:
        return gradients(self.critic, signals) / self.lipschitz

    def step(self, signals: Tensor) -> Tensor:
        """lambda grad J(u)."""
        size = self.mean_step * root_size(signals)
        if self.sample_step != 0:
            size = per_signal(size + self.sample_step * self.height(signals).relu(), signals)
        return size * self.gradient(signals)

    def forward(self, current: Tensor, start: Tensor, anchor: float) -> Tensor:
        """Step 3, the Halpern update: a step down the critic, then a pull back towards the start."""
        return anchor * start + (1 - anchor) * (current - self.step(current))


def root_size(signals: Tensor) -> float:
    return math.sqrt(math.prod(signals.shape[1:]))


def per_signal(numbers: Tensor, signals: Tensor) -> Tensor:
    """Shape one number for each signal so that it multiplies that signal."""
    return numbers.reshape(-1, *[1] * (signals.ndim - 1))


def chunks(signals: Tensor) -> tuple[Tensor, ...]:
    """Split a batch into pieces whose activations stay in a processor's cache, or fill a GPU."""
    entries = 2**17 if signals.device.type == "cpu" else 2**22
    return signals.split(max(1, entries // math.prod(signals.shape[1:])))
