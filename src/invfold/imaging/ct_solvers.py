"""The classical CT reconstructions: filtered back-projection and total variation."""

import math

import torch
from deepinv.models import Reconstructor
from torch import Tensor

from invfold.errors import InvfoldError
from invfold.imaging.parallel_beam import ParallelBeam


class FBP(Reconstructor):
    """Filtered back-projection, for views spread evenly over half a turn: `FBP()(y, physics)`.

    Args:
        cutoff: Where a Hann window on the ramp filter reaches zero, as a fraction of the Nyquist
            frequency. None leaves the bare ramp.
    """

    def __init__(self, cutoff: float | None = None) -> None:
        super().__init__()
        if cutoff is not None and not cutoff > 0:
            raise InvfoldError(f"The cutoff is {cutoff}. Give a positive number, or None for no window.")
        self.cutoff = cutoff

    def forward(self, y: Tensor, physics: ParallelBeam, **kwargs: object) -> Tensor:
        length = 2 ** math.ceil(math.log2(2 * physics.detectors))
        # Sampling the ramp's kernel, and not the ramp, gets the image's mean right.
        lags = torch.fft.fftfreq(length, 1 / length, device=y.device, dtype=y.dtype).round()
        kernel = torch.where(lags % 2 == 1, -1 / (math.pi * lags) ** 2, 0.25 * (lags == 0))
        response = torch.fft.rfft(kernel).real
        if self.cutoff is not None:
            frequency = torch.linspace(0, 1 / self.cutoff, len(response)).to(response).clamp(max=1)
            response = response * torch.cos(math.pi * frequency / 2) ** 2
        filtered = torch.fft.irfft(torch.fft.rfft(y, length) * response, length)[..., : physics.detectors]
        return physics.A_adjoint(filtered) * (math.pi / len(physics.angles) / physics.scale**2)


class TV(Reconstructor):
    """Minimise |A x - y|^2 / 2 + weight * TV(x) over x >= 0: `TV(weight)(y, physics)`.

    TV is the isotropic total variation. The method is Chambolle and Pock's primal-dual one, for a fixed
    number of iterations, so an image's result does not depend on its batch. The physics may be any
    linear one of norm at most 1.

    Args:
        weight: The weight of the total variation.
        iterations: How many primal-dual iterations to take.
    """

    def __init__(self, weight: float = 1e-3, iterations: int = 100) -> None:
        super().__init__()
        if not weight > 0 or iterations < 1:
            raise InvfoldError(f"Got weight {weight} and {iterations} iterations. Both must be positive.")
        self.weight, self.iterations = weight, iterations

    def forward(self, y: Tensor, physics: ParallelBeam, **kwargs: object) -> Tensor:
        # The duals are far smaller than the image, so a long primal step converges soonest.
        # Convergence needs step * (data_step |A|^2 + edge_step |D|^2) <= 1, and |D|^2 < 8.
        step = 8.0
        data_step, edge_step = 0.5 / step, 0.5 / (8 * step)
        x = ahead = torch.zeros_like(physics.A_adjoint(y))
        misfit, down, right = torch.zeros_like(y), x, x
        for _ in range(self.iterations):
            misfit = (misfit + data_step * (physics.A(ahead) - y)) / (1 + data_step)
            down = down.add(_difference(ahead, -2), alpha=edge_step / self.weight)
            right = right.add(_difference(ahead, -1), alpha=edge_step / self.weight)
            shrink = torch.addcmul(down * down, right, right).clamp(min=1).rsqrt()
            down, right = down * shrink, right * shrink
            # The duals' last row and column are zero, so rolling them wraps nothing round.
            divergence = down - down.roll(1, -2) + right - right.roll(1, -1)
            gradient = physics.A_adjoint(misfit).sub(divergence, alpha=self.weight)
            x, previous = x.sub(gradient, alpha=step).relu(), x
            ahead = torch.lerp(previous, x, 2.0)
        return x


def _difference(image: Tensor, axis: int) -> Tensor:
    """Forward differences, zero at the far edge."""
    return image.diff(dim=axis, append=image.narrow(axis, -1, 1))
