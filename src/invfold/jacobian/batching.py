"""Run many points at once, for solvers whose steps are too small to keep the processor busy.

Batch normalisation, early stopping and shared noise all couple the items of a batch. So the batched
record is used only once it has given what the single one gives.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from invfold.jacobian.problem import Problem
from invfold.jacobian.program import Program
from invfold.jacobian.rules import Rules
from invfold.jacobian.space import unit
from invfold.jacobian.tape import Tape
from invfold.limits import free_memory

# A step on tensors of this many bytes outweighs the cost of starting it.
_BUSY_BYTES = {"cpu": 2**19, "cuda": 2**25}
_WIDEST = 32


def useful_width(problem: Problem, tape: Tape) -> int:
    """How many points to run at once. 1 where batching cannot work, or would not pay."""
    shapes = problem.domain.shapes + problem.codomain.shapes
    if tape.has_guards or len(tape.nodes) < 20 or any(shape[:1] != (1,) for shape in shapes):
        return 1
    total = sum(value.nbytes for value in tape.values())
    width = min(_BUSY_BYTES.get(problem.device.type, 0) * len(tape.nodes) // total, _WIDEST)
    return width if width >= 4 and width * total < free_memory(problem.device) else 1


class Batch:
    """The solver's record on `width` measurements, stacked on their first axis. Short lists are padded."""

    def __init__(self, problem: Problem, width: int, rules: Rules) -> None:
        self._problem, self.width = problem, width
        stacked = problem.solver.stacked(width)
        self._program = Program(stacked.first.tape, stacked.parts, rules)
        self._base = [problem.codomain.flatten(item) for item in self._items(self._program(stacked.parts))]

    def changes(self, points: Sequence[Tensor]) -> list[Tensor]:
        return self._changes(self._program(self._inputs(points)), len(points))

    def gradients(self, points: Sequence[Tensor], rough: bool) -> list[tuple[Tensor, Tensor]]:
        """Each point's change, and the gradient of that change's size."""
        problem, linear = self._problem, self._program.linearize(self._inputs(points))
        changes = self._changes(linear.outputs, len(points))
        units = (problem.embedded(unit(problem.observed(change))) for change in changes)
        gradients = self._items(linear.vjp(self._stack([*map(problem.codomain.split, units)]), rough))
        flat = (problem.gradient(problem.domain.flatten(gradient)) for gradient in gradients)
        return list(zip(changes, flat, strict=False))

    def _inputs(self, points: Sequence[Tensor]) -> list[Tensor]:
        return self._stack([self._problem.solver_input(z) for z in points])

    def _changes(self, outputs: Sequence[Tensor], count: int) -> list[Tensor]:
        return [*map(self._problem.difference, self._items(outputs)[:count], self._base)]

    def _stack(self, items: list[list[Tensor]]) -> list[Tensor]:
        padded = items + items[-1:] * (self.width - len(items))
        return [torch.cat(parts) for parts in zip(*padded, strict=True)]

    def _items(self, parts: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        return list(zip(*(part.split([1] * self.width) for part in parts), strict=True))
