"""A solver, a measurement and a question about them, in flat coordinates.

A perturbation is a real vector z over the measured entries, in units of their noise level. A change
is a real vector over the output. Everything above this module works with those two alone.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from invfold.errors import InvfoldError
from invfold.jacobian.solver import Solver
from invfold.jacobian.space import Space, as_tensor, leaves, map_tensors, norm, same_but_for_unit_axes
from invfold.limits import whole_number


class Problem:
    """See `invfold.audit` for the arguments.

    Attributes:
        size: The number of real coordinates of a perturbation.
        output_size: The number of real coordinates of the output that are looked at.
        output: S(y), flat and whole.
        y_norm: |y|, in units of the noise level.
        scale: The same, or where y is zero the norm of a measurement of ones.
        rounding: The size of the rounding errors in y, relative to `scale`.
    """

    def __init__(
        self,
        solver: Callable[[Any], Any],
        y: Any,
        mask: Any = None,
        noise_std: Any = None,
        region: Any = None,
        quantity: Callable[[Any], Any] | None = None,
        seed: int = 0,
    ) -> None:
        self.seed = whole_number("seed", seed, 0)
        if quantity is not None and not callable(quantity):
            raise InvfoldError(
                f"quantity is {quantity!r}. Give a function of the output, such as torch.mean."
            )
        self.solver = Solver(solver if quantity is None else lambda y: quantity(solver(y)), y, self.seed)
        self.domain, self.codomain = self.solver.domain, self.solver.codomain
        self.dtype, self.device = self.domain.dtype, self.domain.device
        self._y = self.domain.flatten(self.solver.parts)
        self.output = self.codomain.flatten(self.solver.first.outputs)
        self._measured = _selection("mask", mask, self.domain, "y")
        self._region = _selection("region", region, self.codomain, "the output")
        self._noise = None
        if noise_std is not None:
            self._noise = _take(_per_entry("noise_std", noise_std, self.domain, "y"), self._measured)
            if not (self._noise > 0).all():
                raise InvfoldError(
                    "noise_std is zero or negative somewhere. Leave exact entries out with mask=."
                )
        self.centre = _take(self._y, self._measured) / (1 if self._noise is None else self._noise)
        self.size, self.output_size = len(self.centre), len(self.observed(self.output))
        self.y_norm = norm(self._y if self._noise is None else self.centre)
        self.output_norm = norm(self.observed(self.output))
        self.scale = norm(self.centre) or math.sqrt(self.size)
        self.rounding = max(torch.finfo(dtype).eps for dtype in self.domain.dtypes) / 4

    def generator(self, purpose: str) -> torch.Generator:
        """Each purpose has its own stream, so a method gives the same result alone as inside an audit."""
        return torch.Generator().manual_seed(zlib.crc32(f"{purpose} {self.seed}".encode()))

    def gaussian(self, generator: torch.Generator) -> Tensor:
        """A random z of expected squared norm 1."""
        return torch.randn(self.size, generator=generator, dtype=self.dtype).to(self.device) / self.size**0.5

    def perturbation(self, z: Tensor) -> Tensor:
        """b, flat, for each z along the last axis."""
        return _put(z if self._noise is None else z * self._noise, self._measured, self.domain.size)

    def gradient(self, flat: Tensor) -> Tensor:
        """The transpose of `perturbation`."""
        return _take(flat, self._measured) * (1 if self._noise is None else self._noise)

    def point(self, z: Tensor) -> list[Tensor]:
        """y + b, in the precision of z."""
        return self.domain.split(self._y + self.perturbation(z))

    def solver_input(self, z: Tensor) -> list[Tensor]:
        """y + b, in the types of y."""
        return [part.to(like) for part, like in zip(self.point(z), self.solver.parts, strict=True)]

    def observed(self, flat: Tensor) -> Tensor:
        """The part of a flat output that lies in the region."""
        return _take(flat, self._region)

    def embedded(self, observed: Tensor) -> Tensor:
        """The transpose of `observed`."""
        return _put(observed, self._region, self.codomain.size)

    def difference(self, outputs: Sequence[Tensor], base: Tensor) -> Tensor:
        change = self.codomain.flatten(outputs) - base
        if not math.isfinite(norm(change)):
            raise InvfoldError(
                "The solver's output holds NaN or infinity for a perturbed measurement: it is unstable "
                "there, or the perturbation left its domain. Use a smaller radius, or clamp its input."
            )
        return change

    def solver_change(self, z: Tensor) -> Tensor:
        """S(y + b) - S(y), whole, from the user's own solver."""
        return self.difference(self.solver(self.solver_input(z)), self.output)


def _take(flat: Tensor, index: Tensor | None) -> Tensor:
    return flat if index is None else flat[..., index]


def _put(values: Tensor, index: Tensor | None, size: int) -> Tensor:
    return (
        values if index is None else values.new_zeros(*values.shape[:-1], size).index_copy_(-1, index, values)
    )


def _selection(name: str, mask: Any, space: Space, target: str) -> Tensor | None:
    if mask is None:
        return None
    index = _per_entry(name, mask, space, target).nonzero()[:, 0]
    if not len(index):
        raise InvfoldError(f"{name} selects no entry of {target}. Set it to True where entries count.")
    return index


def _per_entry(name: str, given: Any, space: Space, target: str) -> Tensor:
    """A real number for each coordinate of `space`, from what broadcasts to its tensors."""
    try:
        if len(space.shapes) == 1 and not leaves(given):
            parts = [torch.as_tensor(given, dtype=torch.float64)]
        elif isinstance(given, int | float):
            parts = [as_tensor(given)] * len(space.shapes)
        else:
            parts = leaves(map_tensors(lambda _, part: as_tensor(part), space.structure, given))
        # A file gives (H, W) for what a model returns as (1, 1, H, W).
        parts = [
            part.reshape(shape) if same_but_for_unit_axes(part.shape, shape) else part
            for part, shape in zip(parts, space.shapes, strict=True)
        ]
        flat = [
            (part.abs() if part.is_complex() else part)
            .to(space.device, space.dtype)[..., None]
            .expand(*shape, 1 + dtype.is_complex)
            .flatten()
            for part, shape, dtype in zip(parts, space.shapes, space.dtypes, strict=True)
        ]
    except (RuntimeError, ValueError, TypeError, LookupError) as error:
        shapes = ", ".join(str(tuple(shape)) for shape in space.shapes)
        raise InvfoldError(
            f"{name} does not fit {target}. Give an array that broadcasts to {shapes}."
        ) from error
    values = torch.cat(flat)
    if not values.isfinite().all():
        raise InvfoldError(f"{name} holds NaN or infinity. Give finite numbers.")
    return values
