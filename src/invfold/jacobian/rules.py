"""Derivative rules for single operations, taken from PyTorch by recording what its autograd does."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from invfold.jacobian.executor import Executor
from invfold.jacobian.external import LinearOperator
from invfold.jacobian.operations import (
    OutOfPlace,
    Overwrite,
    SameDraw,
    as_complex,
    as_real,
    name_of,
    normalized,
    normalized_slope,
)
from invfold.jacobian.recorder import trace
from invfold.jacobian.simplify import simplify, transposed_convolution
from invfold.jacobian.space import is_inexact
from invfold.jacobian.tape import Node, Tape, Value

aten = torch.ops.aten

# Linear in the first argument, but autograd hands that argument to the backward kernel for its shape.
_SHAPE_ONLY = {
    *(f"{name}{n}d" for name in ("avg_pool", "_adaptive_avg_pool", "grid_sampler_") for n in (2, 3)),
    *(f"{name}_pad{n}d" for name in ("reflection", "replication") for n in (1, 2, 3)),
}
# They only rearrange entries, so their inverse is their transpose.
_INVERTIBLE: dict[Any, Any] = {torch.reshape: torch.reshape, as_real: as_complex, as_complex: as_real}


@dataclass(frozen=True)
class Rule:
    """The derivative of a node. Both tapes first take the node's dense inputs.

    Attributes:
        forward: Then takes tangents of the moving inputs, and gives those of the `moved` outputs.
        backward: Its transpose.
        moved: The indices of the outputs that have a tangent.
    """

    forward: Tape
    backward: Tape
    moved: Sequence[int]

    @property
    def has_guards(self) -> bool:
        return self.forward.has_guards or self.backward.has_guards


def _is_sparse(value: Value) -> bool:
    return value.constant is not None and value.constant.layout != torch.strided


def dense_inputs(node: Node) -> list[Value]:
    return [value for value in node.inputs if not _is_sparse(value)]


class Rules:
    """Finds rules, and keeps them for nodes of the same kind and shapes.

    `samples` are the node's dense inputs, and `moving` the positions of those that have a tangent.
    """

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}

    def rule(self, node: Node, samples: Sequence[Tensor], moving: Sequence[int]) -> Rule:
        return self._remembered(_rule, node, samples, moving)

    def slopes(self, node: Node, samples: Sequence[Tensor], moving: Sequence[int]) -> Tape:
        """For a real element-wise node: the tape from its inputs to the slope in each moving one."""
        return self._remembered(_slopes, node, samples, moving)

    def _remembered(
        self, find: Callable[..., Any], node: Node, samples: Sequence[Tensor], moving: Sequence[int]
    ) -> Any:
        arguments = node.arguments(lambda v: id(v) if _is_sparse(v) else (v.shape, v.dtype))
        # Equal wrappers of a user's operator, or of a random draw, need not do the same.
        op = id(node.op) if isinstance(node.op, SameDraw | LinearOperator) else node.op
        key = (find, op, repr(arguments), *moving, None, *(output.shape for output in node.outputs))
        if key in self._known:
            return self._known[key][0]
        found = find(node, samples, moving)
        # A rule with guards holds only for these samples.
        if not found.has_guards:
            # The node is kept too, so that the ids in the key stay its own.
            self._known[key] = found, node
        return found


def _run(node: Node, dense: Sequence[Tensor]) -> list[Tensor]:
    remaining, inputs = iter(dense), dense_inputs(node)
    tensors: list[Any] = [next(remaining) if value in inputs else value.constant for value in node.inputs]
    return node.run(tensors)


def _copies(samples: Sequence[Tensor]) -> list[Tensor]:
    return [sample.detach().clone(memory_format=torch.contiguous_format) for sample in samples]


def _pull_back(outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Any:
    pairs = [(out, u) for out, u in zip(outputs, cotangents, strict=True) if out.requires_grad]
    if not pairs:
        return [torch.zeros_like(tensor) for tensor in inputs]
    outs, us = zip(*pairs, strict=True)
    # With a graph, autograd picks formulas that can be differentiated again.
    return torch.autograd.grad(outs, inputs, us, create_graph=True, materialize_grads=True)


def _tracked(tensors: Sequence[Tensor], moving: Collection[int]) -> list[Tensor]:
    return [tensor.detach().requires_grad_(i in moving) for i, tensor in enumerate(tensors)]


@torch.enable_grad()
def _slopes(node: Node, samples: Sequence[Tensor], moving: Sequence[int]) -> Tape:
    [result] = node.outputs

    def slopes(*inputs: Tensor) -> list[Tensor]:
        full = [x.expand(result.shape).to(result.dtype) if i in moving else x for i, x in enumerate(inputs)]
        tracked = _tracked(full, moving)
        [output] = _run(node, tracked)
        ones = output.new_ones(()).expand(output.shape)
        return _pull_back([output], [tracked[i] for i in moving], [ones])

    return trace(slopes, _copies(samples))


@torch.enable_grad()
def _rule(node: Node, samples: Sequence[Tensor], moving: Sequence[int]) -> Rule:
    if node.op is aten.convolution.default and list(moving) == [0]:
        return _convolution_rule(node)
    if node.op is normalized:
        return _normalization_rule(node)
    if node.op is aten._euclidean_dist.default:  # Its decomposition has no such fault.
        raise NotImplementedError("the transpose of its rule is NaN at distance 0")
    if isinstance(node.op, Overwrite):
        return _overwrite_rule(node, moving, samples[0].device)
    if node.op in _INVERTIBLE:
        source, image = Value.like(node.args[0]), Value.like(node.outputs[0])
        undo = Node(_INVERTIBLE[node.op], [image, list(source.shape)][: len(node.args)], {}, [source])
        return Rule(_on_tangents(node, [0], [0]), Tape([Value.like(source), image], [undo], [source]), [0])
    count = len(samples)
    results = _run(node, _tracked(_copies(samples), moving))
    moved = [i for i, result in enumerate(results) if is_inexact(result.dtype) and result.requires_grad]
    # A copy that autograd still takes for a copy was overwritten behind its back.
    unseen = isinstance(node.op, OutOfPlace) and any(
        type(results[i].grad_fn).__name__ == "CloneBackward0" for i in moved
    )
    if not moved or unseen:
        raise NotImplementedError("autograd does not differentiate it")
    shape_only = name_of(node.op) in _SHAPE_ONLY and list(moving) == [0]

    def pull_back(*inputs: Tensor) -> Any:
        primals = list(inputs[:count])
        if shape_only:
            primals[0] = primals[0].new_zeros(()).expand(primals[0].shape)
        tracked = _tracked(primals, moving)
        outputs = _run(node, tracked)
        return _pull_back([outputs[i] for i in moved], [tracked[i] for i in moving], inputs[count:])

    cotangents = [results[i] for i in moved]
    backward = _trace_linear(pull_back, samples, cotangents)
    if _is_linear(node, samples, moving, backward):
        forward = _on_tangents(node, moving, moved)
    else:
        try:
            forward = _transpose(backward, samples, cotangents, [samples[i] for i in moving])
        except RuntimeError:
            forward = _forward_mode(node, samples, moving, moved)
    return Rule(forward, backward, moved)


def _trace_linear(function: Callable[..., Any], samples: Sequence[Tensor], vectors: Sequence[Tensor]) -> Tape:
    """Record a function that is linear in `vectors`. Guards on those can only be assertions, and go."""
    tape = trace(function, _copies([*samples, *map(torch.zeros_like, vectors)]))
    fixed, linear = tape.partition(tape.inputs[len(samples) :])
    return simplify(Tape(tape.inputs, fixed + [node for node in linear if node.outputs], tape.outputs))


def _is_linear(node: Node, samples: Sequence[Tensor], moving: Sequence[int], backward: Tape) -> bool:
    """It is affine if its derivative ignores the moving inputs, and then linear if it maps zero to zero."""
    read = {value for step in backward.nodes for value in step.inputs} | set(backward.outputs)
    constant_derivative = read.isdisjoint(backward.inputs[i] for i in moving)
    if not constant_derivative or any(output.constant is not None for output in backward.outputs):
        return False
    # The rule will serve other nodes, so the fixed inputs must not be zero by chance.
    fixed = lambda sample: sample.abs().add(0.5).to(sample.dtype) if is_inexact(sample.dtype) else sample
    probes = [torch.zeros_like(s) if i in moving else fixed(s) for i, s in enumerate(samples)]
    return not any(result.any() for result in _run(node, probes) if is_inexact(result.dtype))


def _on_tangents(node: Node, moving: Sequence[int], moved: Sequence[int]) -> Tape:
    """The forward rule of a linear node: the node itself."""
    dense = dense_inputs(node)
    primals = [Value.like(value) for value in dense]
    tangents = {i: Value.like(dense[i]) for i in moving}
    remaining = iter(tangents.get(i, primal) for i, primal in enumerate(primals))
    outputs = [Value.like(output) for output in node.outputs]
    step = Node(node.op, *node.arguments(lambda value: next(remaining) if value in dense else value), outputs)
    return Tape([*primals, *tangents.values()], [step], [outputs[i] for i in moved])


def _transpose(
    backward: Tape, samples: Sequence[Tensor], cotangents: Sequence[Tensor], tangents: Sequence[Tensor]
) -> Tape:
    """A backward rule is linear in its cotangents, so its own backward rule is the forward one."""
    count, run = len(samples), Executor(backward, reuse=False)

    def push_forward(*inputs: Tensor) -> Any:
        ones = [u.new_ones(()).expand(u.shape).requires_grad_() for u in cotangents]
        return _pull_back(run(*inputs[:count], *ones), ones, inputs[count:])

    return _trace_linear(push_forward, samples, tangents)


def _forward_mode(node: Node, samples: Sequence[Tensor], moving: Sequence[int], moved: Sequence[int]) -> Tape:
    def push_forward(*inputs: Tensor) -> list[Tensor]:
        duals = list(inputs[: len(samples)])
        with forward_ad.dual_level():
            for index, tangent in zip(moving, inputs[len(samples) :], strict=True):
                duals[index] = forward_ad.make_dual(duals[index], tangent)
            outputs = [forward_ad.unpack_dual(output) for output in _run(node, duals)]
        return [torch.zeros_like(x) if v is None else v for x, v in (outputs[i] for i in moved)]

    return _trace_linear(push_forward, samples, [samples[i] for i in moving])


def _convolution_rule(node: Node) -> Rule:
    primals = [Value.like(value) for value in node.inputs]
    x, weight, settings = primals[0], primals[1], node.args[3:]
    tangent, image = Value.like(x), Value.like(node.outputs[0])
    forward = Node(node.op, [tangent, weight, None, *settings], {}, [image])
    backward = transposed_convolution(image, weight, settings, tangent)
    return Rule(
        Tape([*primals, tangent], [forward], [image]), Tape([*primals, image], [backward], [tangent]), [0]
    )


def _normalization_rule(node: Node) -> Rule:
    x, vector, image = (Value.like(node.args[0]) for _ in range(3))
    statistics = Node(node.op, [x, *node.args[1:]], {}, [*map(Value.like, node.outputs)])
    slope = Node(normalized_slope, [vector, x, *statistics.outputs[1:], node.args[1]], {}, [image])
    tape = Tape([x, vector], [statistics, slope], [image])
    return Rule(tape, tape, [0])


def _overwrite_rule(node: Node, moving: Sequence[int], device: torch.device) -> Rule:
    primals = [Value.like(value) for value in node.inputs]
    zero = torch.zeros((), dtype=primals[0].dtype, device=device)
    zeros = [Value.of(zero.expand(primal.shape)) for primal in primals]
    tangents, image = [Value.like(primal) for primal in primals], Value.like(primals[0])
    forward = Node(node.op, [tangents[i] if i in moving else zeros[i] for i in (0, 1)], {}, [image])
    backward = [
        Node(node.op.window, [image], {}, tangents[1:]),
        Node(node.op, [image, zeros[1]], {}, tangents[:1]),
    ]
    wanted = [tangents[i] for i in moving]
    return Rule(
        Tape([*primals, *wanted], [forward], [image]), Tape([*primals, image], backward, wanted).pruned(), [0]
    )


@torch.no_grad()
def decomposition(node: Node, samples: Sequence[Tensor]) -> Tape | None:
    """The node in simpler operations, where PyTorch has such a form."""
    from torch._decomp import decomposition_table  # Slow to import, and seldom needed.

    if node.op not in decomposition_table:
        return None
    simpler = Node(decomposition_table[node.op], node.args, node.kwargs, node.outputs)
    tape = simplify(trace(lambda *inputs: _run(simpler, inputs), _copies(samples)))
    return None if any(step.op is node.op for step in tape.nodes) else tape
