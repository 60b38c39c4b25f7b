import numpy as np
import pytest
import torch
from deepinv.optim import DPIR
from scipy import ndimage
from skimage import metrics, restoration

from invfold import InvfoldError
from invfold.imaging.deblurring import deblurring_problem, hqs_solver, tuned_wiener
from invfold.imaging.denoisers import load_drunet


@pytest.fixture(scope="module")
def problem():
    return deblurring_problem()


def psnr(estimate, problem):
    truth = problem.truth.numpy().squeeze()
    return metrics.peak_signal_noise_ratio(truth, np.asarray(estimate).squeeze(), data_range=1)


def test_the_measurement_is_a_circular_blur_plus_noise_of_the_stated_size(problem):
    kernel = problem.physics.filter[0, 0].numpy()
    noise = problem.y[0, 0].numpy() - ndimage.convolve(problem.truth[0, 0].numpy(), kernel, mode="wrap")
    assert kernel.sum() == pytest.approx(1) and kernel.min() >= 0
    assert noise.std() == pytest.approx(problem.noise_std, rel=0.03)


def test_hqs_beats_a_wiener_filter_that_is_no_weaker_than_scikit_images(problem):
    y, kernel = problem.y[0, 0].numpy(), problem.physics.filter[0, 0].numpy()
    peer = max(psnr(restoration.wiener(y, kernel, b, clip=False), problem) for b in np.logspace(-4, 0, 17))
    wiener = psnr(tuned_wiener(problem.y, problem.physics, problem.truth), problem)
    assert wiener >= peer
    assert psnr(problem.solver(problem.y), problem) > wiener + 2


def test_eight_iterations_are_deepinvs_dpir():
    problem, denoiser = deblurring_problem(32), load_drunet()
    ours = hqs_solver(problem.physics, denoiser, 0.01, iterations=8)(problem.y)
    torch.testing.assert_close(ours, DPIR(0.01, denoiser)(problem.y, problem.physics), atol=1e-4, rtol=0)


def test_unfolding_changes_nothing_but_lets_autograd_through():
    stock, unfolded = deblurring_problem(16), deblurring_problem(16, unfold=True)
    y = stock.y.clone().requires_grad_()
    assert not stock.solver(y).requires_grad
    torch.testing.assert_close(unfolded.solver(y), stock.solver(y))
    assert torch.autograd.grad(unfolded.solver(y).sum(), y)[0].mean() == pytest.approx(1, abs=0.1)


def test_the_seed_sets_the_noise_and_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    first, again, other = (deblurring_problem(16, seed=seed).y for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("size", [17, 50, 75])
def test_any_size_of_a_users_image_is_restored(size):
    image = torch.zeros(60, 100)
    image[15:45, 35:65], image[:, :20] = 0.8, 1  # The stripe lies outside the central square.
    problem = deblurring_problem(size, image=image)
    assert problem.truth.shape == (1, 1, size, size)
    assert problem.truth.mean() == pytest.approx(0.2, abs=0.01)
    assert psnr(problem.solver(problem.y), problem) > psnr(problem.y, problem) + 3


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"size": 0}, "size is 0"),
        ({"size": 10**6}, "size is"),
        ({"image": torch.rand(5, 32, 32)}, "grey image"),
        ({"image": 255 * torch.rand(32, 32)}, "outside"),
        ({"image": torch.full((32, 32), torch.nan)}, "outside"),
    ],
)
def test_bad_problems_are_refused(options, cause):
    with pytest.raises(InvfoldError, match=cause):
        deblurring_problem(**options)
