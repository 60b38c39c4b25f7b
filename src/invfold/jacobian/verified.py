"""Find Jacobian products that pass their checks, or refuse."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, product
from typing import TypeVar

import torch
from torch import Tensor

from invfold.errors import DerivativeError
from invfold.jacobian import check
from invfold.jacobian.blackbox import LARGEST_BLACK_BOX, dense_jacobian
from invfold.jacobian.check import Check
from invfold.jacobian.completeness import probe_direction
from invfold.jacobian.jumps import jump_notes
from invfold.jacobian.operations import unwrapped
from invfold.jacobian.products import DenseProducts, Products, RecordProducts, as_operator
from invfold.jacobian.replay import Replay
from invfold.jacobian.space import norm, unit
from invfold.krylov.basis import Operator

# For finite differences, and for the adjoint test. Differences of a sound ReLU network in float32 get no
# closer than about 1%.
_TOLERANCES = (2e-2, 2e-3)
# Derivatives that a user's own operator supplies have no test suite behind them.
_FOREIGN_TOLERANCES = (1e-3, 1e-5)
_POWER_STEPS = 4
# Rough products of ordinary networks are off by under 1%, even along their own error.
_ROUGH_TOLERANCE = 0.05
# How far from a kink the Jacobian is taken, relative to |y|.
_NUDGE = 1e-5

T = TypeVar("T")


class Verified:
    """Products that agree with finite differences in every direction put to `verify`."""

    def __init__(self, replay: Replay, products: Products, at: Tensor | None = None, note: str = "") -> None:
        self.replay, self.problem, self.products, self._at = replay, replay.problem, products, at
        self.is_recorded = isinstance(products, RecordProducts)
        method = "record" if self.is_recorded else "finite differences"
        self._check = Check(method, 0.0, 0.0, 0.0, (note,) if note else ())
        foreign = self.is_recorded and _is_foreign(replay)
        self._tolerance, self._adjoint_tolerance = _FOREIGN_TOLERANCES if foreign else _TOLERANCES
        direction = probe_direction(self.problem)
        image = products.forward(direction)
        self._probe = direction, image
        self._verify_adjoint(direction, image)
        self.verify(direction, image, "a random direction", is_probe=True)
        if foreign:
            self._verify_strong_direction(image)
        self._check = replace(self._check, notes=jump_notes(replay, image) + self._check.notes)

    @property
    def check(self) -> Check:
        return replace(self._check, notes=self._check.notes + self.problem.solver.notes)

    def operator(self) -> Operator:
        """J, with its rough products unless they hide something. The attack then does without them too.

        Where large gains cancel, bfloat16 can lose a whole direction, which a search would never meet.
        That direction then stands out in the error of one product.
        """
        operator, (direction, image) = as_operator(self.problem, self.products), self._probe
        if operator.rough is None:
            return operator
        lost = unit(image - operator.rough.forward(direction))
        error = check.relative_error(operator.rough.backward(lost), operator.backward(lost))
        self.replay.rough = error <= _ROUGH_TOLERANCE
        return operator if self.replay.rough else replace(operator, rough=None)

    def verify(self, direction: Tensor, image: Tensor, name: str, is_probe: bool = False) -> None:
        """Raise DerivativeError unless `image` is the solver's slope along `direction`."""
        problem, replay = self.problem, self.replay

        def slope(step: float) -> Tensor:
            z = (step * problem.scale * direction).to(problem.dtype)
            whole = replay.probe(step) if is_probe else replay.change(z)
            return problem.observed(whole).to(image) / (step * problem.scale)

        steps: tuple[float, ...] = check.SINGLE_STEPS
        if not self.is_recorded:
            steps = (*steps, 1e-2, *check.DOUBLE_STEPS)
        errors = check.difference_errors(slope, image, steps if self._at is None else ())
        if self.is_recorded:
            errors = chain(errors, self._errors_in_double(direction, image))
        error, step = check.first_within(errors, self._tolerance)
        if not error <= self._tolerance:
            size = f"by {error:.1%} at best" if error <= 2 else "at every step"
            raise DerivativeError(f"The derivative differs from finite differences {size}, along {name}")
        if error >= self._check.error:
            self._check = replace(self._check, error=error, step=step)

    def _verify_strong_direction(self, image: Tensor) -> None:
        """An error along one direction among many is lost in a random one. Power steps bring it out."""
        for _ in range(_POWER_STEPS):
            direction = unit(self.products.backward(unit(image)))
            image = self.products.forward(direction)
        self._verify_adjoint(direction, image)
        self.verify(direction, image, "a direction of high gain")

    def _errors_in_double(self, direction: Tensor, image: Tensor) -> Iterator[tuple[float, float]]:
        """Where float32 has no step between kinks and rounding, the complete record runs in float64."""
        problem = self.problem
        centre = torch.zeros_like(direction) if self._at is None else self._at

        def output(step: float) -> Tensor:
            z = centre.double() + step * problem.scale * direction.double()
            return problem.observed(problem.codomain.flatten(self.replay.double(problem.point(z)))).double()

        with suppress(RuntimeError):  # An operation without a float64 kernel leaves the failure standing.
            base = output(0)
            slope = lambda step: ((output(step) - base) / (step * problem.scale)).to(image)
            yield from check.difference_errors(slope, image, check.DOUBLE_STEPS)

    def _verify_adjoint(self, direction: Tensor, image: Tensor) -> None:
        noise = torch.randn(len(image), generator=self.problem.generator("adjoint"), dtype=image.dtype)
        u = noise.to(image.device) / norm(noise) + 2 * image / (norm(image) or 1)
        error = check.adjoint_error(direction, image, u, self.products.backward(u))
        if error == float("inf"):
            raise DerivativeError("The derivative overflows or is NaN at y")
        if error > self._adjoint_tolerance:
            raise DerivativeError(f"J v and J^T u are not each other's transposes (off by {error:.1e})")
        self._check = replace(self._check, adjoint_error=max(error, self._check.adjoint_error))


