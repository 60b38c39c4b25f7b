import torch
from deepinv.optim import L2, PGD

from invfold.imaging import ParallelBeam, ProjectorDenoiser, ProjectorPrior, ellipses
from invfold.projection import AdversarialRegularizer, projected_gradient
from tests.projection.problems import DISC, image_projector, noisy_phantoms


class Identity:
    A = A_adjoint = staticmethod(lambda x: x)


def test_projected_gradient_solves_least_squares_on_a_disc():
    y = DISC.sets(20, 0)[1]
    result = projected_gradient(DISC.project, y, Identity, torch.zeros_like(y), 80, relaxation=0.5, step=0.5)
    torch.testing.assert_close(result, DISC.project(y))


def test_deepinvs_pgd_with_the_prior_is_unrelaxed_projected_gradient():
    physics, projector = ParallelBeam(32, 10), image_projector()
    y = physics.measure(ellipses(2, 32))
    expected = projected_gradient(projector, y, physics, physics.A_adjoint(y), 3, relaxation=1)
    model = PGD(data_fidelity=L2(), prior=ProjectorPrior(projector), stepsize=1.0, max_iter=3)
    torch.testing.assert_close(model(y, physics), expected, rtol=0, atol=1e-4)
    assert torch.equal(ProjectorDenoiser(projector)(expected, 0.1), projector(expected))


def test_the_regulariser_shrinks_the_distance_by_its_weight():
    """The minimiser of |u - y|^2 / 2 + weight * distance(u) lies `weight` nearer the disc than y."""
    clean, estimates = DISC.sets(500, 0)
    y = estimates[estimates.norm(dim=1) > 2]
    regularizer = AdversarialRegularizer(clean, estimates, steps=200)
    result = regularizer(y, Identity, y, 0.5, 20, step=0.5)
    expected = y - 0.5 * y / y.norm(dim=1, keepdim=True)
    assert (result - expected).norm(dim=1).mean() < 0.15
    assert regularizer(y, Identity, y, 0.5, 3, bounds=(0, 1)).aminmax() == (0, 1)


def test_the_regulariser_denoises_images():
    truth, estimates = noisy_phantoms(40)
    regularizer = AdversarialRegularizer(ellipses(32, 32), estimates[8:], steps=40)
    result = regularizer(estimates[:8], Identity, estimates[:8], 3.0, 5, step=0.3)
    assert (result - truth[:8]).norm() < 0.85 * (estimates - truth)[:8].norm()
