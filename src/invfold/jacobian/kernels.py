"""Quick kernels for the operation that dominates: convolution with fixed weights."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from invfold.jacobian.tape import Node, Tape

aten = torch.ops.aten

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# With fewer channels, the casts cost more than bfloat16 saves.
_FEWEST_BF16_CHANNELS = 32


def not_negative(tensor: Tensor) -> Tensor:
    """A mask of one byte an entry. Multiplying by uint8 is vectorised, unlike by bool or `where`."""
    # So are these two steps, unlike a comparison that writes bytes.
    return torch.ge(tensor, 0, out=torch.empty_like(tensor)).bool().view(torch.uint8)


@cache
def has_fast_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


class Convolution:
    """`aten.convolution` with a fixed weight, channels-last, and pre-packed on the CPU."""

    def __init__(self, weight: Tensor, settings: Sequence[Any], shape: torch.Size, rough: bool) -> None:
        stride, padding, dilation, transposed, output_padding, groups = settings
        axes = range(2, weight.ndim)
        stride, padding, dilation = (list(s) * (len(axes) // len(s)) for s in (stride, padding, dilation))
        reach = [d * (size - 1) - p for size, d, p in zip(weight.shape[2:], dilation, padding, strict=True)]
        if transposed and max(stride) == 1 and min(reach) >= 0 and not any(output_padding):
            # This is an ordinary convolution in disguise, and those have the better kernels.
            weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(*axes)
            padding, transposed = reach, False
        self._layout = _CHANNELS_LAST.get(weight.ndim, torch.contiguous_format)
        self._settings = (stride, padding, dilation, transposed, output_padding, groups)
        self._dtype = weight.dtype
        self._weight = weight.clone(memory_format=self._layout)
        self._packed = None
        on_cpu = weight.is_cpu and torch.backends.mkldnn.is_available()
        if on_cpu and weight.dtype == torch.float32 and weight.ndim == 4 and not transposed:
            if rough and has_fast_bf16() and min(weight.shape[:2]) >= _FEWEST_BF16_CHANNELS:
                self._dtype = torch.bfloat16
            self._packed = (padding, stride, dilation, groups)
            pack = torch.ops.mkldnn._reorder_convolution_weight
            self._weight = pack(self._weight.to(self._dtype), *self._packed, list(shape))

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        x = x.to(self._dtype).contiguous(memory_format=self._layout)
        if self._packed is None:
            return torch.convolution(x, self._weight, bias, *self._settings)
        convolve = torch.ops.mkldnn._convolution_pointwise.default
        return convolve(x, self._weight, bias, *self._packed, "none", [], "").float()


class Kernels:
    """Swaps quick kernels into tapes. Tapes that share a weight share its prepared copy."""

    def __init__(self) -> None:
        self._prepared: dict[Any, Any] = {}

    def lower(self, tape: Tape, rough: bool = False) -> Tape:
        """With `rough`, wide convolutions may run in bfloat16, for about 1% of error."""
        return Tape(tape.inputs, [self._lower(node, rough) for node in tape.nodes], tape.outputs)

    def _lower(self, node: Node, rough: bool) -> Node:
        if node.op is aten.convolution.default and node.args[1].constant is not None:
            x, weight, bias, *settings = node.args
            key = (weight, repr(settings), x.shape, rough)
            if key not in self._prepared:
                self._prepared[key] = Convolution(weight.constant, settings, x.shape, rough)
            return Node(self._prepared[key], [x, bias], {}, node.outputs)
        return node
