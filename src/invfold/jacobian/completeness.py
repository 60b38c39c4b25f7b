"""Does the record hold all that the output depends on?

A number that leaves torch and comes back is a constant on the tape. So record the solver again, at a
nearby point: a constant that has changed depends on y. Unlike a finite difference, this test has no
tolerance for a small or low-rank error to hide under.
"""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from invfold.errors import DerivativeError, InvfoldError
from invfold.jacobian.aliasing import stored_entries
from invfold.jacobian.problem import Problem
from invfold.jacobian.space import is_inexact, norm
from invfold.jacobian.tape import Tape, Value


class _Verdict(IntEnum):
    SAME = 0
    OTHER_NUMBERS = 1
    OTHER_PATH = 2


def probe_direction(problem: Problem) -> Tensor:
    """Random, with some of y in it, so that norms, means and maxima of y all move."""
    direction = problem.gaussian(problem.generator("check"))
    direction = direction / norm(direction) + 0.3 * problem.centre / problem.scale
    return direction / norm(direction)


def verify_record(problem: Problem) -> tuple[float, Tensor]:
    """Raise DerivativeError if the record misses part of the solver. Returns a step and its change."""
    first, direction = problem.solver.first, probe_direction(problem)
    largest = max(1e-3 if first.escapes else 1e-4, 8 * problem.rounding)
    for step in (largest, largest / 10, largest / 100):
        try:
            nearby = problem.solver.record(problem.solver_input(step * problem.scale * direction))
            change = problem.difference(nearby.outputs, problem.output)
        except InvfoldError as error:
            require_repeatable(problem)
            raise DerivativeError(
                f"y lies on the edge of the solver's domain. {error}".rstrip(".")
            ) from error
        verdict = _compare(first.tape.pruned(guards=False), nearby.tape.pruned(guards=False))
        if verdict is _Verdict.SAME:
            return step, change
        if verdict is _Verdict.OTHER_NUMBERS:
            break
    require_repeatable(problem)
    if verdict is _Verdict.OTHER_PATH:
        raise DerivativeError("The solver takes another branch at every point tried near y")
    where = f" (at {', '.join(first.escapes[:3])})" if first.escapes else ""
    raise DerivativeError(f"Numbers that depend on y leave torch{where} and come back into the result")


def require_repeatable(problem: Problem) -> None:
    again = problem.solver_change(torch.zeros_like(problem.centre))
    # Sums on a GPU, and threads outside torch, round differently from call to call.
    if norm(again) > 100 * torch.finfo(problem.codomain.dtype).eps * norm(problem.output):
        raise InvfoldError(
            "Two calls of the solver on the same y give different results, from randomness or state that "
            "invfold cannot reach. Seed its generator, or reset that state, at the start of each call."
        )


def _compare(one: Tape, other: Tape) -> _Verdict:
    if len(one.nodes) != len(other.nodes):
        return _Verdict.OTHER_PATH
    same, numbers, path = _Verdict
    twins = dict(zip(one.values(), other.values(), strict=False))
    compared: set[tuple[Value, Value]] = set()

    def compare(a: Any, b: Any) -> _Verdict:
        if isinstance(a, Value) and isinstance(b, Value):
            if a.constant is None or b.constant is None or (a.shape, a.dtype) != (b.shape, b.dtype):
                return same if twins.get(a) is b and a.shape == b.shape else path
            if (a, b) in compared:
                return same
            compared.add((a, b))
            return same if _same_numbers(a.constant, b.constant) else numbers if is_inexact(a.dtype) else path
        if isinstance(a, list | tuple) and isinstance(b, list | tuple):
            return max(map(compare, a, b), default=same) if len(a) == len(b) else path
        if isinstance(a, float | complex):
            return same if repr(a) == repr(b) else numbers
        return same if isinstance(a, torch.Generator) or a == b else path

    def describe(tape: Tape) -> list[Any]:
        return [tape.outputs, *([node.op, node.args, list(node.kwargs.items())] for node in tape.nodes)]

    return compare(describe(one), describe(other))


def _same_numbers(one: Tensor, other: Tensor) -> bool:
    one, other = stored_entries(one), stored_entries(other)
    if one.shape != other.shape:
        return False
    if torch.equal(one, other):
        return True
    # A GPU's sums are not repeatable to the last bit.
    slack = (
        0.0 if one.is_cpu or not is_inexact(one.dtype) else 2e-6 * one.nan_to_num(0, 0, 0).abs().max().item()
    )
    return torch.allclose(one, other, rtol=0, atol=slack, equal_nan=True)
