"""Find something to look at in tensors of any shape: an image, a signal or a number."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from scipy.ndimage import uniform_filter
from torch import Tensor

from invfold.jacobian.space import is_inexact
from invfold.stability.results import Tensors

SHORT_AXIS = 4  # An axis this short counts channels or items, not positions.
Box = tuple[slice, slice]


@dataclass(frozen=True)
class View:
    """One slice of one tensor. Calling it picks that slice out of anything with the same structure.

    Attributes:
        path: The keys and indices that lead to the tensor.
        shape: The tensor's shape.
        plane: The axes that are drawn: two for an image, one for a signal, none for a number.
        channel: The axis that holds colours, or real and imaginary parts.
        values: What an entry is. A "pair" is a complex number kept in two real channels.
        index: Which slice, counted over all the other axes.
    """

    path: tuple[Any, ...]
    shape: tuple[int, ...]
    plane: tuple[int, ...]
    channel: int | None
    values: Literal["real", "colour", "complex", "pair"]
    index: int = 0

    @property
    def kind(self) -> str:
        return ("number", "signal", "image")[len(self.plane)]

    @property
    def size(self) -> tuple[int, int]:
        height, width = (1, 1, *(self.shape[axis] for axis in self.plane))[-2:]
        return height, width

    @property
    def name(self) -> str:
        """Which tensor and slice this is; empty where there is only one."""
        parts = ["".join(f"[{key!r}]" for key in self.path)] if self.path else []
        if (count := math.prod(self.shape[axis] for axis in self._other_axes)) > 1:
            parts.append(f"slice {self.index} of 0–{count - 1}")
        return ", ".join(parts)

    @property
    def _other_axes(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in (*self.plane, self.channel)]

    def __call__(self, tensors: Tensors) -> np.ndarray:
        """The slice in float64, (*leading axes, height, width, channels)."""
        return self.slices(tensors)[..., self.index, :, :, :].cpu().double().numpy()

    def slices(self, tensors: Tensors) -> Tensor:
        """Every slice, (*leading axes, slices, height, width, channels)."""
        for key in self.path:
            tensors = tensors[key]
        tensor = torch.as_tensor(tensors).detach()
        tensor = tensor if is_inexact(tensor.dtype) else tensor.double()  # So that slices can be subtracted.
        leading = tensor.ndim - len(self.shape)
        order = [*self._other_axes, *self.plane, *([] if self.channel is None else [self.channel])]
        tensor = tensor.permute([*range(leading), *(leading + axis for axis in order)])
        if self.values == "complex":  # The truth and the per-pixel maps can be real all the same.
            tensor = torch.view_as_real(
                tensor.resolve_conj() if tensor.is_complex() else tensor.double() + 0j
            )
        elif tensor.is_complex():
            tensor = tensor.abs()
        channels = {"real": 1, "colour": 3}.get(self.values, 2)
        return tensor.reshape(*tensor.shape[:leading], -1, *self.size, channels)


def ranked_views(tensors: Tensors, sizes: Callable[[View], Tensor], limit: int = 1) -> list[View]:
    """The `limit` views of `tensors` for which `sizes`, shaped like `View.slices`, is largest in norm.

    Every tensor gets its best slice in before any gets a second one.
    """
    scored = []
    for path, tensor in _leaves(tensors):
        view = _first_view(path, tensor)
        norms, indices = sizes(view).cpu().double().flatten(1).norm(dim=1).sort(descending=True, stable=True)
        for place, index in enumerate(indices[:limit].tolist()):
            scored.append((place > 0, -float(norms[place]), replace(view, index=index)))
    return [view for *_, view in sorted(scored, key=lambda entry: entry[:2])[:limit]]


def visible(array: np.ndarray) -> np.ndarray:
    """What is drawn of a view: its colours, its values, or the magnitude of complex ones."""
    return array if array.shape[-1] == 3 else visible_change(array)


def visible_change(change: np.ndarray) -> np.ndarray:
    """Signed for one channel. For several, the norm over them, so that a change of phase or hue shows."""
    return change[..., 0] if change.shape[-1] == 1 else magnitude(change)


def magnitude(array: np.ndarray) -> np.ndarray:
    return np.linalg.norm(array, axis=-1)


def value_range(*arrays: np.ndarray) -> tuple[float, float]:
    """The ends of a grey scale that holds all these views, apart even if they are constant."""
    low, high = min(visible(a).min() for a in arrays), max(visible(a).max() for a in arrays)
    margin = 0.0 if high > low else abs(high) or 1.0
    return float(low - margin), float(high + margin)


def busiest_boxes(change: np.ndarray, size: tuple[int, int], count: int = 1) -> list[Box]:
    """Boxes around the places where a view's change is largest, each away from those before."""
    energy = np.square(change).sum(-1)
    size = (min(size[0], energy.shape[0]), min(size[1], energy.shape[1]))
    # A filter narrower than the box puts the peak in its middle.
    score = uniform_filter(energy, [max(1, min(side // 3, 15)) for side in size], mode="constant")
    boxes = []
    for _ in range(count):
        peak = np.unravel_index(score.argmax(), score.shape)
        top, left = (
            int(np.clip(p - s // 2, 0, n - s)) for p, s, n in zip(peak, size, score.shape, strict=True)
        )
        boxes.append((slice(top, top + size[0]), slice(left, left + size[1])))
        near = [slice(max(0, c - s // 2), c + s + s // 2) for c, s in zip((top, left), size, strict=True)]
        score[tuple(near)] = -np.inf
    return boxes


def _leaves(tensors: Tensors, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    if isinstance(tensors, dict | tuple | list):
        for key, branch in tensors.items() if isinstance(tensors, dict) else enumerate(tensors):
            yield from _leaves(branch, (*path, key))
    elif tensors is not None and (tensor := torch.as_tensor(tensors)).numel():
        yield path, tensor


def _first_view(path: tuple[Any, ...], tensor: Tensor) -> View:
    shape = tuple(tensor.shape)
    long_axes = [axis for axis, length in enumerate(shape) if length > SHORT_AXIS]
    plane = tuple((long_axes or [axis for axis, length in enumerate(shape) if length > 1])[-2:])
    if tensor.is_complex():
        return View(path, shape, plane, None, "complex")
    if len(plane) == 2:
        # Channels follow the batch axis, as in torch, or come last, as in image files and view_as_real.
        for axis in (1 if len(shape) > 3 else 0, len(shape) - 1):
            if axis not in plane and shape[axis] in (2, 3):
                return View(path, shape, plane, axis, "pair" if shape[axis] == 2 else "colour")
    return View(path, shape, plane, None, "real")
