"""Singular triplets of a matrix that is small on at least one side."""

import torch
from torch import Tensor

from invfold.errors import DerivativeError
from invfold.krylov.basis import Operator, Triplets, length, residual_scale


def dense_matrix(operator: Operator) -> Tensor:
    """J in float64, by as many products as its shorter side is long."""
    by_columns = operator.columns <= operator.rows
    product = operator.forward if by_columns else operator.backward
    identity = torch.eye(min(operator.rows, operator.columns), dtype=operator.dtype, device=operator.device)
    lines = torch.stack([product(unit) for unit in identity]).double()
    if not lines.isfinite().all():
        raise DerivativeError("A Jacobian product overflows or is NaN")
    return lines.T if by_columns else lines


def dense_triplets(operator: Operator, k: int, tol: float) -> Triplets:
    matrix = dense_matrix(operator)
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    left, values, right = left.T[:k], values[:k], right[:k]
    errors = length(right @ matrix.T @ matrix - values[:, None] ** 2 * right)
    residuals = errors / residual_scale(values**2, values[0] ** 2, tol)
    return Triplets(values, right.to(operator.dtype), left.to(operator.dtype), residuals, min(matrix.shape))
