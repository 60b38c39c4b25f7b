"""Run a tape with little overhead, freeing and reusing memory as early as possible."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from invfold.jacobian.kernels import Convolution, nonzero_bytes
from invfold.jacobian.operations import Overwrite
from invfold.jacobian.tape import Node, Tape, Value, find

aten = torch.ops.aten

# Torch's Python bindings cost a third of what a call through `aten` does.
_QUICK = {
    aten.add.Tensor: torch.add,
    aten.sub.Tensor: torch.sub,
    aten.mul.Tensor: torch.mul,
    aten.div.Tensor: torch.div,
    aten.addcmul.default: torch.addcmul,
    aten.relu.default: torch.relu,
    aten.neg.default: torch.neg,
    aten.select.int: torch.select,
    aten.permute.default: torch.permute,
    aten.unsqueeze.default: torch.unsqueeze,
    aten.cat.default: torch.cat,
}
_IN_PLACE = {
    aten.add.Tensor: Tensor.add_,
    aten.sub.Tensor: Tensor.sub_,
    aten.mul.Tensor: Tensor.mul_,
    aten.addcmul.default: Tensor.addcmul_,
    aten.relu.default: Tensor.relu_,
}


class Executor:
    """Calls a tape: one tensor for each of its inputs in, its outputs out.

    With `reuse`, a step overwrites an argument that nothing will read again. Autograd and vmap
    cannot see through that.
    """

    def __init__(self, tape: Tape, reuse: bool = True) -> None:
        self._registers: list[Any] = [None] * len(tape.inputs)
        self._register_of = {value: index for index, value in enumerate(tape.inputs)}
        self._steps: list[tuple[Callable[..., Any], Callable[..., Any], int | slice, list[int]]] = []
        last = tape.last_uses()
        # Values whose memory is their own, and has no view.
        private: set[Value] = set()
        for index, node in enumerate(tape.nodes):
            dying = {value for value in (*node.inputs, *node.outputs) if last[value] == index}
            op = _QUICK.get(node.op, node.op)
            if reuse and node.args and isinstance(first := node.args[0], Value):
                spare = first in private and first in dying
                op = (spare and _in_place(node)) or op
            if _allocates(node):
                private.update(node.outputs)
            elif node.op is not nonzero_bytes:
                private.difference_update(node.inputs)
            self._add(op, node, [value for value in dying if value.constant is None])
        self._outputs = [self._register(value) for value in tape.outputs]
        del self._register_of

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        registers = [*inputs, *self._registers[len(inputs) :]]
        for op, arguments, target, dying in self._steps:
            result = op(*arguments(registers))
            if type(target) is int:
                registers[target] = result
            else:
                registers[target] = find(Tensor, [result])
            del result
            for register in dying:
                registers[register] = None
        return [registers[register] for register in self._outputs]

    def _add(self, op: Any, node: Node, dying: list[Value]) -> None:
        nested = [arg for arg in node.args if isinstance(arg, list)] + list(node.kwargs.values())
        args = node.args
        if any(find(Value, nested)):
            op, args = partial(_run, node), node.inputs
        elif node.kwargs:
            op = partial(op, **node.kwargs)
        sources = [self._register(arg) for arg in args]
        getter: Any = itemgetter(*sources) if len(sources) > 1 else itemgetter(_span(sources))
        targets = [self._register(value) for value in node.outputs]
        single = len(targets) == 1 and _returns_one(op, node)
        self._steps.append(
            (op, getter, targets[0] if single else _span(targets), [*map(self._register, dying)])
        )

    def _register(self, item: Any) -> int:
        if isinstance(item, Value):
            if item in self._register_of:
                return self._register_of[item]
            self._register_of[item] = len(self._registers)
            item = item.constant
        self._registers.append(item)
        return len(self._registers) - 1


def _span(registers: Sequence[int]) -> slice:
    return slice(registers[0], registers[-1] + 1) if registers else slice(0, 0)


def _run(node: Node, *tensors: Tensor) -> list[Tensor]:
    return node.run(tensors)


def _returns_one(op: Any, node: Node) -> bool:
    """Whether the call is known to return a bare tensor."""
    if isinstance(op, partial) and op.func is _run:
        return False
    if isinstance(node.op, torch._ops.OpOverload):
        returns = node.op._schema.returns
        return len(returns) == 1 and isinstance(returns[0].type, torch.TensorType)
    return isinstance(node.op, Convolution | Overwrite) or node.op is torch.reshape


def _allocates(node: Node) -> bool:
    return node.op in _IN_PLACE or isinstance(node.op, Convolution | Overwrite)


def _in_place(node: Node) -> Any:
    first, result = node.args[0], node.outputs[:1]
    if not result or (first.shape, first.dtype) != (result[0].shape, result[0].dtype):
        return None
    return node.op.in_place if isinstance(node.op, Overwrite) else _IN_PLACE.get(node.op)
