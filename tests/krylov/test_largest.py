"""The top triplets of matrices with a prescribed spectrum."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import invfold
from invfold.krylov.basis import Operator
from invfold.krylov.largest import largest_triplets
from tests.jacobian.zoo.parts import filled, picture


def with_spectrum(values, rows=150, columns=120, seed=0):
    generator = torch.Generator().manual_seed(seed)
    left, right = (
        torch.linalg.qr(torch.randn(size, len(values), generator=generator, dtype=torch.float64)).Q
        for size in (rows, columns)
    )
    return left * torch.tensor(values, dtype=torch.float64) @ right.T


def spectrum_of(matrix, k, **options):
    y = torch.linspace(1, 2, matrix.shape[1], dtype=matrix.dtype)
    return invfold.jacobian_spectrum(lambda y: matrix @ y, y, k, **options)


def assert_top_triplets(spectrum, matrix, tol=1e-3):
    matrix, k = matrix.double(), len(spectrum.values)
    wanted = torch.linalg.svdvals(matrix)[:k]
    values, right, left = (
        t.double() for t in (spectrum.values, spectrum.input_directions, spectrum.output_directions)
    )
    floor = 1e-6 * wanted[0].item()
    torch.testing.assert_close(values, wanted, rtol=tol, atol=floor)
    torch.testing.assert_close(right @ matrix.T, values[:, None] * left, rtol=0, atol=10 * floor)
    for vectors in (right, left):
        torch.testing.assert_close(vectors @ vectors.T, torch.eye(k).double(), rtol=0, atol=1e-4)
    errors = (right @ matrix.T @ matrix - values[:, None] ** 2 * right).norm(dim=1)
    assert (errors <= 1.01 * tol * values**2 + floor * wanted[0]).all()
    assert (spectrum.residuals <= tol).all()


TAIL = torch.linspace(1, 0.1, 100).tolist()
SPECTRA = {
    "distinct": [9, 7, 5, 3, 2, *TAIL],
    "repeated": [3, 3, 3, 2, 2, 2, *TAIL],
    "repeated_beyond_k": [2] * 9 + TAIL,
    "repeated_at_the_edge_of_the_tail": [1.05, 1.05, 1.02, 1.02, *TAIL],
    "clustered": [2.004, 2.003, 2.002, 2.001, 2, 1.999, *TAIL],
    "flat": [1] * 120,
    "rank_two": [5, 1],
    "steep": [10.0**-n for n in range(8)],
    "zero": [0],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", SPECTRA)
def test_values_match_a_dense_svd(name, dtype):
    matrix = with_spectrum(SPECTRA[name]).to(dtype)
    assert_top_triplets(spectrum_of(matrix, 5), matrix)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_scale_does_not_matter(scale):
    matrix = (scale * with_spectrum(SPECTRA["repeated"])).float()
    assert_top_triplets(spectrum_of(matrix, 5), matrix)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    values=st.lists(st.sampled_from([0, 0.3, 1, 1.0005, 1.01, 1.5, 4]), min_size=1, max_size=60),
    shape=st.tuples(st.integers(60, 90), st.integers(60, 90)),
    k=st.integers(1, 20),
    seed=st.integers(0, 99),
)
def test_any_spectrum_with_ties(values, shape, k, seed):
    matrix = with_spectrum(values, *shape, seed)
    assert_top_triplets(spectrum_of(matrix, k, seed=seed), matrix)


def test_restarts_reach_a_tight_tolerance():
    matrix = with_spectrum(torch.linspace(1, 0, 400).tolist(), 400, 400)
    spectrum = spectrum_of(matrix, 2, tol=1e-9)
    assert spectrum.products > 3 * (2 * 2 + 30)
    assert_top_triplets(spectrum, matrix, 1e-9)


def test_circular_blur_has_each_value_as_often_as_the_fourier_transform():
    transfer = torch.fft.fft2(torch.tensor([[1.0, 2, 1], [2, 4, 2], [1, 2, 1]]), (16, 16))
    y = torch.rand(16, 16, generator=torch.Generator().manual_seed(0))
    spectrum = invfold.jacobian_spectrum(lambda y: torch.fft.ifft2(transfer * torch.fft.fft2(y)).real, y, 9)
    torch.testing.assert_close(spectrum.values, transfer.abs().flatten().topk(9).values, rtol=1e-3, atol=0)


def test_failure_to_converge_carries_the_partial_result():
    matrix = with_spectrum(TAIL)
    with pytest.raises(invfold.ConvergenceError, match="max_products") as caught:
        spectrum_of(matrix, 3, max_products=8)
    partial = caught.value.partial
    assert partial.residuals.max() > 1e-3
    assert 0.8 < partial.values[0] <= 1


@pytest.mark.parametrize("roughness", [0.001, 0.5])
def test_rough_products_hide_no_repeated_value(roughness):
    matrix = with_spectrum([3, 3, 2, 2, 1.5, *TAIL])
    # The worst kind of error: the rough products all but miss one copy of the top value.
    left, values, right = torch.linalg.svd(matrix)
    shrunk = (1 - roughness) * matrix - 1.5 * roughness * values[0] * left[:, 0].outer(right[0])
    rough = operator_of(shrunk)
    generator = torch.Generator().manual_seed(0)
    values = largest_triplets(operator_of(matrix, rough), 5, 1e-3, generator, 1000).values
    assert values.tolist() == pytest.approx([3, 3, 2, 2, 1.5], rel=1e-3)


def operator_of(matrix, rough=None):
    return Operator(matrix.mv, matrix.T.mv, *matrix.shape, matrix.dtype, matrix.device, rough)


def test_wide_network_with_circular_padding_has_its_repeated_values():
    layers = [(1, 32), (32, 32), (32, 1)]
    network = filled(nn.Sequential(*(nn.Conv2d(*c, 3, 1, 1, padding_mode="circular") for c in layers)))
    y = picture(side=12)
    wanted = torch.linalg.svdvals(torch.func.jacrev(network)(y).view(144, 144))[:6]
    assert (wanted.diff().abs() < 1e-5).any()
    torch.testing.assert_close(invfold.jacobian_spectrum(network, y, 6).values, wanted, rtol=1e-3, atol=0)
