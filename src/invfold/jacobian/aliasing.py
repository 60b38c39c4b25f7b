"""Follow the contents of memory through views and in-place writes.

Tensors are known by storage and layout, never by identity, so `detach`, `.data` and the tensors that
autograd saves are all the same value. Tape values have no layout of their own: a replay is free to
choose any. Where a solver relies on its layout, the tape spells that out on a flat buffer.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from invfold.jacobian.operations import Overwrite, Window, reinterpret
from invfold.jacobian.tape import Node, Value

aten = torch.ops.aten


class Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    conjugated: bool
    negated: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        offset = int(tensor.storage_offset())
        return cls(tensor.shape, tensor.stride(), offset, tensor.dtype, tensor.is_conj(), tensor.is_neg())

    @property
    def window(self) -> Window:
        return Window(tuple(self.shape), self.stride, self.offset)

    def memory_order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -self.stride[axis])

    def fills(self, nbytes: int) -> bool:
        """Whether it shows each of a storage's bytes exactly once."""
        expected = 1
        for axis in reversed(self.memory_order()):
            if self.shape[axis] != 1 and self.stride[axis] != expected:
                return False
            expected *= self.shape[axis]
        return expected * self.dtype.itemsize == nbytes


@dataclass
class Contents:
    """What a storage holds now: `base` defines all of it, and `views` are the values read so far."""

    # A weak reference keeps the storage's address from being reused, without keeping its data.
    storage: StorageWeakRef
    base: Layout
    views: dict[Layout, Value]


