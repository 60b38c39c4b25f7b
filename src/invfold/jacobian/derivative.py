"""Differentiate a tape into three: one that depends on the point alone, J v, and J^T u.

Whatever does not depend on the tangent moves to the first tape. A convolution then saves nothing,
a ReLU saves one byte an entry, and a chain of element-wise steps becomes one weighted sum.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from invfold.errors import DerivativeError, InvfoldError
from invfold.jacobian import operations
from invfold.jacobian.kernels import Kernels, not_negative
from invfold.jacobian.rules import Rules, decomposition, dense_inputs
from invfold.jacobian.simplify import without_repeats
from invfold.jacobian.space import is_inexact
from invfold.jacobian.sums import Term, collect, evaluate
from invfold.jacobian.tape import Node, Tape, Value

aten = torch.ops.aten

_SIGNS = {
    aten.add.Tensor: 1,
    aten.add.Scalar: 1,
    aten.sub.Tensor: -1,
    aten.sub.Scalar: -1,
}

_DISCARDING = ("where", "masked", "nan", "index", "fmax", "fmin")
# Constant between jumps, though autograd has another rule for them, or none.
_FLAT = ("fake_quantize", "histc", "histogram", "floor_divide")
_PARTS = {aten.slice.Tensor: aten.slice.Tensor, aten.select.int: torch.select}

Cotangents = dict[Value, list[Term]]


@dataclass(frozen=True)
class Derivative:
    """`prepare` maps the point to the outputs, then the residuals. The others take those residuals first."""

    prepare: Tape
    forward: Tape
    backward: Tape
    residual_bytes: int


def differentiate(tape: Tape, point: Sequence[Tensor], rules: Rules, kernels: Kernels) -> Derivative:
    """`point` only supplies valid arguments for finding rules: the result holds wherever the tape does."""
    return _Differentiator(tape, point, rules, kernels).result()


class _Differentiator:
    def __init__(self, tape: Tape, point: Sequence[Tensor], rules: Rules, kernels: Kernels) -> None:
        self._tape, self._rules, self._kernels, self._device = tape, rules, kernels, point[0].device
        self._prepare: list[Node] = []
        self._forward: list[Node] = []
        self._backward: list[Node] = []
        # Each forward step leaves here how to transpose it.
        self._transposes: list[Callable[[Cotangents], None]] = []
        self._inputs = [Value.like(value) for value in tape.inputs]
        self._tangents = {x: [Term(v)] for x, v in zip(tape.inputs, self._inputs, strict=True)}
        self._samples = dict(zip(tape.inputs, point, strict=True))
        self._wanted = {*tape.outputs, *(x for node in tape.pruned(guards=False).nodes for x in node.inputs)}
        self._uses: Counter[Value] = Counter(tape.outputs)
        names = {operations.name_of(node.op) for node in tape.nodes}
        # Only then can a factor be NaN under a finite output, as in where(x > 0, x * log(x), 0).
        self._discards = any(word in name for name in names for word in _DISCARDING)
        self._visit_all(tape.nodes)

    def result(self) -> Derivative:
        tape = self._tape
        images = [
            self._tangent(x, exact=True).source if x in self._tangents else self._zeros(x)
            for x in tape.outputs
        ]
        seeds = [Value.like(image) for image in images]
        cotangents: Cotangents = {}
        for image, seed in zip(images, seeds, strict=True):
            cotangents.setdefault(image, []).append(Term(seed))
        for transpose in reversed(self._transposes):
            transpose(cotangents)
        gradients = [self._cotangent(cotangents, value, exact=True).source for value in self._inputs]
        forward = Tape(self._inputs, self._forward, images).pruned()
        backward = Tape(seeds, self._backward, gradients).pruned()

        prepared = set(Tape(tape.inputs, self._prepare, ()).values())
        read = [v for t in (forward, backward) for node in t.nodes for v in node.inputs] + images + gradients
        residuals = list(dict.fromkeys(value for value in read if value in prepared))
        return Derivative(
            without_repeats(Tape(tape.inputs, self._prepare, [*tape.outputs, *residuals]).pruned()),
            Tape([*residuals, *forward.inputs], forward.nodes, forward.outputs),
            Tape([*residuals, *backward.inputs], backward.nodes, backward.outputs),
            sum(value.nbytes for value in residuals),
        )

    def _visit_all(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._uses.update(node.inputs)
        for node in nodes:
            self._visit(node)
            self._uses.subtract(node.inputs)
            for value in (*node.inputs, *node.outputs):
                if not self._uses[value]:
                    self._samples.pop(value, None)

    def _visit(self, node: Node) -> None:
        dense = dense_inputs(node)
        moving = [i for i, value in enumerate(dense) if value in self._tangents]
        results = [value for value in node.outputs if is_inexact(value.dtype) and value in self._wanted]
        if node.op is operations.reinterpret and results and not is_inexact(dense[0].dtype):
            raise DerivativeError("The solver builds real numbers from their bits, which has no derivative")
        self._prepare.append(node)
        if moving and results and not any(word in operations.name_of(node.op) for word in _FLAT):
            samples = [self._sample(value) for value in dense]
            try:
                if node.op in _PARTS or (isinstance(node.op, operations.Window) and not node.op.may_overlap):
                    self._part(node)
                elif not self._element_wise(node, samples, moving):
                    self._general(node, samples, moving)
            except InvfoldError:
                raise
            except Exception as error:
                return self._split_up(node, samples, error)
        if node.outputs:
            [quick] = self._kernels.lower(Tape((), [node], ())).nodes
            self._samples.update(zip(node.outputs, quick.run(map(self._sample, quick.inputs)), strict=True))

    def _split_up(self, node: Node, samples: Sequence[Tensor], error: Exception) -> None:
        simpler = decomposition(node, samples)
        if simpler is None:
            reason = str(error).strip().splitlines()[0]
            name = operations.unwrapped(node.op)
            raise DerivativeError(f"PyTorch cannot differentiate the operation {name} ({reason})") from error
        renamed = dict(zip(simpler.inputs, dense_inputs(node), strict=True))
        nodes = [step.copy(renamed) for step in simpler.nodes]
        for made, output in zip(simpler.outputs, node.outputs, strict=False):
            if self._uses[output]:
                arguments = [renamed.get(made, made), list(output.shape), output.dtype, self._device]
                nodes.append(Node(operations.broadcast, arguments, {}, [output]))
        self._prepare.pop()
        self._wanted.update(value for step in nodes for value in step.outputs)
        self._visit_all(Tape((), nodes, node.outputs).pruned().nodes)

    def _general(self, node: Node, samples: Sequence[Tensor], moving: Sequence[int]) -> None:
        rule, dense = self._rules.rule(node, samples, moving), dense_inputs(node)
        unmoved = (x for i, x in enumerate(node.outputs) if i not in rule.moved and is_inexact(x.dtype))
        # The backward steps of normalisations allow for their saved statistics. Those of solvers do not.
        if "norm" not in operations.name_of(node.op) and not self._wanted.isdisjoint(unmoved):
            raise NotImplementedError("autograd does not differentiate all of its results")
        # A lone real factor commutes with any linear map.
        tangents = [self._tangent(dense[i], exact=len(moving) > 1) for i in moving]
        sources = [tangent.source for tangent in tangents]
        renamed, linear = self._hoist(rule.forward, dense)
        images = self._inline(rule.forward, renamed, linear, sources, self._forward)
        for index, image in zip(rule.moved, images, strict=True):
            self._tangents[node.outputs[index]] = [Term(image, tangents[0].scale)]
        renamed, linear = self._hoist(rule.backward, dense)

        def transpose(cotangents: Cotangents) -> None:
            if any(image in cotangents for image in images):
                seeds = [self._cotangent(cotangents, image, exact=len(images) > 1) for image in images]
                vectors = [seed.source for seed in seeds]
                gradients = self._inline(rule.backward, renamed, linear, vectors, self._backward)
                for source, gradient in zip(sources, gradients, strict=True):
                    cotangents.setdefault(source, []).append(Term(gradient, seeds[0].scale))

        self._transposes.append(transpose)

    def _part(self, node: Node) -> None:
        """A slice's cotangent is added in its place, where autograd would pad it with zeros first."""
        place = operations.AddInto(_PARTS.get(node.op, node.op), tuple(node.args[1:]))
        self._map(
            node.args[0], node.outputs[0], node.op, node.args[1:], lambda seed, _: seed._replace(place=place)
        )

    def _map(
        self, value: Value, result: Value, op: Any, args: Sequence[Any], back: Callable[[Term, Value], Term]
    ) -> None:
        """The tangent of `result` is `op` of the tangent of `value`, and `back` transposes that."""
        source, scale, _, _ = self._tangent(value)
        self._forward.append(Node(op, [source, *args], {}, [image := Value.like(result)]))
        self._tangents[result] = [Term(image, scale)]

        def transpose(cotangents: Cotangents) -> None:
            if image in cotangents:
                cotangents.setdefault(source, []).append(back(self._cotangent(cotangents, image), source))

        self._transposes.append(transpose)

    def _hoist(self, rule: Tape, primals: Sequence[Value]) -> tuple[dict[Value, Value], list[Node]]:
        """Move the part of a rule that depends on the point alone to `prepare`, and return the rest."""
        renamed = dict(zip(rule.inputs, primals, strict=False))
        fixed, linear = rule.partition(rule.inputs[len(primals) :])
        self._prepare += [step.copy(renamed) for step in fixed]
        return renamed, linear

    @staticmethod
    def _inline(
        rule: Tape, renamed: dict[Value, Value], linear: list[Node], vectors: list[Value], nodes: list[Node]
    ) -> list[Value]:
        renamed.update(zip(rule.inputs[-len(vectors) :], vectors, strict=True))
        made = {value for step in linear for value in step.outputs}
        nodes += [step.copy(renamed) for step in linear]
        results = [renamed.get(value, value) for value in rule.outputs]
        for index, value in enumerate(rule.outputs):
            if value not in made:  # Passed through or constant: it needs a name of its own.
                nodes.append(Node(aten.alias.default, [results[index]], {}, [own := Value.like(value)]))
                results[index] = own
        return results

    def _element_wise(self, node: Node, samples: Sequence[Tensor], moving: Sequence[int]) -> bool:
        """Express the node's tangent as a sum, if it is element-wise."""
        if len(node.outputs) != 1:
            return False
        [result] = node.outputs
        if any(node.inputs[i].dtype.is_complex != result.dtype.is_complex for i in moving):
            return False
        slopes = self._arithmetic(node)
        if slopes is None:
            real = not any(value.dtype.is_complex for value in (result, *node.inputs))
            if not real or torch.Tag.pointwise not in getattr(node.op, "tags", ()):
                return False
            tape = self._rules.slopes(node, samples, moving)
            renamed, _ = self._hoist(tape, node.inputs)
            weights = (self._finite(renamed.get(weight, weight)) for weight in tape.outputs)
            slopes = [Term(node.inputs[i], 1, weight) for i, weight in zip(moving, weights, strict=True)]
        terms = [t for slope in slopes if slope.source in self._tangents for t in self._chain(slope, result)]
        self._tangents[result] = collect(terms, self._add_weights)
        return True

    def _arithmetic(self, node: Node) -> list[Term] | None:
        """The slopes of the commonest operations, as terms whose sources are the arguments."""
        padded: tuple[Any, ...] = (*node.args, None)
        op, [result], (a, b) = node.op, node.outputs, padded[:2]
        if op in _SIGNS:
            alpha = node.args[2] if len(node.args) > 2 else node.kwargs.get("alpha", 1)
            return [Term(a), Term(b, _SIGNS[op] * alpha)]
        if op in (aten.mul.Tensor, aten.mul.Scalar):
            return [self._times(a, b), self._times(b, a)] if isinstance(b, Value) else [Term(a, b)]
        if op in (aten.div.Tensor, aten.div.Scalar):
            if not isinstance(b, Value):
                return [Term(a, 1 / b if b else 0)]
            inverse = self._finite(
                self._fixed(aten.reciprocal.default, [b], Value(b.shape, _quotient(b, result)))
            )
            slopes = [self._times(a, inverse, finite=True)]
            if b in self._tangents:
                slopes.append(
                    Term(b, -1, self._finite(self._fixed(aten.mul.Tensor, [result, inverse], result)))
                )
            return slopes
        # At a kink autograd takes the slope 0, which would hide an unstable side. These take the other.
        if op is aten.relu.default:
            self._prepare.insert(-1, Node(not_negative, [a], {}, [mask := Value(a.shape, torch.uint8)]))
            return [Term(a, 1, mask)]
        if op is aten.abs.default:
            return [Term(a, 1, self._fixed(_side, [a], a))]
        if op is aten.lerp.Scalar:
            return [Term(a, 1 - node.args[2]), Term(b, node.args[2])]
        return [Term(a, -1)] if op is aten.neg.default else None

    def _times(self, source: Value, factor: Value, finite: bool = False) -> Term:
        if factor.constant is not None and factor.constant.numel() == 1 and factor.constant.is_cpu:
            return Term(source, factor.constant.item() * 1)
        suspect = self._discards and not finite and source in self._tangents and is_inexact(factor.dtype)
        return Term(source, 1, self._finite(factor) if suspect else factor)

    def _chain(self, slope: Term, result: Value) -> list[Term]:
        """The terms of slope times the tangent of its source."""
        argument = slope.source
        if (argument.shape, argument.dtype) != (result.shape, result.dtype):
            arguments = [list(result.shape), result.dtype, self._device]
            self._map(
                slope.source, argument := Value.like(result), operations.broadcast, arguments, self._reduce
            )
        terms = self._tangents[argument]
        [first, *others] = terms
        shared = self._uses[argument] > 1 and bool(others or first.weight)
        # Weights are multiplied out only where that keeps no more memory than masks would.
        masks = (
            first.weight
            and slope.weight
            and not all(is_inexact(w.dtype) for w in (first.weight, slope.weight))
        )
        if shared or masks or (slope.weight and others) or not all(term.is_moderate for term in terms):
            terms = [self._tangent(argument)]
        return [Term(t.source, t.scale * slope.scale, self._product(t.weight, slope.weight)) for t in terms]

    def _reduce(self, seed: Term, like: Value) -> Term:
        """The transpose of broadcasting."""
        arguments = [seed.source, list(like.shape), like.dtype]
        self._backward.append(Node(operations.unbroadcast, arguments, {}, [total := Value.like(like)]))
        return Term(total, seed.scale)

    def _product(self, one: Value | None, other: Value | None) -> Value | None:
        if one is None or other is None:
            return one or other
        return self._fixed(aten.mul.Tensor, [one, other], _joined(one, other))

    def _add_weights(self, one: Term, other: Term) -> Term | None:
        if not (one.weight and other.weight and one.scale and is_inexact(one.weight.dtype)):
            return None
        ratio, like = other.scale / one.scale, _joined(one.weight, other.weight)
        if isinstance(ratio, complex):
            return None
        return one._replace(
            weight=self._fixed(aten.add.Tensor, [one.weight, other.weight], like, alpha=ratio)
        )

    def _fixed(self, op: Any, args: list[Value], like: Value, **kwargs: Any) -> Value:
        """A value that depends on the point at most."""
        node = Node(op, args, kwargs, [Value.like(like)])
        if all(value.constant is not None for value in args):
            return Value.of(op(*(value.constant for value in args), **kwargs))
        self._prepare.append(node)
        return node.outputs[0]

    def _finite(self, slope: Value) -> Value:
        # An infinite slope is mostly met where a later step discards the result, as in x / max(1, sqrt(0)).
        # Where it is not discarded, the finite-difference check refuses the Jacobian.
        return self._fixed(torch.nan_to_num, [slope], slope, nan=0.0, posinf=0.0, neginf=0.0)

    def _tangent(self, value: Value, exact: bool = False) -> Term:
        """The tangent of `value` as a real multiple of one tensor; if `exact`, as that tensor itself."""
        terms = self._tangents[value]
        total = evaluate(terms, self._forward, exact)
        if total.source is terms[0].source and len(terms) == 1:
            return total
        self._tangents[value] = [total]

        def transpose(cotangents: Cotangents) -> None:
            if total.source in cotangents:
                seed = self._cotangent(cotangents, total.source)
                for source, scale, weight, _ in terms:
                    if weight and weight.dtype.is_complex:
                        weight = self._fixed(torch.conj_physical, [weight], weight)
                    factor = seed.scale * scale.conjugate() / total.scale
                    cotangents.setdefault(source, []).append(Term(seed.source, factor, weight))

        self._transposes.append(transpose)
        return total

    def _cotangent(self, cotangents: Cotangents, tangent: Value, exact: bool = False) -> Term:
        terms = collect(cotangents.pop(tangent, []), lambda *_: None)
        if all(term.place for term in terms):
            terms.append(Term(self._zeros(tangent)))
        return evaluate(terms, self._backward, exact)

    def _zeros(self, like: Value) -> Value:
        return Value.of(torch.zeros((), dtype=like.dtype, device=self._device).expand(like.shape))

    def _sample(self, value: Value) -> Tensor:
        return self._samples[value] if value.constant is None else value.constant


def _joined(one: Value, other: Value) -> Value:
    return Value(torch.broadcast_shapes(one.shape, other.shape), torch.promote_types(one.dtype, other.dtype))


def _side(tensor: Tensor) -> Tensor:
    return tensor.new_ones(()).copysign(tensor)


def _quotient(divisor: Value, result: Value) -> torch.dtype:
    return divisor.dtype if is_inexact(divisor.dtype) else result.dtype
