"""Pure stand-ins, on a tape, for what a solver did through memory layout, mutation or chance."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from invfold.jacobian.tape import OtherPath, find, substitute


@dataclass(frozen=True)
class Window:
    """The part of a flat buffer that a strided tensor shows."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def __call__(self, flat: Tensor) -> Tensor:
        flat = flat.contiguous()
        return flat.as_strided(self.shape, self.stride, flat.storage_offset() + self.offset)

    @property
    def may_overlap(self) -> bool:
        reach = 1
        for stride, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size > 1 and stride < reach:
                return True
            reach += stride * (size - 1)
        return False


@dataclass(frozen=True)
class Overwrite:
    """A copy of a flat buffer with `part` written in a window."""

    window: Window

    def __call__(self, flat: Tensor, part: Tensor) -> Tensor:
        return self.in_place(flat.clone(), part)

    def in_place(self, flat: Tensor, part: Tensor) -> Tensor:
        flat = flat.contiguous()
        self.window(flat).copy_(part)
        return flat


@dataclass(frozen=True)
class AddInto:
    """A copy of `total` with a multiple of `part` added to `view(total, *arguments)`."""

    view: Any
    arguments: tuple[Any, ...]

    def __call__(self, total: Tensor, part: Tensor, scale: complex) -> Tensor:
        return self.in_place(total.clone(), part, scale)

    def in_place(self, total: Tensor, part: Tensor, scale: complex) -> Tensor:
        self.view(total, *self.arguments).add_(part, alpha=scale)
        return total


@dataclass(frozen=True)
class OutOfPlace:
    """A mutating operation run on copies: it returns those, then whatever else it makes."""

    op: Any
    written: tuple[int, ...]

    @property
    def tags(self) -> Any:
        return self.op.tags

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        arguments = list(args)
        for position in self.written:
            [arguments[position]] = substitute(Tensor, torch.clone, [args[position]])
        copies = find(Tensor, (arguments[position] for position in self.written))
        results = find(Tensor, [self.op(*arguments, **kwargs)])
        return copies + [result for result in results if not any(result is copy for copy in copies)]


@dataclass(frozen=True)
class SameDraw:
    """A random operation that draws what it drew on the record."""

    op: Any
    device: torch.device
    state: Tensor = field(compare=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        generator = kwargs.get("generator") or default_generator(self.device)
        before = generator.get_state()
        generator.set_state(self.state)
        try:
            # Draws fill memory in order, so they depend on the layout.
            return self.op(*substitute(Tensor, Tensor.contiguous, args), **kwargs)
        finally:
            generator.set_state(before)


def by_rows(matrix: Tensor) -> Tensor:
    """The sparse layout and index type to which torch would convert a matrix anew for every product."""
    if matrix.ndim != 2:
        return matrix
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Torch calls the layout a beta.
        rows = matrix.to_sparse_coo().to_sparse_csr()
    if not rows.is_cpu or max(rows._nnz(), *rows.shape) >= 2**31:
        return rows
    starts, columns = rows.crow_indices().int(), rows.col_indices().int()
    return torch.sparse_csr_tensor(starts, columns, rows.values(), rows.shape, check_invariants=False)


def normalized(x: Tensor, groups: int, epsilon: float) -> Any:
    """Group normalisation without weight or bias, with its means and inverse deviations."""
    return torch.native_group_norm(_laid_out(x, x), None, None, *_group_sizes(x), groups, epsilon)


def normalized_slope(v: Tensor, x: Tensor, means: Tensor, inverse_deviations: Tensor, groups: int) -> Tensor:
    """The Jacobian of `normalized`, which is symmetric, times v."""
    tensors = (_laid_out(v, x), _laid_out(x, x), means, inverse_deviations, None)
    return torch.ops.aten.native_group_norm_backward(
        *tensors, *_group_sizes(x), groups, [True, False, False]
    )[0]


def _laid_out(tensor: Tensor, like: Tensor) -> Tensor:
    """The kernels of group normalisation take one of two layouts, and do not check which."""
    last = like.is_cpu and like.is_contiguous(memory_format=torch.channels_last) and not like.is_contiguous()
    return tensor.contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)


def _group_sizes(x: Tensor) -> tuple[int, int, int]:
    return x.shape[0], x.shape[1], x.shape[2:].numel()


def unwrapped(op: Any) -> Any:
    return unwrapped(op.op) if isinstance(op, OutOfPlace | SameDraw | Guard) else op


def name_of(op: Any) -> str:
    op = unwrapped(op)
    return getattr(getattr(op, "overloadpacket", op), "__name__", "")


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@dataclass(frozen=True)
class Guard:
    """Python saw `op(...) == expected`, and may have branched on it."""

    op: Any
    expected: Any

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if self.op(*args, **kwargs) != self.expected:
            raise OtherPath


def has_left_torch() -> None:
    """The guard of a tensor that NumPy or C code has read: no other input is known to be safe."""
    raise OtherPath


def as_complex(pairs: Tensor) -> Tensor:
    # Unlike view_as_complex, this puts no condition on the layout.
    return torch.complex(pairs[..., 0], pairs[..., 1])


def as_real(numbers: Tensor) -> Tensor:
    return torch.view_as_real(numbers.resolve_conj())


def reinterpret(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes as another type."""
    if tensor.is_complex() and dtype == tensor.dtype.to_real():
        return as_real(tensor).flatten(-2)
    if dtype.is_complex and tensor.dtype == dtype.to_real():
        return as_complex(tensor.unflatten(-1, (-1, 2)))
    return tensor.contiguous().view(dtype)


def broadcast(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """What `copy_` leaves in a tensor of this shape, type and device."""
    if tensor.is_complex() and not dtype.is_complex:
        tensor = tensor.real
    return tensor.to(device, dtype).expand(shape)


def unbroadcast(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return tensor.sum_to_size(shape).to(dtype)
