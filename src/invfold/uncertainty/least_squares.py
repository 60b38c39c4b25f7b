"""The linear problem of a Gauss-Newton step: minimise |r + J s|^2 + damping^2 |s|^2, with C s = 0.

The rows of C, called `fixed`, are orthonormal. Both solvers return s and |r + J s|.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from invfold.jacobian.space import norm
from invfold.krylov.basis import Operator, Product

_MOST_ITERATIONS = 2000
_LEAST_WINDOW = 4


def by_svd(matrix: Tensor, residual: Tensor, fixed: Tensor, damping: float) -> tuple[Tensor, float]:
    left, values, right = torch.linalg.svd(matrix - matrix @ fixed.T @ fixed, full_matrices=False)
    step = -(values / (values**2 + damping**2) * (residual @ left)) @ right
    step = step - fixed @ step @ fixed
    return step, norm(residual + matrix @ step)


def by_conjugate_gradients(
    jacobian: Operator,
    residual: Tensor,
    fixed: Tensor,
    damping: float,
    accuracy: float,
    target: float,
    precondition: Product | None,
) -> tuple[Tensor, float]:
    """CGLS, until |r + J s| is below `target`, or fell by under `accuracy` in the last quarter of the run.

    A small gradient would prove nothing here, since the small singular values hide in it.
    """
    # In units of |r|, so that squares stay in the range of float32.
    unit = norm(residual)
    residual, fixed = (residual / unit).to(jacobian.dtype), fixed.to(jacobian.dtype)
    descend = _descent(fixed, precondition)
    step, direction = torch.zeros_like(fixed[0]), torch.zeros_like(fixed[0])
    misfits, energy, gain = [1.0], math.inf, 0.0
    for count in range(1, _MOST_ITERATIONS + 1):
        gradient = jacobian.backward(residual)
        gain = gain or norm(gradient) or 1.0
        gradient = (gradient / gain).add_(step, alpha=(damping / gain) ** 2)
        gradient -= fixed @ gradient @ fixed
        descent = descend(gradient)
        before, energy = energy, (gradient @ descent).item()
        if not energy > 0:
            break
        direction.mul_(energy / before).sub_(descent)
        image = jacobian.forward(direction) / gain
        curvature = (image @ image).item() + (damping / gain) ** 2 * (direction @ direction).item()
        if not 0 < curvature < math.inf:
            break
        step.add_(direction, alpha=energy / curvature)
        residual.add_(image, alpha=energy / curvature)
        misfits.append(residual.norm().item())
        window = max(_LEAST_WINDOW, count // 4)
        stalled = count >= window and (misfits[-1 - window] - misfits[-1]) * unit <= accuracy
        if stalled or misfits[-1] * unit <= target:
            break
    step -= fixed @ step @ fixed
    return step.double() * (unit / gain), misfits[-1] * unit


def _descent(fixed: Tensor, precondition: Product | None) -> Callable[[Tensor], Tensor]:
    """The preconditioner M restricted to C s = 0: M - M C^T (C M C^T)^-1 C M."""
    if precondition is None:
        return lambda gradient: gradient
    images = torch.stack([precondition(row) for row in fixed])
    coupling = torch.linalg.solve(images @ fixed.T, images)

    def descend(gradient: Tensor) -> Tensor:
        descent = precondition(gradient)
        return descent - fixed @ descent @ coupling

    return descend
