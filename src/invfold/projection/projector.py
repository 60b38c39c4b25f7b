"""A trained adversarial projection."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from invfold.atomic import PathLike
from invfold.errors import InvfoldError
from invfold.projection.critics import ImageCritic, is_image
from invfold.projection.samples import real_tensor
from invfold.projection.stage import Stage, chunks


class Projector(nn.Module):
    """Moves estimates towards the set of clean signals, without measurements. Made by `train_projector`.

    `projector(u)` takes a batch, (n, *shape), as a tensor or an array, and returns a tensor of that shape.
    Signals in a batch do not affect each other. It works under `no_grad`, and is differentiable outside it.
    With the default image critic, height and width are free.

    Attributes:
        shape: The shape of the signals that it was trained on.
        stages: One critic and step size for each update.
        anchor: Update k pulls back towards the input with weight `anchor` / k.
        relaxation: The share of the whole move that is made, from 0 to 1. It is under 1 where training
            had reason to doubt the move.
        record: The settings and findings of training, as JSON values.
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...], centre: Tensor, scale: Tensor, anchor: float) -> None:
        super().__init__()
        self.shape, self.anchor, self.relaxation = tuple(shape), anchor, 1.0
        self.record: dict[str, Any] = {}
        self.stages = nn.ModuleList()
        self.register_buffer("centre", centre)
        self.register_buffer("scale", scale)

    def forward(self, estimates: Any) -> Tensor:
        """The projection of each estimate."""
        batch = self._checked(estimates)
        return torch.cat([self._path(chunk)[-1] for chunk in chunks(batch)])

    def trajectory(self, estimates: Any) -> Tensor:
        """The input and each iterate after it, (stages + 1, n, *shape). The last is the projection."""
        batch = self._checked(estimates)
        return torch.cat([torch.stack(self._path(chunk)) for chunk in chunks(batch)], 1)

    def distance(self, estimates: Any) -> Tensor:
        """The estimated distance from each estimate to the clean set, |u - P(u)|, as (n,)."""
        batch = self._checked(estimates)
        return ((batch - self(batch)) / self.scale.item()).flatten(1).norm(dim=1) * self.scale.item()

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write versioned safetensors, which `invfold.load` and `Projector.load` restore."""
        from invfold.files.weights import save_projector

        save_projector(self, path, overwrite)

    @staticmethod
    def load(path: PathLike, critic: nn.Module | None = None) -> "Projector":
        """Read a saved projector. If it was trained with your own critic, give a module of that kind."""
        from invfold.files.weights import load_projector

        return load_projector(path, critic)

    def train(self, mode: bool = True) -> "Projector":
        """Stay in evaluation mode, so that a model that holds a projector cannot change what it computes."""
        return super().train(False)

    def standardise(self, signals: Tensor) -> Tensor:
        """Signals as the critics see them: less the clean mean, over the clean deviation."""
        return (signals.to(self.scale) - self.centre) / self.scale

    def iterates(self, start: Tensor) -> Iterator[Tensor]:
        """The Halpern iterates of standardised signals, the start included, before any relaxation."""
        current = start
        yield current
        for k, stage in enumerate(self.stages, 1):
            current = stage(current, start, self.anchor / k)
            yield current

    def _path(self, batch: Tensor) -> list[Tensor]:
        if len(batch) == 0:
            return [batch] * (len(self.stages) + 1)
        start = self.standardise(batch)
        # Adding the move to the input keeps the input's own precision.
        return [
            batch + (self.relaxation * self.scale * (each - start)).to(batch) for each in self.iterates(start)
        ]

    def _checked(self, estimates: Any) -> Tensor:
        batch = real_tensor(estimates, "The projector's input")
        given, wanted = tuple(batch.shape[1:]), ", ".join(map(str, self.shape))
        fits = given == self.shape
        if is_image(self.shape) and all(_any_size(stage) for stage in self.stages):
            channels = self.shape[:-2] or (1,)
            wanted = f"{channels[0]}, height, width"
            plain = len(given) == 2 and channels == (1,)
            fits = (plain or given[:-2] == channels) and min(given) > 0
        if not fits:
            raise InvfoldError(
                f"The projector got shape {tuple(batch.shape)}. Give a batch of shape (n, {wanted}); "
                "for one signal, use u[None]."
            )
        return batch


def _any_size(stage: nn.Module) -> bool:
    return isinstance(stage, Stage) and isinstance(stage.critic, ImageCritic)
