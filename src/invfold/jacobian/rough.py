"""Run the convolutional parts of a linear tape in bfloat16: twice as quick, for about 0.1% of error."""

from collections.abc import Container, Iterable

import torch
from torch import Tensor

from invfold.jacobian.tape import Node, Tape, Value
from invfold.limits import has_fast_bf16

aten = torch.ops.aten

# Thinner layers, such as the first and the last, cost little and carry the whole signal.
_FEWEST_CHANNELS = 16


def gains_from_bf16(node: Node) -> bool:
    if node.op is not aten.convolution.default or (weight := node.args[1].constant) is None:
        return False
    is_wide = weight.ndim == 4 and min(weight.shape[:2]) >= _FEWEST_CHANNELS
    return is_wide and weight.is_cpu and weight.dtype == torch.float32 and has_fast_bf16(weight.device)


def in_bf16(tape: Tape, masks: Container[Value]) -> Tape:
    """Values stay narrow from one convolution to the next, through `masks` of zeros and ones.

    Skip connections do not: rounding them too doubles the error, which costs more than it saves.
    """
    nodes: list[Node] = []
    narrow: dict[Value, Value] = {}
    only_narrow: set[Value] = set()

    def narrowed(value: Value) -> Value:
        if value not in narrow:
            narrow[value] = Value(value.shape, torch.bfloat16)
            nodes.append(Node(Tensor.bfloat16, [value], {}, [narrow[value]]))
        return narrow[value]

    def widen(values: Iterable[Value]) -> None:
        for value in values:
            if value in only_narrow:
                only_narrow.remove(value)
                nodes.append(Node(Tensor.float, [narrow[value]], {}, [value]))

    for node in tape.nodes:
        op, args = node.op, node.args
        if gains_from_bf16(node) and args[2] is None:
            args = [narrowed(args[0]), *args[1:]]
        elif op is aten.mul.Tensor and args[0] in only_narrow and args[1] in masks:
            op, args = _masked, [narrow[args[0]], args[1]]
        else:
            widen(node.inputs)
            nodes.append(node)
            continue
        [result] = node.outputs
        narrow[result] = Value(result.shape, torch.bfloat16)
        only_narrow.add(result)
        nodes.append(Node(op, args, node.kwargs, [narrow[result]]))
    widen(tape.outputs)
    return Tape(tape.inputs, nodes, tape.outputs)


def _masked(x: Tensor, mask: Tensor) -> Tensor:
    """Multiplying the bits, as integers, is three times as quick."""
    return (x.view(torch.int16) * mask).view(torch.bfloat16)
