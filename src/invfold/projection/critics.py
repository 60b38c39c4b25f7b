"""The default critics. Both are smooth, so a projector is continuous and its Jacobian tells the truth."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from invfold.errors import InvfoldError
from invfold.limits import has_fast_bf16

SMALLEST_SIDE = 16
_LONGEST_VECTOR = 100_000


def is_image(shape: tuple[int, ...]) -> bool:
    """Whether signals of this shape are images, (height, width) or (channels, height, width)."""
    return len(shape) in (2, 3) and min(shape[-2:]) >= SMALLEST_SIDE


def default_critic(shape: tuple[int, ...]) -> nn.Module:
    if is_image(shape):
        return ImageCritic(math.prod(shape[:-2]))
    if len(shape) == 3 and is_image(shape[:2]):
        raise InvfoldError(
            f"Images of shape {shape} seem to have their channels last. Put them first, with movedim(-1, -3)."
        )
    if math.prod(shape) > _LONGEST_VECTOR:
        raise InvfoldError(
            f"There is no default critic for signals of shape {shape}: they are not images, and have over "
            f"{_LONGEST_VECTOR:,} entries. Give 2-D slices, or your own module as critic=."
        )
    return VectorCritic(math.prod(shape))


def values(critic: nn.Module, signals: Tensor) -> Tensor:
    """One number for each signal."""
    result = critic(signals)
    if result.numel() != len(signals):
        raise InvfoldError(
            f"The critic gave shape {tuple(result.shape)} for {len(signals)} signals. "
            "It must give one number for each."
        )
    return result.reshape(-1)


def gradients(critic: nn.Module, signals: Tensor) -> Tensor:
    """The critic's gradient at each signal. It is differentiable whenever autograd is on."""
    if isinstance(critic, ImageCritic):
        return critic.gradient(signals)
    differentiable = torch.is_grad_enabled() and (signals.requires_grad or critic.training)
    with torch.inference_mode(False), torch.enable_grad():
        if not (differentiable and signals.requires_grad):
            signals = signals.detach().clone().requires_grad_()
        return torch.autograd.grad(values(critic, signals).sum(), signals, create_graph=differentiable)[0]


class VectorCritic(nn.Module):
    """The length of a perceptron's output. Like a distance, it is never negative and has a crease at 0."""

    def __init__(self, length: int, width: int = 64) -> None:
        super().__init__()
        self.linear = nn.Linear(length, width, bias=False)
        self.layers = nn.Sequential(
            nn.Linear(length, width),
            nn.SiLU(),
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Linear(width, width),
        )

    def forward(self, signals: Tensor) -> Tensor:
        flat = signals.flatten(1)
        features = self.layers(3 * flat) + self.linear(flat) / 4
        return (features.square().sum(1) + 1e-6).sqrt()  # Signals arrive standardised.


class ImageCritic(nn.Module):
    """A sum of local energies, for images of any size.

    The sum is divided by the root of the pixel count, so its slope does not depend on the size, and
    patches are enough to train it.
    """

    # (channels, kernel, stride). A layer that keeps its input's shape is residual.
    LAYERS = (16, 3, 1), (32, 4, 2), (32, 3, 1), (64, 2, 2), (64, 3, 1), (64, 3, 1)
    STRIDE = 4
    GAIN = 4.0  # The details that matter are far smaller than the images' deviation, which is 1.

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.layers = nn.ModuleList()
        for width, kernel, stride in self.LAYERS:
            self.layers.append(_Layer(channels, width, kernel, stride))
            channels = width
        first = self.get_parameter("layers.0.weight").data
        first -= first.mean(1, keepdim=True)  # Start from edge detectors.

    def forward(self, images: Tensor) -> Tensor:
        features, total = self._padded(images), images.new_zeros(len(images))
        for layer, precision in zip(self.layers, self._precisions(images), strict=True):
            features, activation, _ = layer(features.to(precision))
            total = total + activation.sum((2, 3), dtype=images.dtype) @ layer.head
        return total / math.sqrt(images[0].numel())

    def gradient(self, images: Tensor) -> Tensor:
        """Backpropagation, written out: training through it avoids torch's slow double backward."""
        features, slopes = self._padded(images), []
        for layer, precision in zip(self.layers, self._precisions(images), strict=True):
            features, _, slope = layer(features.to(precision))
            slopes.append(slope)
        gradient = torch.zeros_like(features)
        for layer, slope in zip(reversed(self.layers), reversed(slopes), strict=True):
            assert isinstance(layer, _Layer)
            gradient = layer.transposed(gradient.to(slope.dtype), slope)
        gradient = _fold_padding(gradient, *images.shape[-2:])
        return gradient.reshape(images.shape) * (self.GAIN / math.sqrt(images[0].numel()))

    def _padded(self, images: Tensor) -> Tensor:
        height, width = images.shape[-2:]
        images = self.GAIN * images.reshape(len(images), self.channels, height, width)
        if height % self.STRIDE or width % self.STRIDE:
            images = F.pad(images, (0, -width % self.STRIDE, 0, -height % self.STRIDE), "replicate")
        return images.contiguous(memory_format=torch.channels_last)

    def _precisions(self, images: Tensor) -> list[torch.dtype]:
        """Train in bfloat16 where it is quick, but for the first layer: pixels need more than 8 bits."""
        inner = torch.bfloat16 if self.training and has_fast_bf16(images.device) else images.dtype
        return [images.dtype] + [inner] * (len(self.layers) - 1)


class _Layer(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.shape = outputs, kernel, kernel, inputs
        self.stride, self.padding = stride, (kernel - stride) // 2
        self.residual = stride == 1 and inputs == outputs
        # Stored as a matrix, which the Muon optimiser needs, and which is channels-last when viewed.
        fan_in = kernel * kernel * inputs
        self.weight = nn.Parameter(torch.randn(outputs, fan_in) / math.sqrt(fan_in))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.head = nn.Parameter(torch.zeros(outputs))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next layer's input, the SiLU activation, and the activation's slope."""
        response = F.conv2d(
            features, self._kernel(features), self.bias.to(features), self.stride, self.padding
        )
        gate = response.sigmoid()
        activation = response * gate
        slope = torch.addcmul(gate + activation, gate, activation, value=-1)
        return features + activation if self.residual else activation, activation, slope

    def transposed(self, gradient: Tensor, slope: Tensor) -> Tensor:
        """From the energy's gradient in this layer's output to that in its input."""
        inner = (gradient + self.head.to(slope)[:, None, None]) * slope
        back = F.conv_transpose2d(inner, self._kernel(slope), None, self.stride, self.padding)
        return gradient + back if self.residual else back

    def _kernel(self, like: Tensor) -> Tensor:
        return self.weight.to(like).view(self.shape).permute(0, 3, 1, 2)


def _fold_padding(gradient: Tensor, height: int, width: int) -> Tensor:
    """The adjoint of replicating the last row and column."""
    for axis, length in ((-2, height), (-1, width)):
        if gradient.shape[axis] > length:
            inside, edge = gradient.tensor_split([length - 1], axis)
            gradient = torch.cat([inside, edge.sum(axis, keepdim=True)], axis)
    return gradient
