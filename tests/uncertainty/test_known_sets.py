"""Models whose set of fitting signals is known: the points lie on it, and reach its ends or the cap."""

import math

import pytest
import scipy.optimize
import torch
from torch.testing import assert_close

from invfold import uncertainty_manifold
from tests.uncertainty.models import decay_manifold, misfits, random, two_decays, vector

any_units = pytest.mark.parametrize(
    ("unit", "dtype"), [(unit, dtype) for unit in (1, 1e-8, 1e4) for dtype in (torch.float32, torch.float64)]
)


def squared_norm(x):
    return x.square().sum()


@any_units
def test_a_circle_is_followed_all_the_way_round(unit, dtype):
    manifold = uncertainty_manifold(squared_norm, unit * vector(0.6, 0.8, dtype=dtype), 1, 1e-3 * unit**2)
    points = manifold.points.double() / unit
    assert manifold.points.dtype == dtype
    assert (points.norm(dim=1) - 1).abs().max() < 1e-6
    angles = torch.view_as_complex(points).angle().sort().values
    assert_close(angles.diff(), torch.full((31,), 2 * math.pi / 32).double(), rtol=0.05, atol=0)
    assert manifold.ends[-1] == "closed" and "closes" in manifold.finding


@any_units
def test_a_product_stays_on_its_branch_of_the_hyperbola_up_to_the_cap(unit, dtype):
    manifold = uncertainty_manifold(torch.prod, unit * vector(2, 3, dtype=dtype), 1, 1e-3 * unit**2)
    points = manifold.points.double() / unit
    assert (points.prod(1) / 6 - 1).abs().max() < 1e-6 and (points > 0).all()
    assert manifold.cap == pytest.approx(10 * unit * 13**0.5)
    assert manifold.ends[0] == manifold.ends[-1] == "cap" and f"{manifold.cap:.3g}" in manifold.finding
    assert points.diff(dim=0).norm(dim=1).sum() == pytest.approx(20 * 13**0.5, rel=0.01)
    assert manifold.unidentifiable == [pytest.approx({"x[0]": 1, "x[1]": -1.5})]


@pytest.mark.parametrize(("columns", "dim"), [(4, 1), (4, 2), (4, 3), (300, 2)])
def test_a_linear_model_fills_its_ellipsoid(columns, dim):
    matrix, x, radius = random(2 * columns, columns), random(columns, seed=1), 0.1
    manifold = uncertainty_manifold(matrix.mv, x, dim, radius, steps=3)
    _, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values, right = values.flip(0)[:dim], right.flip(0)[:dim]
    assert_close(manifold.values, values, rtol=1e-6, atol=0)
    offsets = manifold.points - x
    coordinates = offsets @ right.T
    assert (offsets - coordinates @ right).norm(dim=1).max() < 1e-2 * radius / values[0]
    sizes = (coordinates * values).norm(dim=1) / radius
    assert sizes.max() <= 1 and sizes[[end == "radius" for end in manifold.ends]].min() > 0.998
    for reach in (coordinates.amax(0), -coordinates.amin(0)):
        assert_close(reach, radius / values, rtol=2e-3, atol=0)
    assert_close(manifold.misfits, misfits(matrix.mv, x, manifold.points))
    assert_close(manifold.coordinates, offsets @ manifold.directions.T)


def test_a_sphere_is_covered():
    points = uncertainty_manifold(squared_norm, vector(0.6, 0, 0.8), 2, 1e-3).points
    assert (points.norm(dim=1) - 1).abs().max() < 1e-6
    targets = torch.nn.functional.normalize(random(200, 3))
    assert torch.cdist(targets, points).amin(1).max() < 0.35


def test_a_second_dimension_crosses_the_ring_around_a_circle():
    squares = uncertainty_manifold(squared_norm, vector(0.6, 0.8), 2, 0.1).points.square().sum(1)
    assert (squares.min().item(), squares.max().item()) == pytest.approx((0.9, 1.1), abs=2e-4)


@pytest.mark.parametrize("size", [8, 140])
def test_phase_retrieval_loses_the_global_phase_alone(size):
    matrix, x = random(6 * size, size, dtype=torch.complex64), random(size, dtype=torch.complex64, seed=1)
    manifold = uncertainty_manifold(lambda x: (matrix @ x).abs().square() / size, x, 1, 0.01, steps=4)
    phases = manifold.points @ x.conj() / x.norm() ** 2
    assert (manifold.points - phases.sgn()[:, None] * x).norm(dim=1).max() < 1e-3 * x.norm()
    assert phases.real.min() < -0.99 and "closed" in manifold.ends


def test_each_point_of_a_curved_valley_has_the_least_misfit_for_its_coordinate():
    x = vector(1, 1, 2, 3)
    manifold = uncertainty_manifold(two_decays, x, 1, 0.03, steps=4)
    across = torch.linalg.svd(manifold.directions).Vh[1:]
    for coordinate, misfit in zip(manifold.coordinates, manifold.misfits, strict=True):
        start = x + coordinate @ manifold.directions
        residual = lambda w, start=start: two_decays(start + torch.from_numpy(w) @ across) - two_decays(x)
        least = scipy.optimize.least_squares(residual, [0.0] * 3, gtol=1e-14)
        assert misfit.item() == pytest.approx((2 * least.cost) ** 0.5, rel=1e-4, abs=1e-9)
    assert min(manifold.misfits[0], manifold.misfits[-1]) > 0.998 * 0.03


def test_parameters_get_their_ranges_and_what_cannot_be_identified():
    manifold = decay_manifold(cap=5)
    a, b, k = manifold.parameters
    assert (a.name, a.estimate, a.linear_error, b.linear_error) == ("a", 2, math.inf, math.inf)
    assert a.high > 6 and (a.low * b.high, a.high * b.low, k.low, k.high) == pytest.approx((6, 6, 1, 1))
    assert manifold.unidentifiable == [pytest.approx({"a": 1, "b": -1.5})]


def test_linear_errors_are_the_half_widths_of_the_ellipsoid():
    matrix = random(7, 4) * vector(1, 1e3, 1e-3, 1)
    manifold = uncertainty_manifold(matrix.mv, vector(1, 2, 3, 4), 1, 0.1, scale=vector(1, 2, 3, 4))
    expected = 0.1 * torch.linalg.inv(matrix.T @ matrix).diagonal().sqrt()
    assert [each.linear_error for each in manifold.parameters] == pytest.approx(expected.tolist())
    assert not manifold.unidentifiable


def test_too_few_dimensions_and_the_edge_of_a_domain_are_noted():
    assert "1 of the 2 combinations" in uncertainty_manifold(torch.prod, vector(1, 2, 3), 1, 0.01).notes[0]
    manifold = uncertainty_manifold(lambda x: x[0] + 0 * x[1].sqrt(), vector(1, 1), 1, 0.01)
    assert {manifold.ends[0], manifold.ends[-1]} == {"stalled", "cap"} and "stalled" in manifold.notes[0]
    assert 0 <= manifold.parameters[1].low < 1e-3
