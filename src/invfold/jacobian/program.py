"""A tape made ready to run and to differentiate at any point where its guards hold."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from invfold.jacobian.cuda_graphs import Repeated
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
        self._example, self._rules = _as(example, tape.inputs), rules
        self._runner = _Runner(example[0].device)
        self._evaluate = self._runner.repeated(self.tape)
        self._reused: Linear | None = None

    def __call__(self, point: Sequence[Tensor]) -> list[Tensor]:
        return self._evaluate(_as(point, self.tape.inputs))

    def linearize(self, point: Sequence[Tensor], briefly: bool = False) -> "Linear":
        """If `briefly`, the result holds only until the next such call, which lets a GPU reuse its graphs."""
        derivative, point = self.derivative, _as(point, self.tape.inputs)
        if not briefly:
            return Linear(self._runner, derivative, self._runner.run(derivative.prepare, point))
        results = self._prepare.borrowed(point)
        if not self._prepare.is_graph:
            return Linear(self._runner, derivative, results)
        self._reused = self._reused or Linear(self._runner, derivative, results)
        return self._reused

    @cached_property
    def derivative(self) -> Derivative:
        device, kernels = self._runner.device, self._runner.kernels
        with torch.no_grad(), full_precision(device), building():
            derivative = differentiate(self.tape, self._example, self._rules, kernels)
        remedy = "Audit a crop or fewer iterations, or use sample, which needs no derivative."
        require_memory(derivative.residual_bytes, device, "The solver's Jacobian", remedy)
        return derivative

    @cached_property
    def _prepare(self) -> Repeated:
        return self._runner.repeated(self.derivative.prepare)


class _Runner:
    """Runs a program's tapes. It is apart from the program, so that no cycle keeps their memory alive."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.kernels = device, Kernels()
        self._executors: dict[tuple[int, bool], Executor] = {}

    def run(self, tape: Tape, inputs: Sequence[Tensor], rough: Derivative | None = None) -> list[Tensor]:
        """`rough` asks for bfloat16, and is the derivative that the tape belongs to."""
        with torch.no_grad(), full_precision(self.device):
            if (key := (id(tape), rough is not None)) not in self._executors:
                with building():
                    tape = tape if rough is None else in_bf16(tape, _masks(rough))
                    self._executors[key] = Executor(self.kernels.lower(tape))
            return self._executors[key](*inputs)

    def repeated(self, tape: Tape, first: Sequence[Tensor] = (), rough: Derivative | None = None) -> Repeated:
        """The tape as a function of the inputs that follow `first`."""
        return Repeated(lambda rest: self.run(tape, [*first, *rest], rough), tape)


def _masks(derivative: Derivative) -> set[Value]:
    return {node.outputs[0] for node in derivative.prepare.nodes if node.op is not_negative}


class Linear:
    """A program's outputs and Jacobian products at one point. `rough` allows about 1% of error."""

    def __init__(self, runner: _Runner, derivative: Derivative, prepared: list[Tensor]) -> None:
        count = len(derivative.forward.outputs)
        self.outputs, self._residuals = prepared[:count], prepared[count:]
        self._runner, self._derivative = runner, derivative
        self._products: dict[tuple[int, bool], Repeated] = {}

    @property
    def has_rough(self) -> bool:
        return any(map(gains_from_bf16, self._derivative.forward.nodes))

    def jvp(self, tangents: Sequence[Tensor], rough: bool = False) -> list[Tensor]:
        return self._apply(self._derivative.forward, tangents, rough)

    def vjp(self, cotangents: Sequence[Tensor], rough: bool = False) -> list[Tensor]:
        return self._apply(self._derivative.backward, cotangents, rough)

    def _apply(self, tape: Tape, vectors: Sequence[Tensor], rough: bool) -> list[Tensor]:
        if (key := (id(tape), rough)) not in self._products:
            self._products[key] = self._runner.repeated(
                tape, self._residuals, self._derivative if rough else None
            )
        return self._products[key](_as(vectors, tape.inputs[len(self._residuals) :]))
