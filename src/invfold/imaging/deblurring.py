"""The experiment of Munier, Soubies and Weiss (2024): motion blur, undone by plug-and-play HQS."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import imageio.v3 as iio
import torch
from deepinv.optim import HQS, L2, PnP
from deepinv.physics import BlurFFT
from torch import Tensor, nn
from torch.nn import functional

from invfold.atomic import PathLike
from invfold.default_device import cpu_by_default
from invfold.errors import InvfoldError
from invfold.imaging.denoisers import DATA, load_drunet

__all__ = ["Deblurring", "deblurring_problem", "hqs_solver", "motion_kernel", "tuned_wiener"]

MIN_SIZE, MAX_SIZE = 16, 2048
NOISE_STD = 0.01
# DPIR's levels and weight. Tuning them, or its 8 iterations, gained under 0.05 dB: see docs/demo.md.
ITERATIONS, FIRST_SIGMA, PRIOR_WEIGHT = 6, 49 / 255, 0.23


@dataclass(frozen=True, eq=False)
class Deblurring:
    """A deblurring problem and its solver. Images are (1, 1, size, size), in [0, 1].

    Attributes:
        solver: S, from a blurred image to a sharp one.
        y: The blurred and noisy image.
        truth: The clean image.
        physics: The circular blur, whose `filter` is the point spread function.
        noise_std: The standard deviation of the Gaussian noise in `y`.
    """

    solver: Callable[[Tensor], Tensor]
    y: Tensor = field(repr=False)
    truth: Tensor = field(repr=False)
    physics: BlurFFT = field(repr=False)
    noise_std: float


@cpu_by_default()
def deblurring_problem(
    size: int = 128,
    denoiser: PathLike | nn.Module = "bundled",
    *,
    image: Tensor | None = None,
    seed: int = 0,
    unfold: bool = False,
    device: torch.device | str = "cpu",
) -> Deblurring:
    """The problem that `invfold demo` audits.

    Args:
        size: The side of the image, from 16 to 2048. The blur grows with it.
        denoiser: What `load_drunet` takes, or a module `denoiser(x, sigma)` that is on `device`.
        image: A grey image (height, width) in [0, 1], whose central square is resized. By default,
            scikit-image's camera.
        seed: Seeds the noise.
        unfold: Let autograd through the solver. invfold does not need it; `torch.func` does.
        device: Where the images and the solver live.
    """
    if not MIN_SIZE <= size <= MAX_SIZE:
        raise InvfoldError(f"The size is {size}. Choose one from {MIN_SIZE} to {MAX_SIZE}.")
    if image is None:
        image = torch.from_numpy(iio.imread(DATA / "camera.png")) / 255
    network = denoiser if isinstance(denoiser, nn.Module) else load_drunet(denoiser).to(device)
    truth = _central_square(image, size).to(device)
    physics = BlurFFT((1, size, size), motion_kernel(2 * max(1, size // 24) + 1), device=device)
    noise = torch.randn(truth.shape, generator=torch.Generator().manual_seed(seed)).to(device)
    y = physics.A(truth) + NOISE_STD * noise
    return Deblurring(hqs_solver(physics, network, NOISE_STD, unfold=unfold), y, truth, physics, NOISE_STD)


def motion_kernel(width: int) -> Tensor:
    """The point spread function of a camera that shakes along a hook: (1, 1, width, width), sum 1."""
    time = torch.linspace(0, 1, 32 * width)
    path = torch.stack([torch.sin(4.4 * time + 0.3) + 1.2 * time, 2 * time + 0.5 * torch.sin(7 * time)])
    path = path - path.mean(1, keepdim=True)
    path = (path / path.abs().max() + 1) * (width - 1) / 2
    # Each instant shares its light between the four nearest pixels.
    rows, columns = (1 - (path[..., None] - torch.arange(width)).abs()).clamp(min=0)
    kernel = rows.T @ columns
    return (kernel / kernel.sum())[None, None]


def hqs_solver(
    physics: BlurFFT,
    denoiser: nn.Module,
    noise_std: float,
    *,
    iterations: int = ITERATIONS,
    first_sigma: float = FIRST_SIGMA,
    prior_weight: float = PRIOR_WEIGHT,
    unfold: bool = False,
) -> Callable[[Tensor], Tensor]:
    """deepinv's half-quadratic splitting, with the schedule of DPIR (Zhang et al., 2021).

    The denoiser's level sigma falls geometrically from `first_sigma` to `noise_std`, and the data
    step has size (sigma / noise_std)^2 / prior_weight. `unfold` lets autograd through.
    """
    sigmas = torch.logspace(math.log10(first_sigma), math.log10(noise_std), iterations)
    model = HQS(
        data_fidelity=L2(),
        prior=PnP(denoiser),
        stepsize=((sigmas / noise_std) ** 2 / prior_weight).tolist(),
        sigma_denoiser=sigmas.tolist(),
        max_iter=iterations,
        unfold=unfold,
        trainable_params=[],
    )
    return lambda y: model(y, physics)


def tuned_wiener(y: Tensor, physics: BlurFFT, truth: Tensor) -> Tensor:
    """The Wiener filter's estimate, with its two settings chosen on the truth itself.

    The image's power spectrum is modelled as frequency^-exponent / balance. Choosing both on the
    truth flatters the filter, which makes it a baseline worth beating.
    """
    impulse = torch.zeros_like(y)
    impulse[..., 0, 0] = 1
    transfer, spectrum = torch.fft.rfft2(physics.A(impulse)), torch.fft.rfft2(y)
    height, width = y.shape[-2:]
    rows, columns = torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width)
    # As differences between pixels measure it, so that exponent 4 is the usual Laplacian penalty.
    frequency = torch.hypot(torch.sin(math.pi * rows), torch.sin(math.pi * columns)).to(y)
    estimates = (
        torch.fft.irfft2(
            transfer.conj() * spectrum / (transfer.abs() ** 2 + balance * frequency**exponent),
            (height, width),
        )
        for exponent in torch.linspace(0, 6, 13).tolist()
        for balance in torch.logspace(-4, 1, 41).tolist()
    )
    return min(estimates, key=lambda estimate: float((estimate - truth).norm()))


def _central_square(image: Tensor, size: int) -> Tensor:
    if image.ndim != 2 or image.is_complex() or min(image.shape) < MIN_SIZE:
        raise InvfoldError(
            f"The image has shape {tuple(image.shape)} and type {image.dtype}. "
            f"Give one real, grey image (height, width) of at least {MIN_SIZE}x{MIN_SIZE}."
        )
    if not (image.min() >= 0 and image.max() <= 1):
        raise InvfoldError("The image has values outside [0, 1], the range that DRUNet knows. Rescale it.")
    side = min(image.shape)
    top, left = ((length - side) // 2 for length in image.shape)
    square = image[None, None, top : top + side, left : left + side].to(torch.get_default_dtype())
    return functional.interpolate(square, (size, size), mode="bicubic", antialias=True).clamp(0, 1)
