"""The smallest singular triplets, against matrices with a prescribed spectrum."""

import pytest
import torch

from invfold import ConvergenceError
from invfold.krylov.basis import Operator
from invfold.krylov.smallest import smallest_triplets


def with_spectrum(values, rows, columns):
    generator = torch.Generator().manual_seed(0)
    left, right = (
        torch.linalg.qr(torch.randn(side, len(values), generator=generator, dtype=torch.float64)).Q
        for side in (rows, columns)
    )
    return left * values.double() @ right.T


def smallest(matrix, k, max_products=20_000, **options):
    operator = Operator(matrix.mv, matrix.T.mv, *matrix.shape, matrix.dtype, matrix.device)
    return smallest_triplets(operator, k, torch.Generator().manual_seed(1), max_products, **options)


def spread(*lowest, count=300):
    return torch.cat([torch.tensor(lowest), torch.linspace(0.2, 1, count - len(lowest))])


MATRICES = {
    "small": (torch.linspace(0.1, 1, 9), 12, 9),
    "small and wide": (torch.linspace(0.1, 1, 7), 7, 9),
    "one row": (torch.ones(1), 1, 500),
    "crowded": (torch.linspace(0.1, 1, 300), 320, 300),
    "one value far below": (spread(1e-5), 300, 300),
    "repeated": (spread(0.05, 0.05, 0.05), 300, 300),
    "null space": (spread(0.0, 0.0, 0.01), 300, 300),
    "wide": (spread(0.1), 300, 400),
    "ill-posed": (torch.logspace(-5, 0, 300), 300, 300),
    "identity": (torch.ones(300), 300, 300),
    "zero": (torch.zeros(300), 300, 300),
}


@pytest.mark.parametrize("scale", [1, 1e-8, 1e4])
@pytest.mark.parametrize("name", MATRICES)
def test_values_and_vectors_match_a_dense_svd(name, scale):
    matrix = scale * with_spectrum(*MATRICES[name])
    found = smallest(matrix, 3)
    values = torch.linalg.svdvals(matrix)
    expected = torch.nn.functional.pad(values, (0, matrix.shape[1] - len(values))).flip(0)[:3]
    close = {"rtol": 1e-5, "atol": 1e-7 * scale}
    torch.testing.assert_close(found.values, expected, **close)
    torch.testing.assert_close((found.right @ matrix.T).norm(dim=1), expected, **close)
    torch.testing.assert_close(found.right @ found.right.T, torch.eye(3).double())
    assert (found.values[expected < 1e-12 * scale] <= found.floor).all()


def test_residuals_are_those_of_the_matrix():
    matrix = with_spectrum(*MATRICES["crowded"])
    found = smallest(matrix, 2)
    squares = found.values**2
    errors = (found.right @ matrix.T @ matrix - squares[:, None] * found.right).norm(dim=1)
    torch.testing.assert_close(found.residuals, errors / squares, rtol=1e-3, atol=0)
    assert found.residuals.max() <= 1e-4


def test_a_preconditioner_saves_products_and_changes_no_value():
    matrix = with_spectrum(*MATRICES["ill-posed"])
    inverse = torch.linalg.inv(matrix.T @ matrix + 1e-9 * torch.eye(300))
    plain, helped = smallest(matrix, 2), smallest(matrix, 2, precondition=inverse.mv)
    torch.testing.assert_close(helped.values, plain.values, rtol=1e-5, atol=0)
    assert helped.products < plain.products / 5


def test_a_crowd_of_negligible_values_need_not_be_separated():
    matrix = with_spectrum(*MATRICES["ill-posed"])
    found = smallest(matrix, 1, 400, negligible=1e-2)
    assert (matrix @ found.right[0]).norm() <= found.floor == pytest.approx(1e-2)
    with pytest.raises(ConvergenceError, match="preconditioner") as refusal:
        smallest(matrix, 1, 400)
    assert refusal.value.partial.values[0] > 1e-5
