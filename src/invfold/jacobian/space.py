"""Nested real or complex tensors, seen as one real vector."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray | np.floating)


def _is_sequence(item: Any) -> bool:
    # Duck-typed, since containers such as deepinv's TensorList are no Sequence.
    return hasattr(item, "__len__") and hasattr(item, "__getitem__") and not isinstance(item, str | bytes)


def map_tensors(function: Callable[..., Any], tree: Any, *others: Any, keep_types: bool = False) -> Any:
    """Apply `function` to the arrays of `tree`, and to the matching parts of `others`.

    The result is made of plain tuples, lists and dicts with None for what is no array,
    unless `keep_types` asks for the containers and the other items as they were.
    """
    if _is_array(tree):
        return function(tree, *others)

    def part(key: Any) -> Any:
        return map_tensors(function, tree[key], *(other[key] for other in others), keep_types=keep_types)

    if isinstance(tree, Mapping):
        return {key: part(key) for key in tree}
    if not _is_sequence(tree):
        return tree if keep_types else None
    items = [part(index) for index in range(len(tree))]
    if keep_types:
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    return tuple(items) if isinstance(tree, tuple) else items


def as_tensor(array: Any) -> Tensor:
    """A plain dense tensor with the array's values, outside any autograd graph."""
    if isinstance(array, Tensor):
        return array.detach().as_subclass(Tensor) if array.layout == torch.strided else array.to_dense()
    array = np.asarray(array)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def leaves(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(lambda array: found.append(as_tensor(array)), tree)
    return found


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def at_least(dtype: torch.dtype, precision: torch.dtype) -> torch.dtype:
    """A real or complex `dtype` raised to the real `precision`; other types as they are."""
    return torch.promote_types(dtype, precision) if is_inexact(dtype) else dtype


def norm(vector: Tensor) -> float:
    """In float64, where the squares of neither tiny nor huge data leave the range."""
    return torch.linalg.vector_norm(vector, dtype=torch.float64).item()


def unit(vector: Tensor) -> Tensor:
    return vector / max(norm(vector), torch.finfo(vector.dtype).tiny)


def same_but_for_unit_axes(one: Sequence[int], other: Sequence[int]) -> bool:
    return [n for n in one if n != 1] == [n for n in other if n != 1]


class Space:
    """The real vector space of everything with the structure and shapes of `example`."""

    def __init__(self, example: Any) -> None:
        parts = leaves(example)
        self.structure = map_tensors(lambda _: torch.empty(0), example)
        self.shapes = [part.shape for part in parts]
        self.dtypes = [part.dtype for part in parts]
        self.sizes = [part.numel() * (1 + part.is_complex()) for part in parts]
        self.size = sum(self.sizes)
        self.device = parts[0].device
        double = any(dtype in (torch.float64, torch.complex128) for dtype in self.dtypes)
        self.dtype = torch.float64 if double else torch.float32

    def flatten(self, parts: Sequence[Tensor]) -> Tensor:
        """One vector, in this space's precision or the parts' own if that is higher."""
        real = [torch.view_as_real(part.resolve_conj()) if part.is_complex() else part for part in parts]
        flat = [
            part.reshape(-1).to(self.device, torch.promote_types(part.dtype, self.dtype)) for part in real
        ]
        return flat[0] if len(flat) == 1 else torch.cat(flat)

    def split(self, vectors: Tensor) -> list[Tensor]:
        """Undo `flatten` along the last axis, keeping the vectors' precision."""
        parts = []
        for piece, shape, dtype in zip(vectors.split(self.sizes, -1), self.shapes, self.dtypes, strict=True):
            if dtype.is_complex:
                piece = torch.complex(piece[..., 0::2], piece[..., 1::2])
            parts.append(piece.reshape((*vectors.shape[:-1], *shape)))
        return parts

    def assemble(self, parts: Sequence[Tensor]) -> Any:
        remaining = iter(parts)
        return map_tensors(lambda _: next(remaining), self.structure)

    def unflatten(self, vectors: Tensor) -> Any:
        return self.assemble(self.split(vectors))

    def magnitudes(self, squares: Tensor) -> Any:
        """The root of per-coordinate squares, with real and imaginary parts added first."""
        return self.assemble([(p.real + p.imag if p.is_complex() else p).sqrt() for p in self.split(squares)])
