"""Run a tape with little overhead, freeing and reusing memory as early as possible."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from invfold.jacobian.kernels import Convolution, not_negative
from invfold.jacobian.operations import AddInto, Overwrite
from invfold.jacobian.tape import Node, Tape, Value, find

aten = torch.ops.aten

# Torch's Python bindings cost a third of what a call through `aten` does.
_QUICK: dict[Any, Any] = {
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
    aten.roll.default: torch.roll,
}
_ALLOCATE = (Convolution, Overwrite, AddInto)
_IN_PLACE = {
    aten.add.Tensor: Tensor.add_,
    aten.sub.Tensor: Tensor.sub_,
    aten.mul.Tensor: Tensor.mul_,
    aten.addcmul.default: Tensor.addcmul_,
    aten.relu.default: Tensor.relu_,
}


Step = tuple[Callable[..., Any], Callable[..., Any], int | slice, list[int]]


class Executor:
    """Calls a tape: one tensor for each of its inputs in, its outputs out.

    With `reuse`, a step overwrites an argument that nothing will read again. Autograd and vmap
    cannot see through that.
    """

    def __init__(self, tape: Tape, reuse: bool = True) -> None:
        # Every argument lives in a register, so that a step fetches them all in one C call.
        registers: list[Any] = [None] * len(tape.inputs)
        index = {value: i for i, value in enumerate(tape.inputs)}

        def register(item: Any) -> int:
            if type(item) is Value:
                if item in index:
                    return index[item]
                index[item], item = len(registers), item.constant
            registers.append(item)
            return len(registers) - 1

        self._steps: list[Step] = []
        # Values whose memory is their own, and has no view.
        private: set[Value] = set()
        for node, dying in zip(tape.nodes, _deaths(tape), strict=True):
            op, args = _QUICK.get(node.op, node.op), node.args
            if node.op in _IN_PLACE or type(op) in _ALLOCATE:
                if reuse and type(args[0]) is Value and args[0] in private and args[0] in dying:
                    op = _in_place(node) or op
                private.update(node.outputs)
            elif op is not not_negative:
                private.difference_update(node.inputs)
            if len(node.inputs) != [*map(type, args)].count(Value):  # Some are in lists or keywords.
                op, args = _gathering(op, node), node.inputs
            elif node.kwargs:
                op = partial(op, **node.kwargs)
            sources, targets = [*map(register, args)], [*map(register, node.outputs)]
            getter = itemgetter(*sources) if len(sources) > 1 else itemgetter(_span(sources))
            target = targets[0] if len(targets) == 1 else _span(targets)
            self._steps.append((op, getter, target, [index[value] for value in dying]))
        self._registers, self._outputs = registers, [*map(register, tape.outputs)]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        registers = [*inputs, *self._registers[len(inputs) :]]
        for op, arguments, target, dying in self._steps:
            result = op(*arguments(registers))
            if type(target) is not int:
                registers[target] = find(Tensor, [result])
            else:
                registers[target] = result if type(result) is Tensor else find(Tensor, [result])[0]
            del result
            for register in dying:
                registers[register] = None
        return [registers[register] for register in self._outputs]


def _deaths(tape: Tape) -> list[list[Value]]:
    """For each node, the values that it is the last to touch."""
    alive, deaths = set(tape.outputs), []
    for node in reversed(tape.nodes):
        dying = [v for v in (*node.inputs, *node.outputs) if v not in alive and v.constant is None]
        alive.update(dying)
        deaths.append(dying)
    return deaths[::-1]


def _span(registers: Sequence[int]) -> slice:
    return slice(registers[0], registers[-1] + 1) if registers else slice(0, 0)


def _gathering(op: Any, node: Node) -> Callable[..., Any]:
    """`op` as a function of the node's inputs alone."""
    first, *rest = node.args
    if first == node.inputs and not node.kwargs:
        return lambda *tensors: op(tensors, *rest)
    return lambda *tensors: node.run(tensors)


def _in_place(node: Node) -> Any:
    first, result = node.args[0], node.outputs[:1]
    if not result or (first.shape, first.dtype) != (result[0].shape, result[0].dtype):
        return None
    return node.op.in_place if isinstance(node.op, Overwrite | AddInto) else _IN_PLACE.get(node.op)
