"""The solver at any point near y: from its verified record where that holds, and else from itself."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor

from invfold.errors import DerivativeError, InvfoldError
from invfold.jacobian.batching import Batch, useful_width
from invfold.jacobian.completeness import probe_direction, require_repeatable, verify_record
from invfold.jacobian.problem import Problem
from invfold.jacobian.products import Products, RecordProducts
from invfold.jacobian.program import Program
from invfold.jacobian.rules import Rules
from invfold.jacobian.space import at_least, norm, unit
from invfold.jacobian.tape import OtherPath, Tape

# Guards that fail this much more often than they hold only waste time.
_PATIENCE = 3
_FEWEST_FOR_BATCH = 60
# Among a million entries, one missing direction of ordinary gain is still 10 times this share of the change.
FAR, _AGREEMENT = 3e-2, 1e-4

T = TypeVar("T")


class Replay:
    """Making one checks the record.

    Attributes:
        program: The record, or None if it is of no use.
        fault: Why not.
        trusted: Whether the program stands in for the solver at finite distance.
        rough: Whether gradients may come from rough products.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self._rules = problem, Rules()
        self.program: Program | None = None
        self.fault: DerivativeError | None = None
        self.trusted = self._matches_solver = False
        self.rough = True
        self._misses = 0
        self._probed: dict[float, Tensor] = {}
        try:
            self._adopt(problem.solver.first.tape)
            self._matches_solver = self._agrees_far_away()
            if not self._matches_solver:
                step, self._probed[step] = verify_record(problem)
        except DerivativeError as fault:
            self.program, self.fault, self.trusted = None, fault, False

    @cached_property
    def double(self) -> Program:
        """The path that the solver took at y, in float64."""
        return self.along_path(torch.float64)

    def along_path(self, precision: torch.dtype) -> Program:
        solver = self.problem.solver
        return Program(solver.first.tape.promoted(precision), solver.parts, self._rules)

    def change(self, z: Tensor) -> Tensor:
        """S(y + b) - S(y), whole."""
        outputs = self._replayed(lambda program: program(self.problem.solver_input(z)))
        return (
            self.problem.solver_change(z) if outputs is None else self.problem.difference(outputs, self._base)
        )

    def probe(self, step: float) -> Tensor:
        """The change at `step` (relative to |y|) along the probe direction, where all the checks look.

        It is the user's solver's own, unless the program has been seen to match that.
        """
        if step not in self._probed:
            change = self.change if self._matches_solver else self.problem.solver_change
            self._probed[step] = change(step * self.problem.scale * probe_direction(self.problem))
        return self._probed[step]

    def changes(self, points: Iterable[Tensor], count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each of `count` points with its change."""
        for group, batch in self._groups(points, count):
            yield from zip(
                group, map(self.change, group) if batch is None else batch.changes(group), strict=True
            )

    def gradients(self, points: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each point's change, and to within about 1% the gradient of that change's size."""
        for group, batch in self._groups(points, 8 * len(points)):
            yield from map(self._gradient, group) if batch is None else batch.gradients(group, self.rough)

    def linearize(self, z: Tensor) -> tuple[Tensor, Products]:
        """S(y + b) - S(y), and the Jacobian there. Needs a `program`."""
        assert self.program is not None
        problem, point = self.problem, self.problem.solver_input(z)
        linear = self._replayed(lambda program: program.linearize(point))
        if linear is not None:
            change = problem.difference(linear.outputs, self._base)
        elif not problem.solver.first.tape.has_guards:
            change, linear = problem.solver_change(z), self.program.linearize(point)
        else:
            recording = problem.solver.record(point)
            change = problem.difference(recording.outputs, problem.output)
            linear = Program(recording.tape.promoted(torch.float32), point, self._rules).linearize(point)
        return change, RecordProducts(problem, linear, problem.dtype)

    def confirm(self, z: Tensor, change: Tensor) -> bool:
        """Whether the replay agrees with the solver's own `change` at z. If not, it is trusted no more."""
        if self.trusted and norm(self.change(z) - change) > 1e-3 * norm(change) + 4 * self._noise:
            self.trusted = False
            return False
        return True

    def _gradient(self, z: Tensor) -> tuple[Tensor, Tensor]:
        change, products = self.linearize(z)
        return change, products.backward(unit(self.problem.observed(change)), self.rough)

    def _groups(self, points: Iterable[Tensor], calls: int) -> Iterator[tuple[list[Tensor], Batch | None]]:
        """`calls` is how much work is to come. A batch is set up only for enough, but then kept."""
        worthwhile = self.trusted and (calls >= _FEWEST_FOR_BATCH or "_batch" in vars(self))
        batch, remaining = self._batch if worthwhile else None, iter(points)
        while group := list(islice(remaining, batch.width if batch else 1)):
            yield group, batch if batch and 2 * len(group) >= batch.width else None

    @cached_property
    def _batch(self) -> Batch | None:
        assert self.program is not None
        problem, generator = self.problem, self.problem.generator("batch")
        if (width := useful_width(problem, self.program.tape)) > 1:
            # The solver may take no batch, and then neither its errors nor its warnings concern the user.
            with suppress(InvfoldError, RuntimeError), warnings.catch_warnings(action="ignore"):
                batch = Batch(problem, width, self._rules)
                points = [FAR * problem.scale * problem.gaussian(generator) for _ in range(width)]
                together = batch.changes(points)
                if all(_agree(together[i], self.change(points[i])) for i in (0, -1)):
                    return batch
        return None

    def _agrees_far_away(self) -> bool:
        """A replay that matches the solver at a distant point misses nothing. This is the cheap proof."""
        problem = self.problem
        z = FAR * problem.scale * probe_direction(problem)
        with suppress(InvfoldError):
            if (outputs := self._replayed(lambda program: program(problem.solver_input(z)))) is not None:
                return _agree(problem.difference(outputs, self._base), self.probe(FAR))
        return False

    def _replayed(self, action: Callable[[Program], T]) -> T | None:
        if self.program is None or not self.trusted or self._misses > _PATIENCE:
            return None
        try:
            result = action(self.program)
        except OtherPath:
            self._misses += 1
            return None
        self._misses = max(self._misses - 1, -_PATIENCE)
        return result

    def _adopt(self, tape: Tape) -> None:
        problem = self.problem
        half = any(at_least(value.dtype, torch.float32) != value.dtype for value in tape.values())
        escapes = problem.solver.first.escapes
        trusted = not half and not escapes
        program = Program(tape, problem.solver.parts, self._rules)
        try:
            try:
                outputs = program(problem.solver.parts) if trusted else None
            except OtherPath:  # y is so near a branch that rounding decides it.
                outputs, trusted = None, False
            if outputs is None:
                program = self.along_path(torch.float32)
                outputs = program(problem.solver.parts)
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            raise DerivativeError(f"The solver's record cannot be replayed ({error})") from error
        self._base = problem.codomain.flatten(outputs)
        self._noise = norm(self._base - problem.output)
        # NumPy can write into a tensor unseen, so after an escape only rounding is forgiven.
        if not self._noise <= (0.2 if half else 1e-4 if escapes else 1e-2) * norm(problem.output):
            require_repeatable(problem)
            raise DerivativeError(
                "The solver's record does not reproduce its output: it changes tensors outside torch, "
                "or amplifies rounding errors until they show"
            )
        self.program, self.trusted = program, trusted


def _agree(change: Tensor, reference: Tensor) -> bool:
    return norm(change - reference) < _AGREEMENT * norm(reference)
