"""A generic model of how a reconstruction spoils an image, with eight parameters."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_MARGIN = 8  # Keeps the Fourier transform's wrap-around out of the image.
_ITERATIONS = 12
# A box or a disc inverts the frequencies at which a Gaussian blur of its variance has less gain than this.
_FAINT = 0.3


class Surrogate(NamedTuple):
    """Blur an image, add coloured noise, lose some frequencies, and restore it by total variation.

    Each effect can vanish, so the family runs from plain blur or noise to a regularised reconstruction from
    few measurements. Images are standardised. Parameters are logarithms or exponents, and spectra are
    relative to 1/8 cycle a pixel.

    Attributes:
        blur: The variance of the Gaussian blur.
        noise: The noise's amplitude.
        noise_slope: How it changes with frequency.
        noise_blur: The variance of a Gaussian blur of the noise alone.
        noise_spread: How much the amplitude differs between images.
        fidelity: The weight of the data against the total variation.
        fidelity_slope: How it changes with frequency.
        coverage: The frequency up to which all are measured. Above it, the share falls as 1 / frequency.
        floor: The least value that the restoration allows. It is read off the estimates, and not fitted.
    """

    blur: float
    noise: float
    noise_slope: float
    noise_blur: float
    noise_spread: float
    fidelity: float
    fidelity_slope: float
    coverage: float
    floor: float = -math.inf

    def __call__(self, clean: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Imitation estimates of a batch of images."""
        images = F.pad(clean.reshape(len(clean), -1, *clean.shape[-2:]), (_MARGIN,) * 4, "reflect")
        rows = torch.fft.fftfreq(images.shape[-2]).to(images)[:, None]
        columns = torch.fft.rfftfreq(images.shape[-1]).to(images)
        laplacian = 4 * (torch.sin(math.pi * rows) ** 2 + torch.sin(math.pi * columns) ** 2)
        band = (8 * torch.hypot(rows, columns).clamp(min=1 / 64)).log() / 2

        each = torch.randn(len(images), 1, 1, 1, generator=generator) * min(math.exp(self.noise_spread), 0.7)
        white = (torch.randn(images.shape, generator=generator) * each.exp()).to(images)
        fading = math.exp(self.noise_blur) * 2 * math.pi**2 * (rows**2 + columns**2 - 1 / 64)
        colour = (self.noise + self.noise_slope * band - fading.clamp(min=-3)).exp()
        blur = (-laplacian * math.exp(self.blur) / 2).exp()
        # Statistics cannot see that sign, so it is drawn for each image, and no critic learns to rely on it.
        inverted = torch.randint(2, (len(images), 1, 1, 1), generator=generator).to(images)
        blur = blur * (1 - 2 * inverted * torch.sigmoid(25 * (_FAINT - blur)))
        data = blur * torch.fft.rfft2(images) + colour * torch.fft.rfft2(white)

        # A soft mask keeps the result smooth in `coverage`, which the fit needs.
        luck = torch.rand(len(images), 1, *band.shape, generator=generator).to(images)
        measured = torch.sigmoid(4 * (self.coverage - 2 * band - luck.log()))
        weights = (self.fidelity_slope * band).exp() * measured
        restored = _restore(data, weights, laplacian, math.exp(self.fidelity), self.floor, images.shape[-2:])
        return restored[..., _MARGIN:-_MARGIN, _MARGIN:-_MARGIN].reshape(clean.shape)


def _restore(
    data: Tensor, weights: Tensor, laplacian: Tensor, fidelity: float, floor: float, shape: torch.Size
) -> Tensor:
    """Over-relaxed ADMM on fidelity * weights |F u - data|^2 / 2 + TV(u)."""
    penalty, relaxation = 0.7, 1.7
    image = torch.fft.irfft2(data, shape)
    denominator = (weights + penalty * laplacian).clamp(min=1e-20)
    fixed, gain = data * (weights / denominator), penalty / denominator
    gain[..., 0, 0], fixed[..., 0, 0] = 0, data[..., 0, 0]
    down, right = image.roll(-1, -2) - image, image.roll(-1, -1) - image
    for _ in range(_ITERATIONS):
        lost = (torch.addcmul(down * down, right, right) * (penalty * fidelity) ** 2).clamp_(min=1).rsqrt_()
        reflection, kept = 1 - 2 * lost, 1 - lost
        p, q = down * reflection, right * reflection
        divergence = torch.fft.rfft2(p.roll(1, -2) - p + q.roll(1, -1) - q)
        image = torch.fft.irfft2(torch.addcmul(fixed, gain, divergence), shape).clamp_(min=floor)
        down = down.add(image.roll(-1, -2) - image - down * kept, alpha=relaxation)
        right = right.add(image.roll(-1, -1) - image - right * kept, alpha=relaxation)
    return image
