"""Forward models as users write them, large ones, and bad input."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import conv2d
from torch.testing import assert_close

from invfold import ConvergenceError, InvfoldError, uncertainty_manifold
from tests.uncertainty.models import TIMES, decay, misfits, random, two_decays, vector

X = vector(1, 1, 2, 3)


def in_numpy(p):
    return p[0] * np.exp(-p[1] * TIMES.numpy()) + p[2] * np.exp(-p[3] * TIMES.numpy())


@pytest.mark.filterwarnings("ignore:__array_wrap__")
@pytest.mark.parametrize(
    ("forward", "x"),
    [
        (torch.no_grad()(two_decays), X),
        (torch.inference_mode()(two_decays), X),
        (lambda p: two_decays(p.mul_(2) / 2), X),
        (lambda p: two_decays(p) + torch.randn(30), X),
        (lambda p: {"early": two_decays(p)[:9], "late": two_decays(p)[9:]}, X),
        (in_numpy, X.numpy()),
        (
            lambda p: np.array(
                [p[0] * math.exp(-p[1] * t) + p[2] * math.exp(-p[3] * t) for t in TIMES.tolist()]
            ),
            [1, 1, 2.0, 3.0],
        ),
    ],
    ids=["no_grad", "inference", "in place", "noisy", "dict", "numpy", "python"],
)
def test_the_way_a_model_is_written_does_not_matter(forward, x):
    state = torch.get_rng_state()
    points = uncertainty_manifold(forward, x, 1, 0.01, steps=2).points
    points = torch.stack(points, 1) if isinstance(x, list) else points
    assert_close(points, uncertainty_manifold(two_decays, X, 1, 0.01, steps=2).points, rtol=1e-4, atol=0)
    assert X.tolist() == [1, 1, 2, 3] and torch.equal(torch.get_rng_state(), state)


def test_the_callers_modes_do_not_reach_the_arithmetic():
    run = lambda: uncertainty_manifold(lambda x: x.cumsum(0), torch.ones(300), 1, 0.1, steps=1).points
    with torch.inference_mode(), torch.autocast("cpu"):
        inside = run()
    assert_close(inside, run())


def test_a_python_number_beside_tensors_is_an_unknown_too():
    manifold = uncertainty_manifold(decay, {"a": 2, "b": torch.tensor(3.0), "k": 1.0}, 1, 0.01, steps=1)
    assert [list(weights) for weights in manifold.unidentifiable] == [["a", "b"]]


def test_scale_makes_the_result_independent_of_units():
    units = vector(1e-8, 1, 1e4, 1)
    plain = uncertainty_manifold(two_decays, X, 1, 0.01)
    scaled = uncertainty_manifold(lambda p: two_decays(p / units), X * units, 1, 0.01, scale=units)
    assert_close(scaled.points / units, plain.points)
    assert "scale units" in scaled.finding and "scale units" not in plain.finding


@pytest.mark.parametrize("radius", [1e-10, 1, 1e3, 1e30])
def test_every_point_is_within_any_radius(radius):
    manifold = uncertainty_manifold(two_decays, X, 1, radius)
    assert len(manifold.points) > 30 and misfits(two_decays, X, manifold.points).max() <= radius
    assert manifold.ends[0] and manifold.ends[-1]


def test_an_image_moves_where_it_was_not_seen():
    seen, x = random(24, 24) > 0, random(24, 24, dtype=torch.float32, seed=1)
    manifold = uncertainty_manifold(lambda x: x[seen] ** 3 + x[seen], x, 2, 0.01, steps=1, cap=5)
    changes = manifold.points - x
    assert changes[:, seen].abs().max() < 1e-4 and not manifold.parameters
    assert changes.flatten(1).norm(dim=1).max() == pytest.approx(5 * 2**0.5, rel=1e-2)


def blur(image):
    taps = torch.tensor([0.24, 0.52, 0.24])
    return conv2d(image[None, None], (taps[:, None] * taps)[None, None], padding=1).flatten()


@pytest.mark.parametrize("unit", [1, 1e-8])
def test_a_blur_matches_a_dense_svd_and_gains_from_the_measured_preconditioner(unit):
    x, forward = random(20, 20, dtype=torch.float32), lambda x: unit * blur(x)
    measured = uncertainty_manifold(forward, x, 1, 0.01 * unit, steps=1)
    plain = uncertainty_manifold(forward, x, 1, 0.01 * unit, steps=1, preconditioner=lambda v: v)
    matrix = torch.stack([blur(basis) for basis in torch.eye(400).view(-1, 20, 20)]).double()
    least = torch.linalg.svdvals(matrix)[-1].item()
    for manifold in (measured, plain):
        assert manifold.values.item() == pytest.approx(unit * least, rel=1e-4)
        assert (manifold.points[0] - x).norm() == pytest.approx(0.01 / least, rel=2e-3)
    assert measured.products < plain.products / 2


def test_a_users_preconditioner_works_in_the_units_of_x():
    gains, scale = torch.logspace(-4, 0, 300).double(), torch.linspace(1, 50, 300).double()
    run = lambda **options: uncertainty_manifold(
        lambda x: gains * x,
        torch.ones(300).double(),
        1,
        1e-3,
        steps=1,
        scale=scale,
        max_products=100,
        **options,
    )
    assert run(preconditioner=lambda v: v / gains**2).values.item() == pytest.approx(1e-4)
    with pytest.raises(ConvergenceError, match="max_products"):
        run(preconditioner=lambda v: v)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dim": 0}, "dim is 0"),
        ({"dim": 5}, "only 4 real entries"),
        ({"dim": 4, "steps": 50}, "Lower dim or steps"),
        ({"radius": -1}, "radius is -1"),
        ({"radius": 1e-16}, "lost in the rounding"),
        ({"cap": math.inf}, "cap is inf"),
        ({"scale": 0}, "scale is zero"),
        ({"scale": [1, 2]}, "scale does not fit x"),
        ({"x": X.long()}, "x has the integer"),
        ({"x": X * math.nan}, r"x holds NaN or infinity\. Replace those entries\.$"),
        ({"x": X[:2]}, "forward model raised IndexError on x"),
        ({"x": "estimate"}, "holds no array"),
        ({"forward": X}, "forward model is a Tensor"),
        ({"forward": lambda x: None}, "Return the predicted data"),
        ({"forward": lambda x: (-x).log()}, "forward model's output holds NaN"),
        ({"forward": lambda x: np.sin(x.numpy()), "x": torch.ones(300)}, "too large for finite differences"),
        ({"preconditioner": torch.neg}, "positive definite"),
        ({"preconditioner": torch.sum}, "changes the shape"),
        ({"preconditioner": 3}, "preconditioner raised TypeError"),
    ],
)
def test_bad_input_is_refused_in_the_users_terms(changes, message):
    with pytest.raises(InvfoldError, match=message) as refusal:
        uncertainty_manifold(**{"forward": two_decays, "x": X, "dim": 1, "radius": 0.01} | changes)
    assert "solver" not in str(refusal.value)


def test_the_users_own_error_is_quoted_as_it_was():
    def broken(x):
        raise ValueError("my solver needs y")

    with pytest.raises(InvfoldError, match="my solver needs y"):
        uncertainty_manifold(broken, X, 1, 0.01)
