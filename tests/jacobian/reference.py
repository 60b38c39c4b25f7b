"""What the tests hold invfold against: dense central differences in float64. Uses nothing from invfold."""

import random
from collections.abc import Mapping
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def precision(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def reseed(seed=0):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def flatten(tree):
    """A float64 vector, with real and imaginary parts interleaved."""
    if isinstance(tree, np.ndarray | np.floating):
        tree = torch.tensor(np.array(tree))
    if isinstance(tree, torch.Tensor):
        tree = tree.detach().as_subclass(torch.Tensor)
        return (
            (torch.view_as_real(tree.resolve_conj()) if tree.is_complex() else tree).double().flatten().cpu()
        )
    keys = tree if isinstance(tree, Mapping) else range(len(tree))
    return torch.cat([flatten(tree[key]) for key in keys])


def unflatten(vector, like):
    if isinstance(like, np.ndarray):
        return unflatten(vector, torch.tensor(like)).numpy()
    if isinstance(like, torch.Tensor):
        numbers = torch.complex(vector[0::2], vector[1::2]) if like.is_complex() else vector
        return numbers.reshape(like.shape).to(like, copy=True)
    keys = list(like) if isinstance(like, Mapping) else range(len(like))
    pieces = vector.split([len(flatten(like[key])) for key in keys])
    parts = [unflatten(piece, like[key]) for piece, key in zip(pieces, keys, strict=True)]
    return dict(zip(keys, parts, strict=True)) if isinstance(like, Mapping) else type(like)(parts)


def slope(solver, y, direction, step=1e-7):
    """The central difference along a flat direction. `step` is relative to a typical entry of y."""
    centre = flatten(y)
    step *= centre.square().mean().sqrt().item() or 1.0
    ahead, behind = (flatten(solver(unflatten(centre + h * direction, y))).clone() for h in (step, -step))
    return (ahead - behind) / (2 * step)


def dense_jacobian(solver, y, step=1e-7):
    basis = torch.eye(len(flatten(y)), dtype=torch.float64)
    return torch.stack([slope(solver, y, direction, step) for direction in basis], dim=1)


def gap(got, wanted):
    """Relative distance between two flat vectors."""
    distance = (got.double().cpu() - wanted).norm().item()
    return distance / wanted.norm().item() if distance else 0.0


def product_errors(jacobian, matrix, y):
    """How far J v and J^T u of an `invfold.Jacobian` are from the matrix's, for random v and u."""
    generator = torch.Generator().manual_seed(1)
    rows, columns = (torch.randn(size, generator=generator, dtype=torch.float64) for size in matrix.shape)
    v, u = unflatten(columns, y), unflatten(rows, jacobian.output)
    forward, backward = flatten(jacobian.jvp(v)), flatten(jacobian.vjp(u))
    return gap(forward, matrix @ flatten(v)), gap(backward, flatten(u) @ matrix)
