"""A tape is a straight-line program of pure operations on tensors of fixed shapes."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from invfold.jacobian.space import at_least


class Value:
    """A tensor on a tape: an input, the result of one node, or a constant."""

    __slots__ = ("constant", "dtype", "shape")

    def __init__(self, shape: torch.Size, dtype: torch.dtype, constant: Tensor | None = None) -> None:
        self.shape, self.dtype, self.constant = shape, dtype, constant

    @classmethod
    def like(cls, other: "Tensor | Value") -> "Value":
        return cls(other.shape, other.dtype)

    @classmethod
    def of(cls, constant: Tensor) -> "Value":
        return cls(constant.shape, constant.dtype, constant)

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


_NESTS = (list, tuple)


def find(kind: Any, items: Iterable[Any]) -> list[Any]:
    """The items of a kind among arguments or results, which nest only in lists and tuples."""
    found = []
    for item in items:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, _NESTS) and item and type(item[0]) is not int:
            found += find(kind, item)
    return found


def substitute(kind: Any, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    result = []
    for item in items:
        if isinstance(item, kind):
            item = function(item)
        elif isinstance(item, _NESTS) and item and type(item[0]) is not int:
            item = substitute(kind, function, item)
        result.append(item)
    return result


class Node:
    """`outputs = op(*args, **kwargs)`, with one output for each tensor that `op` returns."""

    __slots__ = ("args", "inputs", "kwargs", "op", "outputs")

    def __init__(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Sequence[Value]
    ) -> None:
        self.op, self.args, self.kwargs, self.outputs = op, args, kwargs, outputs
        self.inputs: list[Value] = find(Value, (*args, *kwargs.values()) if kwargs else args)

    def arguments(
        self, function: Callable[[Any], Any], kind: Any = Value
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with `function` applied to those of a kind."""
        args = substitute(kind, function, self.args)
        if not self.kwargs:
            return args, {}
        return args, dict(zip(self.kwargs, substitute(kind, function, self.kwargs.values()), strict=True))

    def run(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """The outputs, given a tensor for each of `inputs`."""
        remaining = iter(tensors)
        args, kwargs = self.arguments(lambda _: next(remaining))
        return find(Tensor, [self.op(*args, **kwargs)])

    def copy(self, renamed: dict[Value, Value]) -> "Node":
        """This node on `renamed` inputs. Its outputs are new, and are added to `renamed`."""
        args, kwargs = self.arguments(lambda value: renamed.get(value, value))
        outputs = [Value.like(output) for output in self.outputs]
        renamed.update(zip(self.outputs, outputs, strict=True))
        return Node(self.op, args, kwargs, outputs)


@contextmanager
def building() -> Iterator[None]:
    """Pause the cycle collector. Tapes have no cycles, yet their many objects set it off again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class OtherPath(RuntimeError):
    """At this input, the solver would not do what the tape holds."""


@dataclass(frozen=True)
class Tape:
    """A node without outputs is a guard: it raises OtherPath where the tape does not apply."""

    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]

    def pruned(self, guards: bool = True) -> "Tape":
        """Without the nodes that neither the outputs nor the kept guards need."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs) or (guards and not node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return Tape(self.inputs, kept[::-1], self.outputs)

    def partition(self, sources: Iterable[Value]) -> tuple[list[Node], list[Node]]:
        """The nodes that do not depend on `sources`, and those that do."""
        reached = set(sources)
        apart, dependent = [], []
        for node in self.nodes:
            if reached.isdisjoint(node.inputs):
                apart.append(node)
            else:
                reached.update(node.outputs)
                dependent.append(node)
        return apart, dependent

    @property
    def has_guards(self) -> bool:
        return not all(node.outputs for node in self.nodes)

    def values(self) -> Iterator[Value]:
        yield from self.inputs
        for node in self.nodes:
            yield from node.outputs

    def promoted(self, precision: torch.dtype) -> "Tape":
        """The same path, without guards, with every real or complex type raised to `precision`."""
        raised: dict[Value, Value] = {}

        def lift(item: Value | torch.dtype) -> Value | torch.dtype:
            if isinstance(item, torch.dtype):
                return at_least(item, precision)
            if item not in raised:
                dtype = at_least(item.dtype, precision)
                constant = None if item.constant is None else item.constant.to(dtype)
                raised[item] = Value(item.shape, dtype, constant)
            return raised[item]

        nodes = [
            Node(node.op, *node.arguments(lift, Value | torch.dtype), substitute(Value, lift, node.outputs))
            for node in self.pruned(guards=False).nodes
        ]
        return Tape(substitute(Value, lift, self.inputs), nodes, substitute(Value, lift, self.outputs))
