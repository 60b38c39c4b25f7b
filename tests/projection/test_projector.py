import copy

import pytest
import torch
from torch import nn

from invfold import InvfoldError, Projector
from invfold.projection.stage import Stage
from tests.projection.problems import DISC, gain_db, image_projector, noisy_phantoms, vector_projector


class DistanceToDisc(nn.Module):
    def forward(self, points):
        return (points.norm(dim=1) - 1).relu()


def test_with_the_exact_distance_the_iterates_are_halperns():
    projector = Projector((2,), torch.zeros(2), torch.ones(()), anchor=0.5)
    for _ in range(3):
        projector.stages.append(Stage(DistanceToDisc()))
        projector.stages[-1].sample_step.fill_(0.6)
    start = expected = DISC.sets(50, 0)[1]
    for k, iterate in enumerate(projector.eval().trajectory(start)[1:], 1):
        expected = 0.5 / k * start + (1 - 0.5 / k) * (0.4 * expected + 0.6 * DISC.project(expected))
        torch.testing.assert_close(iterate, expected)


def test_the_distance_is_near_the_true_one():
    points = DISC.sets(200, 1)[1]
    exact = (points.norm(dim=1) - 1).relu()
    assert (vector_projector().distance(points) - exact).abs().mean() < 0.15 * exact.mean()


@pytest.fixture(params=["images", "vectors"])
def case(request):
    if request.param == "images":
        return image_projector(), noisy_phantoms(3, 18)[1]
    return vector_projector(), DISC.sets(3, 1)[1]


def test_every_way_to_call_it_agrees(case):
    projector, batch = case
    expected = projector(batch)
    assert not expected.requires_grad
    with torch.no_grad():
        torch.testing.assert_close(torch.cat([projector(each[None]) for each in batch]), expected)
    with torch.inference_mode():
        torch.testing.assert_close(projector(batch.clone()), expected)
    torch.testing.assert_close(projector(batch.numpy().astype(">f8")), expected.double(), rtol=0, atol=1e-5)
    assert torch.equal(nn.Sequential(projector).train()(batch), expected)
    path = projector.trajectory(batch)
    assert torch.equal(path[0], batch) and torch.equal(path[-1], expected)
    assert projector(batch[:0]).shape == batch[:0].shape


def test_its_derivative_matches_finite_differences(case):
    projector, batch = case
    assert torch.autograd.gradcheck(
        copy.deepcopy(projector).double(), batch.double().requires_grad_(), fast_mode=True
    )


def test_critics_are_1_lipschitz_on_unseen_data():
    sets = (image_projector(), noisy_phantoms(32)), (vector_projector(), DISC.sets(200, 1))
    for projector, (clean, estimates) in sets:
        iterates = projector.iterates(projector.standardise(estimates))
        for stage, current in zip(projector.stages, iterates, strict=False):
            signals = torch.cat([projector.standardise(clean), current])
            rises = torch.pdist(stage.height(signals)[:, None])
            assert (rises / torch.pdist(signals.flatten(1))).max() < 1.05
            assert 0.5 < stage.gradient(signals).flatten(1).norm(dim=1).max() < 1.25


def test_it_carries_over_to_another_size_and_to_images_without_a_channel_axis():
    truth, estimates = (each[:, 0, :50] for each in noisy_phantoms(4, 75))
    assert gain_db(image_projector(), truth, estimates) > 4


@pytest.mark.parametrize("shape", [(32, 32), (2, 3, 32, 32), (2, 32, 32, 1), ()])
def test_a_wrong_shape_is_refused(shape):
    with pytest.raises(InvfoldError, match="n, 1, height, width"):
        image_projector()(torch.zeros(shape))
