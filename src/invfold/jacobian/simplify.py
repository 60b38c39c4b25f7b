"""Drop steps that do nothing, and rewrite a few into forms whose derivatives need no saved activation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from invfold.jacobian.operations import (
    SameDraw,
    as_complex,
    as_real,
    by_rows,
    normalized,
    reinterpret,
    unwrapped,
)
from invfold.jacobian.tape import Node, Tape, Value

aten = torch.ops.aten


_RESHAPES = {
    *(torch.reshape, aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.alias.default, aten.clone.default),
}
# These only reshape, where they keep the number of entries.
_SELECTIONS = {aten.slice.Tensor, aten.select.int, aten.expand.default}
_SLOW_LAYOUTS = (torch.sparse_coo, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_INVERSES = {as_real: as_complex, as_complex: as_real, reinterpret: reinterpret}
_PURE = {*_INVERSES, torch.reshape, normalized}


def simplify(tape: Tape) -> Tape:
    needed = {value for node in tape.nodes for value in node.inputs} | set(tape.outputs)
    makers: dict[Value, Node] = {}
    same: dict[Value, Value] = {}
    nodes: list[Node] = []
    for node in tape.nodes:
        for value in node.inputs:
            if value.constant is not None and value.constant.layout in _SLOW_LAYOUTS and value not in same:
                same[value] = Value.of(by_rows(value.constant))
        if not same.keys().isdisjoint(node.inputs):
            node = Node(node.op, *node.arguments(lambda value: same.get(value, value)), node.outputs)
        rewrite = _REWRITES.get(unwrapped(node.op) if isinstance(node.op, SameDraw) else node.op)
        if rewrite and needed.isdisjoint(node.outputs[1:]):
            nodes += rewrite(node) or [node]
        elif node.op in _INVERSES or _only_reshapes(node):
            source, [result] = node.args[0], node.outputs
            op = node.op if node.op in _INVERSES else torch.reshape
            undone = source in makers and makers[source].op is _INVERSES.get(op, op)
            source = makers[source].args[0] if undone else source
            if (source.shape, source.dtype) == (result.shape, result.dtype):
                same[result] = source
            else:
                makers[result] = (
                    node if op in _INVERSES else Node(op, [source, list(result.shape)], {}, [result])
                )
                nodes.append(makers[result])
        else:
            nodes.append(node)
    return Tape(tape.inputs, nodes, [same.get(value, value) for value in tape.outputs]).pruned()


def without_repeats(tape: Tape) -> Tape:
    """Compute each thing once. Solvers often back-project or transform y anew in every iteration."""
    first: dict[Any, Node] = {}
    same: dict[Value, Value] = {}
    nodes = []
    for node in tape.nodes:
        if not same.keys().isdisjoint(node.inputs):
            node = Node(node.op, *node.arguments(lambda value: same.get(value, value)), node.outputs)
        if isinstance(node.op, torch._ops.OpOverload) or node.op in _PURE:
            # Values print as their addresses, and text tells 1 from 1.0 and True.
            earlier = first.setdefault((node.op, repr(node.args), repr(node.kwargs)), node)
            if earlier is not node:
                same.update(zip(node.outputs, earlier.outputs, strict=True))
                continue
        nodes.append(node)
    return Tape(tape.inputs, nodes, [same.get(value, value) for value in tape.outputs])


def _only_reshapes(node: Node) -> bool:
    if node.op in _SELECTIONS:
        return node.args[0].shape.numel() == node.outputs[0].shape.numel()
    if node.op is aten.permute.default:
        shape = node.args[0].shape
        moved = [axis % len(shape) for axis in node.args[1] if shape[axis] != 1]
        return moved == sorted(moved)
    if node.op in (aten.t.default, aten.transpose.int):
        return sum(size != 1 for size in node.args[0].shape) < 2
    return node.op in _RESHAPES


def transposed_convolution(source: Value, weight: Value, settings: Sequence[Any], result: Value) -> Node:
    """The adjoint, applied to `source`, of the convolution that takes something like `result`."""
    stride, padding, dilation, transposed, _, groups = settings
    axes = len(weight.shape) - 2
    extra = [0] * axes
    if not transposed:  # A stride drops the last few rows, which the adjoint must put back.
        per_axis = (list(setting) * (axes // len(setting)) for setting in (stride, padding, dilation))
        sizes = zip(result.shape[2:], source.shape[2:], weight.shape[2:], *per_axis, strict=True)
        extra = [full - ((n - 1) * s - 2 * p + d * (k - 1) + 1) for full, n, k, s, p, d in sizes]
    args = [source, weight, None, stride, padding, dilation, not transposed, extra, groups]
    return Node(aten.convolution.default, args, {}, [result])


def _input_gradient(node: Node) -> list[Node] | None:
    gradient, _, weight, _, *settings, wanted = node.args
    return [transposed_convolution(gradient, weight, settings, node.outputs[0])] if wanted[0] else None


def _frozen_batch_norm(node: Node) -> list[Node] | None:
    x, *parameters, training, _, epsilon = node.args
    if training or any(p is not None and (p.constant is None or p.dtype != x.dtype) for p in parameters):
        return None
    weight, bias, mean, variance = (p and p.constant for p in parameters)
    scale = (variance + epsilon).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    scale, shift = (Value.of(c.reshape(-1, *[1] * (len(x.shape) - 2))) for c in (scale, shift))
    return [
        Node(aten.mul.Tensor, [x, scale], {}, [scaled := Value.like(x)]),
        Node(aten.add.Tensor, [scaled, shift], {}, node.outputs[:1]),
    ]


def _frozen_affine(node: Node) -> list[Node] | None:
    """Split a group normalisation from its fixed weight and bias. The rest has a quick rule."""
    (x, weight, bias, _, _, _, groups, epsilon), result = node.args, node.outputs[0]
    if x.dtype.itemsize < 4 or any(p and (p.constant is None or p.dtype != x.dtype) for p in (weight, bias)):
        return None
    statistics = [Value.like(value) for value in node.outputs[1:]]
    nodes = [Node(normalized, [x, groups, epsilon], {}, [Value.like(result), *statistics])]
    for op, parameter in ((aten.mul.Tensor, weight), (aten.add.Tensor, bias)):
        if parameter is not None:
            per_channel = Value.of(parameter.constant.reshape(-1, *[1] * (len(x.shape) - 2)))
            nodes.append(Node(op, [nodes[-1].outputs[0], per_channel], {}, [Value.like(result)]))
    nodes[-1].outputs = [result, *nodes[-1].outputs[1:]]
    return nodes


def _weighted_count(node: Node) -> list[Node] | None:
    """Hand-made back-projectors use `bincount`, which has no derivative in torch."""
    bins, weights = (*node.args, None)[:2]
    return weights and [Node(_add_at, [bins, weights, node.outputs[0].shape[0]], {}, node.outputs)]


def _add_at(bins: Tensor, weights: Tensor, count: int) -> Tensor:
    return weights.new_zeros(count).index_add(0, bins.long(), weights)


def _normal_draw(node: Node) -> list[Node]:
    """Autograd takes a draw not to move with its mean and deviation. With the noise held fixed, it does."""
    (mean, std), [result] = (*node.args, 1.0)[:2], node.outputs
    zeros = torch.zeros(result.shape, dtype=result.dtype, device=node.op.device)
    noise = Value.of(SameDraw(aten.normal.Tensor_float, node.op.device, node.op.state)(zeros, **node.kwargs))
    return [
        Node(aten.mul.Tensor, [noise, std], {}, [scaled := Value.like(result)]),
        Node(aten.add.Tensor, [scaled, mean], {}, [result]),
    ]


def _mixed_where(node: Node) -> list[Node] | None:
    """Autograd fails on a choice between a real and a complex tensor."""
    (condition, *choices), [result] = node.args, node.outputs
    if all(choice.dtype.is_complex == result.dtype.is_complex for choice in choices):
        return None
    casts = [Node(Tensor.to, [c, result.dtype], {}, [Value(c.shape, result.dtype)]) for c in choices]
    return [*casts, Node(node.op, [condition, *(cast.outputs[0] for cast in casts)], {}, [result])]


def _sparse_product(node: Node) -> list[Node]:
    return [Node(aten.addmm.default, node.args, node.kwargs, node.outputs)]


_REWRITES = {
    aten.convolution_backward.default: _input_gradient,
    aten.native_batch_norm.default: _frozen_batch_norm,
    aten.cudnn_batch_norm.default: _frozen_batch_norm,
    aten.native_group_norm.default: _frozen_affine,
    aten.bincount.default: _weighted_count,
    **dict.fromkeys(
        [aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor], _normal_draw
    ),
    aten.where.self: _mixed_where,
    aten._sparse_addmm.default: _sparse_product,
}
