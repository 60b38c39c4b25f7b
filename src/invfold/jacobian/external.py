"""Linear operators that run outside torch, such as NumPy's or ASTRA's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from invfold.errors import InvfoldError
from invfold.jacobian.check import adjoint_error
from invfold.jacobian.dispatch import call_as_one_operation
from invfold.jacobian.space import Space, as_tensor, norm

Function = Callable[[np.ndarray], Any]
_TOLERANCE = 1e-3
# The pairs that have passed their adjoint test are not tested again, up to this many.
_MOST_REMEMBERED = 64
_tested: dict[Any, None] = {}


@dataclass(frozen=True)
class LinearOperator:
    """A differentiable function of tensors. See `linear_operator`."""

    # A solver may make its closures anew on each call, and two records of it must still compare equal.
    _forward: Function = field(compare=False)
    _adjoint: Function = field(compare=False)

    def __call__(self, x: Tensor) -> Tensor:
        """A x."""
        if not isinstance(x, Tensor):
            raise InvfoldError(
                f"The operator got a {type(x).__name__}. Pass a tensor, so that it is recorded."
            )
        return _Apply.apply(x, self)

    @property
    def T(self) -> "LinearOperator":
        """The adjoint, as an operator."""
        return LinearOperator(self._adjoint, self._forward)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, operator: LinearOperator) -> Tensor:
        context.operator, context.shape, context.dtype = operator, x.shape, x.dtype
        return call_as_one_operation(operator, lambda: _tested_call(operator, x), x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        result = context.operator.T(gradient)
        result = result if context.dtype.is_complex else result.real
        return result.reshape(context.shape).to(context.dtype), None


def _call(function: Function, x: Tensor) -> Tensor:
    result = as_tensor(function(x.numpy(force=True).copy()))
    return result.to(x.device, x.dtype.to_complex() if result.is_complex() else x.dtype.to_real())


def _tested_call(operator: LinearOperator, x: Tensor) -> Tensor:
    result = _call(operator._forward, x)
    key = (operator._forward, operator._adjoint, x.shape, x.dtype)
    if key not in _tested:
        _test_adjoint(operator, x, result)
        _tested[key] = None
        if len(_tested) > _MOST_REMEMBERED:
            del _tested[next(iter(_tested))]
    return result


def _test_adjoint(operator: LinearOperator, x: Tensor, result: Tensor) -> None:
    generator = torch.Generator().manual_seed(0)
    v, noise = (torch.randn(t.shape, dtype=t.dtype, generator=generator).to(t.device) for t in (x, result))
    image = _call(operator._forward, v)
    u = noise + image * (norm(noise.abs()) / (norm(image.abs()) or 1))
    back = _call(operator._adjoint, u)
    if back.numel() != x.numel():
        raise InvfoldError(
            f"The operator takes shape {tuple(x.shape)}, but its adjoint returns {tuple(back.shape)}. "
            "Make the adjoint return the operator's input shape."
        )
    back = back.to(v.dtype) if v.is_complex() else back.real
    error = adjoint_error(*(Space(t).flatten([t]) for t in (v, image, u, back)))
    if not error <= _TOLERANCE:
        raise InvfoldError(
            f"The operator fails the adjoint test: <A v, u> and <v, A^T u> differ by {error:.1%}. "
            "Give linear_operator a linear function and its exact transpose, with the same scaling."
        )


def linear_operator(forward: Function, adjoint: Function) -> LinearOperator:
    """Make a linear map on NumPy arrays usable, and differentiable, inside a solver.

    `A(x)` applies `forward` to a tensor, and `A.T(y)` applies `adjoint`. The first call on each shape
    runs an adjoint test, and refuses a pair that fails it.

    Args:
        forward: x -> A x, on NumPy arrays.
        adjoint: y -> A^T y (the conjugate transpose, if complex), on NumPy arrays.
    """
    if not (callable(forward) and callable(adjoint)):
        raise InvfoldError("linear_operator takes two functions. For a matrix M, pass M.dot and M.T.dot.")
    return LinearOperator(forward, adjoint)
