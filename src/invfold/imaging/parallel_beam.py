"""Parallel-beam CT as a deepinv physics."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from deepinv.physics import LinearPhysics
from torch import Tensor

from invfold.default_device import cpu_by_default
from invfold.errors import InvfoldError
from invfold.imaging.rays import Product, Rays, StoredRays

# The matrix has under two entries for each pixel and view: 8 bytes each, stored twice.
_BYTES_PER_PIXEL_AND_VIEW = 32
_LARGEST_SIZE = 8192


class ParallelBeam(LinearPhysics):
    """Parallel-beam CT with an exact adjoint, scaled to operator norm 1.

    Images are (..., size, size) and sinograms (..., views, detectors), with 2 ceil(size / sqrt 2) + 1
    detectors, each one pixel wide. Up to the factor `scale`, this is ASTRA's "linear" projector.
    Products run on the device and in the precision of their input, and are differentiable to any order.

    Args:
        size: The image's side in pixels, up to 8192.
        angles: A number of views, spread evenly over half a turn, or their angles in radians.
        matrix_gb: The most memory to spend on a sparse matrix. Past it the operator is matrix-free.
        **kwargs: For `deepinv.physics.LinearPhysics`, such as `noise_model`.

    Attributes:
        scale: A(x) is `scale` times the line integrals, with lengths in pixels.
    """

    @cpu_by_default()
    def __init__(
        self, size: int, angles: int | Sequence[float] | Tensor, matrix_gb: float = 2.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if not 2 <= size <= _LARGEST_SIZE:
            raise InvfoldError(f"The image size is {size}. Give a side of 2 to {_LARGEST_SIZE} pixels.")
        self.size = size
        self.angles = _radians(angles)
        self.detectors = 2 * math.ceil(size / math.sqrt(2)) + 1
        fits = _BYTES_PER_PIXEL_AND_VIEW * size**2 * len(self.angles) <= matrix_gb * 1e9
        self.rays = (StoredRays if fits else Rays)(size, self.angles, self.detectors)
        self.scale = 1 / _norm(self.rays)

    def A(self, x: Tensor, **kwargs: Any) -> Tensor:
        """The sinograms of images."""
        return self._product(x, transpose=False)

    def A_adjoint(self, y: Tensor, **kwargs: Any) -> Tensor:
        """The back-projections of sinograms."""
        return self._product(y, transpose=True)

    def measure(self, x: Tensor, noise: float = 0.025, seed: int | None = 0) -> Tensor:
        """Sinograms with Gaussian noise, whose deviation is `noise` times each sinogram's mean |y|.

        With `seed=None` the noise comes from torch's global generator, and is new on each call.
        """
        y = self.A(x)
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        draws = torch.randn(y.shape, generator=generator, device="cpu").to(y)
        return y + noise * y.abs().mean((-2, -1), keepdim=True) * draws

    def _product(self, signal: Tensor, transpose: bool) -> Tensor:
        shapes = (self.size, self.size), (len(self.angles), self.detectors)
        given, wanted = shapes[transpose], shapes[not transpose]
        if signal.shape[-2:] != given or signal.dtype not in (torch.float32, torch.float64):
            raise InvfoldError(
                f"Got a {signal.dtype} tensor of shape {tuple(signal.shape)}. "
                f"Give float32 or float64 of shape (..., {given[0]}, {given[1]})."
            )
        columns = Product.apply(signal.reshape(-1, math.prod(given)).T, self.rays, transpose)
        return (self.scale * columns).T.reshape(*signal.shape[:-2], *wanted).contiguous()


def _radians(angles: int | Sequence[float] | Tensor) -> Tensor:
    radians = torch.as_tensor(angles).cpu()
    if radians.ndim == 0 and not radians.is_floating_point() and radians > 0:
        return torch.arange(int(radians), dtype=torch.float64) * math.pi / int(radians)
    if radians.ndim != 1 or len(radians) == 0 or not (radians.abs() <= 2.001 * math.pi).all():
        raise InvfoldError(
            "Cannot use these angles. Give a positive number of views, "
            "or a list of radians (not degrees) between -2 pi and 2 pi."
        )
    return torch.as_tensor(angles, dtype=torch.float64).cpu()


def _norm(rays: Rays) -> float:
    """Power iteration. The top singular vector is positive and smooth, so ones are a close start."""
    image = torch.ones(rays.size**2, 1, dtype=torch.float32)
    for _ in range(6):
        image = rays.multiply(rays.multiply(image / image.norm(), False), True)
    return math.sqrt(image.norm())
