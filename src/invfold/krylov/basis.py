"""An orthonormal basis V with its images J V and J^T J V, and the best triplets that it holds."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from invfold.errors import DerivativeError

Product = Callable[[Tensor], Tensor]

_LARGEST_MISMATCH = 5e-3


@dataclass(frozen=True)
class Operator:
    """A real matrix J, known by its products with flat vectors. `rough` is a quicker approximation of it."""

    forward: Product
    backward: Product
    rows: int
    columns: int
    dtype: torch.dtype
    device: torch.device
    rough: "Operator | None" = None

    def random(self, generator: torch.Generator) -> Tensor:
        return torch.randn(self.columns, generator=generator, dtype=self.dtype).to(self.device)


class Triplets(NamedTuple):
    """Singular values, with their vectors as rows, and how many products with J^T J they took."""

    values: Tensor
    right: Tensor
    left: Tensor
    residuals: Tensor
    products: int


def length(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1, dtype=torch.float64)


def residual_scale(squares: Tensor, largest: Tensor | float, tol: float) -> Tensor:
    """What residuals are relative to: sigma^2, with a floor for values that are zero to rounding."""
    return squares.clamp(min=largest * 100 * torch.finfo(torch.float64).eps / tol + 1e-300)


class Basis:
    """Products are stored divided by `scale`, so that J^T J stays in range at any scale of the data."""

    def __init__(self, operator: Operator, capacity: int) -> None:
        self.operator, self.capacity = operator, min(capacity, operator.columns)
        self.size = self.products = 0
        self.scale = 0.0

        def rows(width: int) -> Tensor:
            return torch.empty(self.capacity, width, dtype=operator.dtype, device=operator.device)

        self._vectors, self._normals, self._images = (
            rows(operator.columns),
            rows(operator.columns),
            rows(operator.rows),
        )
        self._projection = torch.zeros(self.capacity, self.capacity, dtype=torch.float64)

    def orthogonalized(self, vector: Tensor) -> Tensor:
        vectors = self._vectors[: self.size]
        return vector - (vector @ vectors.T) @ vectors

    def extend(self, direction: Tensor) -> bool:
        """Add what is new in `direction`, at one product. False if nothing is."""
        # Twice is enough, unless the second pass shows that only rounding was left by the first.
        for _ in range(2):
            direction = self.orthogonalized(direction / length(direction).clamp(min=1e-300))
        kept = length(direction).item()
        if not kept > 0.5:
            return False
        new, vector = self.size, direction / kept
        image = self.operator.forward(vector)
        self.scale = self.scale or length(image).item()
        image = image / (self.scale or 1)
        normal = self.operator.backward(image) / (self.scale or 1)
        self._vectors[new], self._images[new], self._normals[new] = vector, image, normal
        self.size, self.products = new + 1, self.products + 1
        column = (self._images[: self.size] @ image).to("cpu", torch.float64)
        if not math.isfinite(column[new] + length(normal).item()):
            raise DerivativeError("A Jacobian product overflows or is NaN")
        # <J v_i, J v> = <v_i, J^T J v> is a free adjoint test, along the very directions that matter.
        mismatch = ((self._vectors[: self.size] @ normal).to(column) - column).abs().max()
        if mismatch > _LARGEST_MISMATCH * max(column[new], self._projection.diagonal().max()):
            raise DerivativeError("J v and J^T u are not each other's transposes")
        self._projection[new, : self.size] = self._projection[: self.size, new] = column
        return True

    def ritz(self) -> tuple[Tensor, Tensor]:
        """Estimates of (sigma / scale)^2, descending, and their vectors' coefficients as rows."""
        squares, columns = torch.linalg.eigh(self._projection[: self.size, : self.size])
        return squares.flip(0).clamp(min=0), columns.T.flip(0)

    def residuals(self, squares: Tensor, coefficients: Tensor) -> Tensor:
        """J^T J v - sigma^2 v for each Ritz pair, from stored products alone."""
        normals = self._combine(coefficients, self._normals)
        return normals.addmm_(
            (squares[:, None] * coefficients).to(normals), self._vectors[: self.size], alpha=-1
        )

    def restart(self, coefficients: Tensor) -> None:
        """Keep only the combinations in the orthonormal rows of `coefficients`."""
        kept = len(coefficients)
        for stored in (self._vectors, self._images, self._normals):
            stored[:kept] = self._combine(coefficients, stored)
        self._projection[:kept, :kept] = (
            coefficients @ self._projection[: self.size, : self.size] @ coefficients.T
        )
        self.size = kept

    def vectors(self, coefficients: Tensor) -> Tensor:
        return self._combine(coefficients, self._vectors)

    def triplets(self, coefficients: Tensor, residuals: Tensor) -> Triplets:
        """The values come from J v, where small ones are not lost by squaring."""
        images = self._combine(coefficients, self._images).double()
        values = length(images)
        # Householder QR completes the left vectors of zero values, whose images are only rounding.
        left, triangle = torch.linalg.qr(images.T)
        left = (left * torch.where(triangle.diagonal() < 0, -1, 1)).T
        order = values.argsort(descending=True, stable=True)
        right = self.vectors(coefficients)[order]
        return Triplets(
            values[order] * self.scale,
            right,
            left[order].to(right),
            residuals.to(values)[order],
            self.products,
        )

    def _combine(self, coefficients: Tensor, stored: Tensor) -> Tensor:
        return coefficients.to(stored) @ stored[: self.size]
