import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from invfold import InvfoldError
from invfold.imaging import ParallelBeam, ellipses


@pytest.mark.parametrize("size", [31, 64])
@pytest.mark.parametrize("matrix_gb", [1, 0])
def test_it_is_astras_linear_projector(size, matrix_gb):
    astra = pytest.importorskip("astra")
    physics = ParallelBeam(size, 12, matrix_gb)
    geometry = astra.create_proj_geom("parallel", 1.0, physics.detectors, physics.angles.numpy())
    projector = astra.create_projector("linear", geometry, astra.create_vol_geom(size, size))
    x = ellipses(1, size)[0, 0]
    sinogram = torch.from_numpy(astra.create_sino(x.numpy(), projector)[1])
    back = torch.from_numpy(astra.create_backprojection(sinogram.numpy(), projector)[1])
    assert (physics.A(x) / physics.scale - sinogram).norm() < 1e-4 * sinogram.norm()
    assert (physics.A_adjoint(sinogram) / physics.scale - back).norm() < 1e-4 * back.norm()


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.integers(2, 12), st.lists(st.floats(-6, 6), min_size=1, max_size=5), st.sampled_from([0, 1]))
def test_the_adjoint_is_exact_and_the_norm_is_one(size, angles, matrix_gb):
    physics = ParallelBeam(size, angles, matrix_gb)
    matrix = physics.A(torch.eye(size**2).double().reshape(-1, size, size)).flatten(1)
    rays = torch.eye(matrix.shape[1]).double().reshape(-1, len(angles), physics.detectors)
    torch.testing.assert_close(physics.A_adjoint(rays).flatten(1), matrix.T, rtol=0, atol=1e-14)
    assert torch.linalg.matrix_norm(matrix, 2).item() == pytest.approx(1, abs=0.02)


def test_a_disc_casts_its_chords():
    physics = ParallelBeam(128, 7)
    grid = torch.arange(128) - 63.5
    disc = (grid**2 + grid[:, None] ** 2 <= 40**2).float()
    chords = 2 * (40**2 - (torch.arange(183) - 91.0) ** 2).relu().sqrt()
    assert (physics.A(disc) / physics.scale - chords).norm() < 0.02 * math.sqrt(7) * chords.norm()


@pytest.mark.parametrize("matrix_gb", [1, 0])
def test_derivatives_of_every_kind(matrix_gb):
    physics = ParallelBeam(4, 3, matrix_gb)
    x = torch.linspace(0, 1, 32, dtype=torch.float64).reshape(2, 1, 4, 4).requires_grad_()
    function = lambda x: physics.A_adjoint(physics.A(x) ** 2)
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


def test_deepinv_can_invert_it_and_it_can_be_copied():
    physics, x = copy.deepcopy(ParallelBeam(8, 40, max_iter=200, tol=1e-6)), ellipses(2, 8)
    assert (physics.A_dagger(physics(x)) - x).norm() < 0.02 * x.norm()


def test_noise_is_relative_to_each_sinogram():
    physics = ParallelBeam(64, 30)
    x = ellipses(1, 64) * torch.tensor([1e-10, 1e4])[:, None, None, None]
    exact, noisy = physics.A(x), physics.measure(x, 0.05)
    ratios = (noisy - exact).double().std((1, 2, 3)) / exact.abs().mean((1, 2, 3))
    assert ratios.tolist() == pytest.approx([0.05, 0.05], rel=0.05)
    assert torch.equal(noisy, physics.measure(x, 0.05))
    assert not torch.equal(physics.measure(x, seed=None), physics.measure(x, seed=None))


@pytest.mark.parametrize("size, angles", [(1, 3), (10**6, 3), (8, 0), (8, []), (8, [0, 90]), (8, [math.nan])])
def test_bad_geometry_is_refused(size, angles):
    with pytest.raises(InvfoldError):
        ParallelBeam(size, angles)


def test_an_image_of_another_size_is_refused():
    with pytest.raises(InvfoldError, match="8, 8"):
        ParallelBeam(8, 3).A(torch.zeros(1, 1, 4, 16))
