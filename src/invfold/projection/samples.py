"""Sets of signals, in memory or read one at a time, checked as they are read."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from invfold.errors import InvfoldError

FEWEST_SIGNALS = 8


def real_tensor(data: Any, name: str) -> Tensor:
    """`data` as a floating-point tensor."""
    if not isinstance(data, Tensor):
        try:
            array = np.asarray(data)
            data = torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
        except (TypeError, ValueError) as error:
            raise InvfoldError(
                f"{name} is not an array of numbers. Give a tensor or a NumPy array."
            ) from error
    if data.is_complex():
        raise InvfoldError(f"{name} is complex. Give its real and imaginary parts as two channels.")
    return data if data.is_floating_point() else data.float()


class SampleSet:
    """An array (n, ...), or anything with a length whose items are signals, such as a `Dataset`."""

    def __init__(self, source: Any, name: str) -> None:
        self.source, self.name = source, name
        try:
            self.count = len(source)
        except TypeError as error:
            raise InvfoldError(
                f"The {name} set has no length. Give an array of shape (n, ...) or a map-style Dataset."
            ) from error
        if self.count < FEWEST_SIGNALS:
            raise InvfoldError(
                f"The {name} set has too few samples: {self.count}. Give at least {FEWEST_SIGNALS}, "
                "along the first axis; hundreds are better."
            )
        first = self._item(0)
        self.shape = tuple(first.shape)
        self.dtype = torch.promote_types(first.dtype, torch.float32)
        self.device = first.device
        if not self.shape or 0 in self.shape:
            raise InvfoldError(
                f"The {name} set holds samples of shape {self.shape}. Give an array of shape (n, entries) "
                "for vectors, or (n, channels, height, width) for images."
            )
        self.chunk = max(1, min(4096, 2**19 // math.prod(self.shape)))
        self.in_memory = isinstance(source, Tensor | np.ndarray) and not isinstance(source, np.memmap)
        if self.in_memory:  # Cheap enough to refuse now, and not minutes into training.
            for indices in torch.arange(self.count).split(self.chunk):
                self.read(indices.tolist())

    def read(self, indices: Sequence[int]) -> Tensor:
        """A float32 copy of the signals at these indices."""
        if self.in_memory:
            batch = real_tensor(self.source[list(indices)], f"The {self.name} set")
        else:
            items = [self._item(index) for index in indices]
            for index, item in zip(indices, items, strict=True):
                if item.shape != self.shape:
                    raise InvfoldError(
                        f"{self._label(index)} has shape {tuple(item.shape)}, but the first has "
                        f"{self.shape}. Crop or resize them to one shape."
                    )
            batch = torch.stack([item.float() for item in items])
        batch = batch.detach().float()
        finite = batch.isfinite().flatten(1).all(1)
        if not finite.all():
            index = indices[int(finite.int().argmin())]
            raise InvfoldError(f"{self._label(index)} holds NaN or infinity. Remove or repair it.")
        return batch

    def batches(self, indices: Tensor) -> Iterator[Tensor]:
        """These signals in random order. Batches start small, in case whatever consumes them is slow."""
        order, size = indices[torch.randperm(len(indices))].tolist(), max(1, self.chunk // 16)
        while order:
            yield self.read(order[:size])
            order, size = order[size:], min(2 * size, self.chunk)

    def spread(self, entries: int) -> Tensor:
        """Signals from all over the set, about `entries` numbers in all."""
        count = min(self.count, max(FEWEST_SIGNALS, entries // math.prod(self.shape)))
        return self.read([i * self.count // count for i in range(count)])

    def fingerprint(self) -> str:
        """Tells this set from another, without reading all of it."""
        digest = hashlib.sha256(self.spread(2**20).cpu().contiguous().numpy().tobytes())
        return f"{self.count}:{digest.hexdigest()[:16]}"

    def _item(self, index: int) -> Tensor:
        item = self.source[index]
        if isinstance(item, tuple | list) and len(item) > 0 and np.ndim(item[0]) > 0:
            if isinstance(item, tuple) and any(np.ndim(label) > 0 for label in item[1:]):
                raise InvfoldError(
                    f"{self._label(index)} holds several arrays. Give a Dataset of single signals."
                )
            if all(np.ndim(label) == 0 for label in item[1:]):
                item = item[0]
        return real_tensor(item, self._label(index))

    def _label(self, index: int) -> str:
        names = getattr(self.source, "names", None)
        named = (
            f" ({names[index]})"
            if isinstance(names, list | tuple) and not isinstance(self.source, Tensor)
            else ""
        )
        return f"Sample {index}{named} of the {self.name} set"


def random_patches(images: Sequence[Tensor], count: int, side: int) -> list[Tensor]:
    """`count` patches from the same random places in each of several aligned batches of images."""
    total, height, width = len(images[0]), *images[0].shape[-2:]
    tall, wide = min(side, height), min(side, width)
    places = torch.stack(
        [torch.randint(n, (count,)) for n in (total, height - tall + 1, width - wide + 1)], 1
    )
    return [
        torch.stack([batch[i, ..., top : top + tall, left : left + wide] for i, top, left in places.tolist()])
        for batch in images
    ]
