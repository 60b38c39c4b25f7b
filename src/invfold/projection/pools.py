"""The data of one stage: as much as fits in memory, drawn afresh and moved by the stages before it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from invfold.default_device import callers_default
from invfold.errors import InvfoldError
from invfold.projection.budget import Budget
from invfold.projection.critics import is_image
from invfold.projection.projector import Projector
from invfold.projection.samples import SampleSet, random_patches, real_tensor
from invfold.projection.stage import chunks
from invfold.projection.surrogate import Surrogate

_ENTRIES, _SIGNALS = 2**24, 2**15  # The most that a pool holds of each set.
_TILE, _PATCH, _BATCH = 128, 48, 256
_DRAWING = 0.15  # The share of a stage's time that reading and simulating may take.


@dataclass(frozen=True)
class Pool:
    """Standardised signals. If `paired`, `clean[i]` is the truth behind `current[i]`."""

    clean: Tensor
    start: Tensor
    current: Tensor
    paired: bool
    patchwise: bool

    def batch(self) -> tuple[Tensor, Tensor, Tensor]:
        """Random clean signals, starts and iterates."""
        if self.paired:
            clean, start, current = self._pick([self.clean, self.start, self.current])
        else:
            (clean,), (start, current) = self._pick([self.clean]), self._pick([self.start, self.current])
        return clean, start, current

    def _pick(self, aligned: list[Tensor]) -> list[Tensor]:
        if self.patchwise:
            return random_patches(aligned, 8 if self.clean.device.type == "cpu" else 64, _PATCH)
        count = min(_BATCH, max(4, 2**16 // self.clean[0].numel()))
        rows = torch.randint(len(aligned[0]), (count,))
        return [each[rows] for each in aligned]


class Supply:
    """Draws pools: from two unpaired sets, or from the clean set and something that imitates estimates."""

    def __init__(
        self,
        projector: Projector,
        clean: SampleSet,
        estimates: SampleSet | Surrogate | Callable[[Tensor], Any],
        patchwise: bool,
        seed: int,
    ) -> None:
        self.projector, self.clean, self.estimates, self.patchwise = projector, clean, estimates, patchwise
        order = torch.randperm(clean.count, generator=torch.Generator().manual_seed(seed))
        self.held_out, self.training = order.tensor_split([max(2, clean.count // 10)])

    @torch.no_grad()
    def draw(self, budget: Budget) -> tuple[Pool, Pool]:
        """A pool to fit the critic on, and a small one to choose its step on."""
        entries = min(_ENTRIES, 2**13 * budget.expected_steps)
        if isinstance(self.estimates, SampleSet):
            clean = self._fill(self._signals(self.clean), entries, budget, _DRAWING / 3)
            start, current = self._fill(self._moved(self._signals(self.estimates)), entries, budget, _DRAWING)
            few = max(8, 2**20 // start[0].numel())
            return (
                Pool(clean[0], start, current, False, self.patchwise),
                Pool(clean[0][:few], start[:few], current[:few], False, self.patchwise),
            )
        check = self._fill(self._moved(self._pairs(self.held_out)), entries // 12, budget, _DRAWING / 6)
        fit = self._fill(self._moved(self._pairs(self.training)), entries, budget, _DRAWING)
        return (
            Pool(fit[0], fit[1], fit[2], True, self.patchwise),
            Pool(check[0], check[1], check[2], True, self.patchwise),
        )

    def patches(self, signals: SampleSet, count: int) -> Tensor:
        """Standardised patches from all over a set of images."""
        return self.projector.standardise(random_patches([signals.spread(_ENTRIES)], count, _PATCH)[0])

    def _fill(
        self, stream: Iterator[list[Tensor]], entries: int, budget: Budget, share: float
    ) -> list[Tensor]:
        parts, count = [], 0
        most = min(_SIGNALS, _BATCH * budget.expected_steps)  # Training could not get through more.
        for part in stream:
            parts.append(part)
            count += len(part[0])
            full = count >= most or count * part[0][0].numel() >= entries
            if count >= 4 and (full or not budget.within(share)):
                break
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    def _signals(self, signals: SampleSet) -> Iterator[list[Tensor]]:
        for batch in signals.batches(torch.arange(signals.count)):
            yield self._tiles([batch])

    def _pairs(self, indices: Tensor) -> Iterator[list[Tensor]]:
        """Endless pairs. Once the clean images run out they come again mirrored, with new estimates."""
        assert not isinstance(self.estimates, SampleSet)
        mirrors = [(), (-1,), (-2,), (-2, -1)] if is_image(self.clean.shape) and self.patchwise else [()]
        while True:
            for axes in mirrors:
                for batch in self.clean.batches(indices):
                    batch = batch.flip(axes)
                    if isinstance(self.estimates, Surrogate):
                        (tiles,) = self._tiles([batch])
                        yield [tiles, torch.cat([self.estimates(chunk) for chunk in chunks(tiles)])]
                    else:
                        yield self._tiles([batch, self._simulate(self.estimates, batch)])

    def _simulate(self, estimate: Callable[[Tensor], Any], batch: Tensor) -> Tensor:
        given = batch.to(self.projector.scale.device, self.clean.dtype, copy=True)
        with callers_default():
            result = estimate(given)
        result = real_tensor(result, "What `estimate` returned").detach()
        if result.shape != batch.shape:
            raise InvfoldError(
                f"`estimate` turned shape {tuple(batch.shape)} into {tuple(result.shape)}. It must return "
                "reconstructions, shaped like the clean signals, and not measurements."
            )
        if not result.isfinite().all():
            raise InvfoldError("`estimate` returned NaN or infinity. Check the solver inside it.")
        return result

    def _tiles(self, aligned: list[Tensor]) -> list[Tensor]:
        """Standardise, and cut large images up, so that a pool holds parts of many."""
        height, width = aligned[0].shape[-2:]
        if self.patchwise and height * width > 2 * _TILE**2:
            aligned = random_patches(aligned, len(aligned[0]) * min(16, height * width // _TILE**2), _TILE)
        return [self.projector.standardise(each) for each in aligned]

    def _moved(self, stream: Iterator[list[Tensor]]) -> Iterator[list[Tensor]]:
        """Append the latest iterate of each part's last column."""
        for part in stream:
            yield [*part, torch.cat([list(self.projector.iterates(chunk))[-1] for chunk in chunks(part[-1])])]


def clean_statistics(clean: SampleSet) -> tuple[Tensor, Tensor]:
    """The mean (of each channel, for images) and the deviation that standardise signals."""
    signals = clean.spread(2**22).double()
    centre = signals.mean(0)
    if is_image(clean.shape):
        centre = centre.mean((-2, -1), keepdim=True)
    scale = (signals - centre).square().mean().sqrt()
    if not 0 < scale.float() < math.inf:
        raise InvfoldError("The clean signals do not vary. Give a set of different examples.")
    return centre.float(), scale.float()
