"""Rewrite a few operations into forms whose derivatives need no saved activation."""

from collections.abc import Sequence
from typing import Any

import torch

from invfold.jacobian.tape import Node, Tape, Value

aten = torch.ops.aten


def simplify(tape: Tape) -> Tape:
    needed = {value for node in tape.nodes for value in node.inputs} | set(tape.outputs)
    nodes: list[Node] = []
    for node in tape.nodes:
        only_first = needed.isdisjoint(node.outputs[1:])
        rewrite = _REWRITES.get(node.op) if only_first else None
        nodes += (rewrite and rewrite(node)) or [node]
    return Tape(tape.inputs, nodes, tape.outputs).pruned()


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


def _sparse_product(node: Node) -> list[Node]:
    return [Node(aten.addmm.default, node.args, node.kwargs, node.outputs)]


_REWRITES = {
    aten.convolution_backward.default: _input_gradient,
    aten.native_batch_norm.default: _frozen_batch_norm,
    aten.cudnn_batch_norm.default: _frozen_batch_norm,
    aten._sparse_addmm.default: _sparse_product,
}
