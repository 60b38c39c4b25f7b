"""The user's preconditioner, or else one that is measured, for models that act much like a convolution.

For blur, tomography and Cartesian MRI, J^T J is nearly diagonal in the Fourier basis of the image, and one
product with a probe of flat spectrum measures that diagonal. Each tensor of x is a block of its own, and
one without such structure gets a single gain, which still balances it against the others.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from invfold.errors import InvfoldError
from invfold.jacobian.problem import Problem
from invfold.jacobian.space import Space, leaves
from invfold.krylov.basis import Operator, Product

# Each tensor of x costs a product at every linearisation.
_MOST_BLOCKS = 4
# An axis this short counts channels or items, not positions.
_SHORT_AXIS = 4
# How much more the gains must vary between frequencies than between two probes.
_CLEAR = 3

# From J and a damping to roughly a multiple of the inverse of J^T J + damping^2, if one is known.
Preconditioner = Callable[[Operator, float], Product | None]


class _Block(NamedTuple):
    """Tensor `place` of x, the axes along which it is transformed, and a probe that is zero outside it."""

    place: int
    axes: tuple[int, ...]
    probe: Tensor


def given_preconditioner(problem: Problem, function: Callable[[Any], Any]) -> Preconditioner:
    """The user's function, in the problem's coordinates, which divide x by its scale."""
    domain, unit = problem.domain, problem.perturbation(torch.ones_like(problem.centre))

    def precondition(vector: Tensor) -> Tensor:
        parts = [
            p.to(like) for p, like in zip(domain.split(vector / unit), problem.solver.parts, strict=True)
        ]
        with torch.no_grad():
            images = leaves(function(domain.assemble(parts)))
        if [image.shape for image in images] != domain.shapes:
            raise InvfoldError("The preconditioner changes the shape. Make it return tensors shaped like x.")
        return (domain.flatten(images) / unit).to(vector)

    probe = problem.gaussian(problem.generator("preconditioner"))
    try:
        image = precondition(probe)
    except InvfoldError:
        raise
    except Exception as error:
        raise InvfoldError(
            f"The preconditioner raised {type(error).__name__}: {error}. "
            "Give a function on tensors shaped like x."
        ) from error
    if image.shape != probe.shape or not 0 < image.double() @ probe.double() < torch.inf:
        raise InvfoldError(
            "The preconditioner is not real, finite and positive definite. Mend it, or drop it."
        )
    return lambda *_: precondition


def measured_preconditioner(problem: Problem, jacobian: Operator) -> Preconditioner:
    """Find in `jacobian` which tensors of x have the structure. The gains are measured anew for each J."""
    space, generator, blocks = problem.domain, problem.generator("preconditioner"), []
    for index, shape in enumerate(space.shapes if len(space.shapes) <= _MOST_BLOCKS else ()):
        axes = tuple(axis for axis, length in enumerate(shape) if length > _SHORT_AXIS)
        pair = [_block(space, index, axes, jacobian.random(generator)) for _ in range(2)]
        one, other = (_gains(space, jacobian, block) for block in pair)
        clear = axes and (one * other).log().std() > _CLEAR * (one / other).log().std()
        blocks.append(pair[0] if clear else _block(space, index, (), pair[0].probe))
    if len(blocks) > 1 or any(block.axes for block in blocks):
        return partial(_inverse, space, blocks)
    return lambda *_: None


def _inverse(space: Space, blocks: list[_Block], jacobian: Operator, damping: float) -> Product:
    gains = [_gains(space, jacobian, block) + damping**2 for block in blocks]
    largest = max(gain.max().item() for gain in gains) or 1.0
    floor = 100 * torch.finfo(jacobian.dtype).eps  # Smaller gains are only the rounding of the largest.
    weights = [(1 / (gain / largest + floor)).to(jacobian.dtype) for gain in gains]

    def precondition(vector: Tensor) -> Tensor:
        parts = zip(space.split(vector), weights, blocks, strict=True)
        return space.flatten([_filtered(part, weight, block.axes) for part, weight, block in parts])

    return precondition


def _block(space: Space, index: int, axes: tuple[int, ...], noise: Tensor) -> _Block:
    parts = space.split(noise)
    probe = _filtered(parts[index], 1 / _spectrum(parts[index], axes).abs(), axes)
    return _Block(index, axes, space.flatten([probe if i == index else 0 * p for i, p in enumerate(parts)]))


def _gains(space: Space, jacobian: Operator, block: _Block) -> Tensor:
    """How much J^T J amplifies each frequency of the block, or without axes the block as a whole."""
    image = jacobian.forward(block.probe.to(jacobian.dtype))
    size = image.abs().max().item() or 1.0  # Squares could leave the range of float32.
    part = space.split(jacobian.backward(image / size).double())[block.place]
    power = _spectrum(part, block.axes).abs().square()
    # What is not a convolution shows as noise, which neighbouring frequencies average out.
    for axis in block.axes:
        power = (power.roll(-1, axis) + power + power.roll(1, axis)) / 3
    return size * (power if block.axes else power.mean()).sqrt()


def _spectrum(part: Tensor, axes: tuple[int, ...]) -> Tensor:
    return torch.fft.fftn(part, dim=axes, norm="ortho") if axes else part


def _filtered(part: Tensor, weights: Tensor, axes: tuple[int, ...]) -> Tensor:
    weighted = _spectrum(part, axes) * weights
    filtered = torch.fft.ifftn(weighted, dim=axes, norm="ortho") if axes else weighted
    return filtered if part.is_complex() else filtered.real
