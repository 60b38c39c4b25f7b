"""The claims of Munier, Soubies and Weiss, held against dense Jacobians."""

import math
from functools import cache

import pytest
import torch

import invfold
from invfold.imaging import deblurring_problem, load_drunet
from tests.jacobian.reference import dense_jacobian, precision
from tests.jacobian.zoo.parts import normal

SIZE, DIM = 200, 2


@cache
def curved():
    """A smooth solver with a few unstable directions, its y, and its singular values and right vectors."""
    with precision(torch.float64):
        inner, outer = (torch.linalg.qr(normal(SIZE, SIZE, seed=seed)).Q for seed in (1, 2))
        gains, y = torch.tensor([40, 25, 8] + [0.5] * (SIZE - 3)), normal(SIZE, seed=3)
    solver = lambda z: y + outer @ torch.tanh(gains * (inner @ (z - y)) + 0.3) + 0.1 * z.sin()
    _, values, right = torch.linalg.svd(dense_jacobian(solver, y))
    return solver, y, values, right


def distance_to(points_at, target, start):
    """From a target to a parametrised surface, by Gauss-Newton with finite differences."""
    g, step = start, 1e-3 * start.norm() + 1e-12
    for _ in range(5):
        here = points_at(g)
        tangents = torch.stack([points_at(g + step * e) - here for e in torch.eye(DIM).double()], 1) / step
        g = g + torch.linalg.pinv(tangents) @ (target - here)
    return (points_at(g) - target).norm().item()


@pytest.mark.parametrize("linear", [False, True])
def test_proposition_1_the_manifold_misses_no_output_by_more_than_the_bound(linear):
    solver, y, values, right = curved()
    radius = 1e-5
    manifold = invfold.instability_manifold(solver, y, DIM, radius=radius, grid=3)
    surface = manifold.linear if linear else manifold
    mixtures = normal(30, 5).double() @ right[:5]
    directions = torch.cat([right[:5], mixtures / mixtures.norm(dim=1, keepdim=True)])
    start = torch.full((DIM,), radius / 2, dtype=torch.float64)
    furthest = max(distance_to(surface, solver(y + radius * v), start) for v in directions)
    assert furthest / radius == pytest.approx(values[DIM].item(), rel=2e-3)
    assert manifold.error_bound == pytest.approx(values[DIM].item(), rel=1e-3)


@pytest.mark.parametrize("distribution", ["sphere", "gaussian"])
def test_equation_1_3_sampling_sees_the_mean_of_all_squared_values(distribution):
    solver, y, values, _ = curved()
    samples = invfold.sample(solver, y, count=3000, radius=1e-5, distribution=distribution)
    mean = (samples.changes / 1e-5).square().mean().item()
    assert mean == pytest.approx(values.square().mean().item(), rel=0.06)


def test_equation_1_4_the_manifold_sees_the_mean_of_the_top_ones():
    solver, y, values, _ = curved()
    manifold = invfold.instability_manifold(solver, y, DIM, radius=1e-5, grid=3)
    angles = torch.arange(12) * math.pi / 6
    changes = manifold(1e-5 * torch.stack([angles.cos(), angles.sin()], 1)) - solver(y)
    mean = (changes / 1e-5).square().sum(1).mean().item()
    assert mean == pytest.approx(values[:DIM].square().mean().item(), rel=2e-3)


def test_manifold_meets_the_attack_as_the_radius_shrinks_and_sampling_falls_short():
    solver, y, values, _ = curved()
    large, middle, small = invfold.audit(solver, y, (40, 55, 90)).levels
    gaps = [lv.manifold.worst.output_snr_db - lv.attack.output_snr_db for lv in (large, middle, small)]
    assert gaps[0] > 0.3 and gaps[0] > gaps[1] >= gaps[2] >= 0 and gaps[2] < 0.01
    assert small.attack.gain == pytest.approx(values[0].item(), rel=0.02)
    assert small.samples.output_snr_db > small.manifold.worst.output_snr_db + 10


def test_sample_statistics_of_a_linear_solver_follow_its_covariance():
    matrix = normal(6, 9).double() * torch.tensor([8, 4, 1, 1, 1, 1])[:, None]
    samples = invfold.sample(lambda y: matrix @ y, torch.ones(9).double(), count=4000, radius=3.0)
    left, values, _ = torch.linalg.svd(matrix)
    torch.testing.assert_close(samples.deviation, matrix.norm(dim=1), rtol=0.05, atol=0)
    torch.testing.assert_close(samples.component_deviations[:2], values[:2], rtol=0.08, atol=0)
    assert abs(samples.components[0] @ left[:, 0]) > 0.995


def test_dimension_is_chosen_at_the_widest_gap():
    solver, y, _, _ = curved()
    assert invfold.instability_manifold(solver, y, "auto", 80, grid=3).dim == 3


def test_worst_point_is_refined_beyond_the_grid():
    solver, y, _, _ = curved()
    manifold = invfold.instability_manifold(solver, y, DIM, radius=0.05, grid=3)
    angles = torch.linspace(0, 2 * math.pi, 720)
    rim = (manifold(0.05 * torch.stack([angles.cos(), angles.sin()], 1)) - solver(y)).norm(dim=1)
    assert manifold.worst.change == pytest.approx(rim.max().item(), rel=1e-3)
    assert manifold.worst.change > 1.02 * rim[::180].max()


def test_linear_radius_is_where_a_parabola_leaves_its_tangent():
    y = torch.ones(3, dtype=torch.float64)
    solver = lambda z: torch.tensor([5, 1, 1]) * (z - y) + 50 * (z - y) ** 2 + y
    # 50 r^2 is a tenth of 5 r at r = 0.01, and the radii tried are a factor of two apart.
    assert 0.005 <= invfold.instability_manifold(solver, y, 1, 80).linear_radius <= 0.01


def test_trained_plug_and_play_solver_matches_a_dense_svd_in_double():
    single = deblurring_problem(16)
    with precision(torch.float64):
        solver = deblurring_problem(16, load_drunet("bundled").double(), unfold=True).solver
        matrix = torch.autograd.functional.jacobian(solver, single.y.double(), vectorize=True)
    values = invfold.jacobian_spectrum(single.solver, single.y, k=5).values
    torch.testing.assert_close(
        values.double(), torch.linalg.svdvals(matrix.view(256, 256))[:5], rtol=1e-3, atol=0
    )