def with_jacobian(replay: Replay, use: Callable[[Verified], T]) -> T:
    """`use` of the first Jacobian that passes its checks, and for which `use` raises no DerivativeError.

    In order: the record as it is, in float64, both just beside a kink, and dense finite differences.
    """
    problem, fault = replay.problem, replay.fault
    precisions = dict.fromkeys((problem.dtype, torch.float64)) if fault is None else {}
    for nudge, dtype in product((False, True), precisions):
        try:
            return use(_from_record(replay, dtype, nudge))
        except DerivativeError as error:
            fault = fault or error
    sampling = "use sample, which needs no derivative"
    if problem.size > LARGEST_BLACK_BOX:
        raise DerivativeError(
            f"{fault}. With {problem.size:,} entries, y is too large for finite differences (at most "
            f"{LARGEST_BLACK_BOX:,}). Keep such steps in torch (drop .item() and .numpy(), and wrap a NumPy "
            f"operator in invfold.linear_operator), perturb fewer entries with mask=, or {sampling}."
        ) from fault
    try:
        note = f"{fault}, so the Jacobian comes from finite differences."
        return use(Verified(replay, DenseProducts(dense_jacobian(problem)), note=note))
    except DerivativeError as error:
        raise DerivativeError(
            f"{fault}. Finite differences give no consistent Jacobian either, so the solver is not "
            f"differentiable at y, or is too noisy there. Run it in float64, or {sampling}."
        ) from error


def _from_record(replay: Replay, dtype: torch.dtype, nudge: bool) -> Verified:
    problem = replay.problem
    at, note = torch.zeros_like(problem.centre, dtype=dtype), ""
    if nudge:
        at += _NUDGE * problem.scale * problem.gaussian(problem.generator("nudge"))
        note = (
            "y lies exactly on a kink of the solver (a clipped entry, a tie or an exact zero), "
            "so the Jacobian is that of a point 100 dB away."
        )
    try:
        program = (
            replay.double if dtype == torch.float64 else replay.along_path(dtype) if nudge else replay.program
        )
        assert program is not None
        products = RecordProducts(problem, program.linearize(problem.point(at)), dtype)
        return Verified(replay, products, at if nudge else None, note)
    except RuntimeError as error:
        raise DerivativeError(f"The record's derivative fails to run ({error})") from error


def _is_foreign(replay: Replay) -> bool:
    assert replay.program is not None
    ops = {unwrapped(node.op) for node in replay.program.tape.nodes}
    return any(getattr(op, "namespace", "aten") not in ("aten", "prims") for op in ops)
