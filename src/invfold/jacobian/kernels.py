"""Quick kernels for the operation that dominates: convolution with fixed weights."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from invfold.jacobian.tape import Node, Tape, Value

aten = torch.ops.aten

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def not_negative(tensor: Tensor) -> Tensor:
    """A mask of one byte an entry. Multiplying by uint8 is vectorised, unlike by bool or `where`."""
    # So are these two steps, unlike a comparison that writes bytes.
    return torch.ge(tensor, 0, out=torch.empty_like(tensor)).bool().view(torch.uint8)


@cache
def keep_freed_memory() -> None:
    """Let glibc's allocator reuse activations, where it would map and zero each one afresh.

    It keeps freed blocks up to the size of the largest one freed so far, at most 32 MB.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


class Convolution:
    """`aten.convolution` of inputs like `x` with a fixed weight: channels-last, and pre-packed on a CPU."""

    def __init__(self, weight: Tensor, settings: Sequence[Any], x: Value) -> None:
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
        self._weight = weight.to(x.dtype, memory_format=self._layout, copy=True)
        self._packed = None
        on_cpu = weight.is_cpu and torch.backends.mkldnn.is_available()
        if on_cpu and weight.dtype == torch.float32 and weight.ndim in _CHANNELS_LAST and not transposed:
            self._packed = (padding, stride, dilation, groups)
            pack = torch.ops.mkldnn._reorder_convolution_weight
            self._weight = pack(self._weight, *self._packed, list(x.shape))

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        x = x.contiguous(memory_format=self._layout)
        if self._packed is None:
            return torch.convolution(x, self._weight, bias, *self._settings)
        convolve = torch.ops.mkldnn._convolution_pointwise.default
        return convolve(x, self._weight, bias, *self._packed, "none", [], "")


class Kernels:
    """Swaps quick kernels into tapes. Tapes that share a weight share its prepared copy."""

    def __init__(self) -> None:
        self._prepared: dict[Any, Any] = {}

    def lower(self, tape: Tape) -> Tape:
        return Tape(tape.inputs, [*map(self._lower, tape.nodes)], tape.outputs)

    def _lower(self, node: Node) -> Node:
        if node.op is aten.convolution.default and node.args[1].constant is not None:
            x, weight, bias, *settings = node.args
            key = (weight, repr(settings), x.shape, x.dtype)
            if key not in self._prepared:
                self._prepared[key] = Convolution(weight.constant, settings, x)
            return Node(self._prepared[key], [x, bias], {}, node.outputs)
        return node