def storage_key(tensor: Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else None


class Memory:
    """The tape value of every tensor. Storages that depend on the input are active; others are constants."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._active: dict[int | None, Contents] = {}
        self._constants: dict[Any, Contents] = {}
        self._borrowed: dict[int | None, list[Value]] = {}
        self._next_sweep = 0

    def emit(self, op: Any, args: list[Any], like: Value) -> Value:
        self.nodes.append(Node(op, args, {}, [result := Value.like(like)]))
        return result

    def is_active(self, tensor: Tensor) -> bool:
        return storage_key(tensor) in self._active

    def define(self, tensor: Tensor, value: Value) -> None:
        """`tensor` is new, or a view of an active one, and holds `value`."""
        key, layout = storage_key(tensor), Layout.of(tensor)
        if key in self._active:
            self._active[key].views.setdefault(layout, value)
        else:
            self._active[key] = Contents(StorageWeakRef(tensor.untyped_storage()), layout, {layout: value})
            self._forget_freed()

    def _forget_freed(self) -> None:
        """A weak reference pins a few bytes beside the freed data, and glibc then cannot reuse that block."""
        if len(self._active) >= self._next_sweep:
            self._active = {key: held for key, held in self._active.items() if not held.storage.expired()}
            self._next_sweep = len(self._active) * 5 // 4 + 4

    def read(self, tensor: Tensor, borrow: bool = False) -> Value:
        """The value of `tensor`. A constant is copied now, or if borrowed only before it is written to."""
        contents = self._active.get(storage_key(tensor))
        if contents is None:
            return self._constant(tensor, borrow)
        layout = Layout.of(tensor)
        if layout not in contents.views:
            shown = self._flat(tensor)
            if (shown.shape, layout.stride) != (layout.shape, (1,)):
                shown = self.emit(layout.window, [shown], Value.like(tensor))
            contents.views[layout] = self._apply_flags(shown, layout)
        return contents.views[layout]

    def before_write(self, tensor: Tensor) -> None:
        key = storage_key(tensor)
        self._constants.pop(key, None)
        for value in self._borrowed.pop(key, ()):
            assert value.constant is not None
            value.constant = value.constant.clone()

    def write(self, tensor: Tensor, value: Value) -> None:
        """`tensor` has just been overwritten with `value`."""
        storage, layout = tensor.untyped_storage(), Layout.of(tensor)
        views = {layout: value}
        if not layout.fills(storage.nbytes()):
            flat = self._flat(tensor)
            flat = self.emit(Overwrite(layout.window), [flat, self._apply_flags(value, layout)], flat)
            layout = Layout(flat.shape, (1,), 0, flat.dtype, False, False)
            views[layout] = flat
        self._active[storage._cdata] = Contents(StorageWeakRef(storage), layout, views)

    def _flat(self, tensor: Tensor) -> Value:
        """All of the storage of `tensor` as a vector of its type."""
        storage = tensor.untyped_storage()
        contents = self._active.get(storage._cdata)
        if contents is None:
            # Only a write gets here. What it wrote is on the tape already, so it is blanked.
            with torch.inference_mode(False):
                flat = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage).clone()
                Layout.of(tensor).window(flat).zero_()
            return Value.of(flat)
        base = contents.base
        value = self._apply_flags(contents.views[base], base)
        vector = Value(torch.Size([storage.nbytes() // base.dtype.itemsize]), base.dtype)
        if not base.fills(storage.nbytes()):
            zeros = Value.of(torch.zeros(vector.shape, dtype=base.dtype, device=tensor.device))
            value = self.emit(Overwrite(base.window), [zeros, value], vector)
        elif len(base.shape) != 1:
            order = base.memory_order()
            if order != sorted(order):
                permuted = Value(torch.Size(base.shape[axis] for axis in order), base.dtype)
                value = self.emit(aten.permute.default, [value, order], permuted)
            value = self.emit(torch.reshape, [value, [-1]], vector)
        if base.dtype != tensor.dtype:
            vector = Value(torch.Size([storage.nbytes() // tensor.dtype.itemsize]), tensor.dtype)
            value = self.emit(reinterpret, [value, tensor.dtype], vector)
        return value

    def _apply_flags(self, value: Value, layout: Layout) -> Value:
        """Torch conjugates and negates lazily: this goes from stored to shown numbers, or back."""
        if layout.conjugated:
            value = self.emit(torch.conj_physical, [value], value)
        return self.emit(aten.neg.default, [value], value) if layout.negated else value

    def _constant(self, tensor: Tensor, borrow: bool) -> Value:
        if tensor.is_mkldnn:
            return Value.of(tensor.detach())
        sparse = tensor.layout != torch.strided
        holder = stored_entries(tensor)
        key, layout = storage_key(holder), Layout.of(holder)
        contents = self._constants.get(key)
        if contents is None:
            contents = self._constants[key] = Contents(StorageWeakRef(holder.untyped_storage()), layout, {})
        name: Any = (layout, tensor.layout, tensor.shape, *_index_key(tensor)) if sparse else layout
        if name not in contents.views:
            with torch.inference_mode(False), torch.no_grad():
                borrow = (sparse or borrow) and not tensor.is_inference()
                value = contents.views[name] = Value.of(tensor.detach() if borrow else _copy(tensor))
            if borrow:
                self._borrowed.setdefault(key, []).append(value)
        return contents.views[name]


def stored_entries(tensor: Tensor) -> Tensor:
    """The dense tensor that holds a tensor's numbers."""
    if tensor.layout == torch.strided:
        return tensor
    return (
        tensor._values() if tensor.is_sparse else tensor.to_dense() if tensor.is_mkldnn else tensor.values()
    )


def _index_key(sparse: Tensor) -> tuple[Any, ...]:
    # The transpose of a square COO matrix differs from it only in its indices.
    return (storage_key(sparse._indices()), id(sparse)) if sparse.is_sparse else ()


def _copy(tensor: Tensor) -> Tensor:
    """A copy that does not fill out expanded axes."""
    if tensor.layout != torch.strided:
        return tensor.clone()
    compact = tensor.detach()
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:
            compact = compact.narrow(axis, 0, 1)
    return compact.clone().expand(tensor.shape)
