"""Joseph's discretisation of parallel rays, stored as a sparse matrix or computed as needed."""

import warnings
from collections.abc import Iterator
from typing import Any

import scipy.sparse
import torch
from torch import Tensor


class Rays:
    """Line integrals through a square image, one view at a time, with no stored matrix.

    Signals are columns: images (size^2, n), sinograms (views * detectors, n).
    """

    def __init__(self, size: int, angles: Tensor, detectors: int) -> None:
        self.size, self.angles, self.detectors = size, angles, detectors

    def views(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """For each view, the pixels that each ray meets and their weights, both (detectors, 2 * size).

        A ray crosses every row, or every column if it is nearer the horizontal, between two pixels.
        """
        middle = (self.size - 1) / 2
        lines = torch.arange(self.size, device=device)
        offsets = torch.arange(self.detectors, device=device).double()[:, None] - (self.detectors - 1) / 2
        for cos, sin in zip(self.angles.cos().tolist(), self.angles.sin().tolist(), strict=True):
            steep = abs(cos) >= abs(sin)
            across, along = (cos, -sin) if steep else (-sin, cos)
            crossing = (offsets - along * (lines.double() - middle)) / across + middle
            left = crossing.floor()
            fraction = (crossing - left).float()
            neighbours = torch.stack([left, left + 1], -1).long()
            weights = torch.stack([1 - fraction, fraction], -1) / abs(across)
            weights *= (neighbours >= 0) & (neighbours < self.size)
            neighbours.clamp_(0, self.size - 1)
            pixels = (
                lines[:, None] * self.size + neighbours if steep else neighbours * self.size + lines[:, None]
            )
            yield pixels.flatten(1), weights.flatten(1)

    def multiply(self, columns: Tensor, transpose: bool) -> Tensor:
        views = self.views(columns.device)
        if not transpose:
            return torch.cat(
                [(weights.to(columns)[:, None] @ columns[pixels])[:, 0] for pixels, weights in views]
            )
        image = columns.new_zeros(self.size**2, columns.shape[1])
        for (pixels, weights), view in zip(views, columns.split(self.detectors), strict=True):
            image.index_add_(
                0, pixels.flatten(), (weights.to(columns)[..., None] * view[:, None]).flatten(0, 1)
            )
        return image


class StoredRays(Rays):
    """The same operator as a CSR matrix. Its transpose is stored too: products by rows are far quicker."""

    def __init__(self, size: int, angles: Tensor, detectors: int) -> None:
        super().__init__(size, angles, detectors)
        blocks = []
        for pixels, weights in self.views(torch.device("cpu")):
            rays, hits = weights.nonzero(as_tuple=True)
            where = rays.int().numpy(), pixels[rays, hits].int().numpy()
            blocks.append(scipy.sparse.csr_array((weights[rays, hits].numpy(), where), (detectors, size**2)))
        matrix = scipy.sparse.vstack(blocks, format="csr")
        self._pair = _to_torch(matrix), _to_torch(matrix.T.tocsr())
        self._copies: dict[tuple[Any, ...], Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # torch cannot deep-copy a CSR tensor, and the geometry is far smaller than the matrix.
        return StoredRays, (self.size, self.angles, self.detectors)

    def multiply(self, columns: Tensor, transpose: bool) -> Tensor:
        key = transpose, columns.device, columns.dtype
        if key not in self._copies:
            self._copies[key] = self._pair[transpose].to(columns.device, columns.dtype)
        if columns.shape[1] == 1:
            return torch.mv(self._copies[key], columns[:, 0].contiguous())[:, None]
        return torch.mm(self._copies[key], columns.contiguous())


def _to_torch(matrix: scipy.sparse.csr_array) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return torch.sparse_csr_tensor(
            torch.from_numpy(matrix.indptr).int(),
            torch.from_numpy(matrix.indices).int(),
            torch.from_numpy(matrix.data),
            matrix.shape,
            check_invariants=False,
        )


class Product(torch.autograd.Function):
    """A product whose derivatives, of every order, are products with the operator or its transpose."""

    @staticmethod
    def forward(columns: Tensor, rays: Rays, transpose: bool) -> Tensor:
        return rays.multiply(columns, transpose)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.rays, ctx.transpose = inputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor, None, None]:
        return Product.apply(cotangents[0], ctx.rays, not ctx.transpose), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return Product.apply(tangents[0], ctx.rays, ctx.transpose)
