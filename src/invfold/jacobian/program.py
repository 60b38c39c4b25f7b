"""A tape made ready to run and to differentiate at any point where its guards hold."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from invfold.jacobian.derivative import Derivative, differentiate
from invfold.jacobian.executor import Executor
from invfold.jacobian.kernels import Kernels, keep_freed_memory, not_negative
from invfold.jacobian.modes import full_precision
from invfold.jacobian.resampling import with_sparse_resampling
from invfold.jacobian.rough import gains_from_bf16, in_bf16
from invfold.jacobian.rules import Rules
from invfold.jacobian.simplify import simplify, without_repeats
from invfold.jacobian.tape import Tape, Value, building
from invfold.limits import require_memory


def _as(parts: Sequence[Tensor], values: Sequence[Value]) -> list[Tensor]:
    return [part.to(value.dtype) for part, value in zip(parts, values, strict=True)]


class Program:
    """`example` is a point at which the tape holds."""

    def __init__(self, tape: Tape, example: Sequence[Tensor], rules: Rules) -> None:
        keep_freed_memory()
        with building():
            self.tape = with_sparse_resampling(without_repeats(simplify(tape)))
        self.device = example[0].device
        self._example, self._rules, self._kernels = _as(example, tape.inputs), rules, Kernels()
        self._executors: dict[tuple[int, bool], Executor] = {}

    def __call__(self, point: Sequence[Tensor]) -> list[Tensor]:
        return self.run(self.tape, _as(point, self.tape.inputs))

    def linearize(self, point: Sequence[Tensor]) -> "Linear":
        derivative, count = self.derivative, len(self.tape.outputs)
        results = self.run(derivative.prepare, _as(point, self.tape.inputs))
        return Linear(self, results[:count], results[count:])

    @cached_property
    def derivative(self) -> Derivative:
        with torch.no_grad(), full_precision(self.device), building():
            derivative = differentiate(self.tape, self._example, self._rules, self._kernels)
        remedy = "Audit a crop or fewer iterations, or use sample, which needs no derivative."
        require_memory(derivative.residual_bytes, self.device, "The solver's Jacobian", remedy)
        return derivative

    def run(self, tape: Tape, inputs: Sequence[Tensor], rough: bool = False) -> list[Tensor]:
        """Run this program's tape, or one of its derivative's."""
        with torch.no_grad(), full_precision(self.device):
            if (key := (id(tape), rough)) not in self._executors:
                with building():
                    self._executors[key] = Executor(self._kernels.lower(self._rough(tape) if rough else tape))
            return self._executors[key](*inputs)

    def _rough(self, tape: Tape) -> Tape:
        masks = {node.outputs[0] for node in self.derivative.prepare.nodes if node.op is not_negative}
        return in_bf16(tape, masks)


class Linear:
    """A program's outputs and Jacobian products at one point. `rough` allows about 1% of error."""

    def __init__(self, program: Program, outputs: list[Tensor], residuals: list[Tensor]) -> None:
        self.outputs, self._program, self._residuals = outputs, program, residuals

    @property
    def has_rough(self) -> bool:
        return any(map(gains_from_bf16, self._program.derivative.forward.nodes))

    def jvp(self, tangents: Sequence[Tensor], rough: bool = False) -> list[Tensor]:
        return self._apply(self._program.derivative.forward, tangents, rough)

    def vjp(self, cotangents: Sequence[Tensor], rough: bool = False) -> list[Tensor]:
        return self._apply(self._program.derivative.backward, cotangents, rough)

    def _apply(self, tape: Tape, vectors: Sequence[Tensor], rough: bool) -> list[Tensor]:
        vectors = _as(vectors, tape.inputs[len(self._residuals) :])
        return self._program.run(tape, [*self._residuals, *vectors], rough)
