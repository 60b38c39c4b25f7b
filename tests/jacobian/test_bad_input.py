"""Bad input gets an InvfoldError that names the cause."""

import numpy as np
import pytest
import torch

import invfold
from tests.jacobian.zoo.parts import convnet, normal, picture

METHODS = [
    invfold.linearize,
    invfold.jacobian_spectrum,
    invfold.instability_manifold,
    invfold.sample,
    invfold.attack,
    invfold.audit,
]
Y = normal(4, 6)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("solver", "y", "words"),
    [
        (Y, torch.sin, "callable"),
        (torch.sin, None, "no array"),
        (torch.sin, "scan.png", "no array"),
        (torch.sin, [1.0, 2.0], "no array"),
        (torch.sin, torch.empty(0, 3), "empty"),
        (torch.sin, np.array(["a"]), "numbers"),
        (torch.sin, torch.arange(4), "float"),
        (torch.sin, np.ones(4, np.uint16), "float"),
        (torch.sin, Y.log(), "y holds NaN"),
        (torch.log, Y, "output holds NaN"),
        (lambda y: None, Y, "returned NoneType"),
        (lambda y: y[:0], Y, "empty"),
        (lambda y, physics: y, Y, "TypeError.*physics"),
        (convnet(3), picture(), "RuntimeError.*channels"),
        (lambda y: y[y > 0], torch.arange(-20.0, 20).relu(), "shape of the solver's output changes"),
    ],
)
def test_bad_solver_or_measurement(method, solver, y, words):
    with pytest.raises(invfold.InvfoldError, match=words):
        method(solver, y)


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mask", torch.ones(5)),
        ("mask", torch.zeros(4, 6)),
        ("mask", "all"),
        ("mask", torch.full((6,), torch.nan)),
        ("region", torch.ones(6, 4)),
        ("region", torch.zeros(6, dtype=torch.bool)),
        ("region", (slice(0, 2), slice(0, 2))),
        ("noise_std", 0.0),
        ("noise_std", Y),
        ("noise_std", torch.ones(2, 4, 6)),
        ("quantity", "mean"),
        ("seed", -1),
        ("seed", 0.5),
    ],
)
def test_bad_question_is_named(method, name, value):
    with pytest.raises(invfold.InvfoldError, match=name):
        method(torch.sin, Y, **{name: value})


@pytest.mark.parametrize("vector", [Y.T, Y + 1j, (Y, Y), None])
def test_vector_that_does_not_fit_the_jacobian(vector):
    jacobian = invfold.linearize(torch.sin, Y)
    for product in (jacobian.jvp, jacobian.vjp):
        with pytest.raises(invfold.InvfoldError, match=r"Give one like \(4, 6\)"):
            product(vector)


@pytest.mark.parametrize(
    ("forward", "adjoint", "x", "words"),
    [
        (lambda x: x[:2], lambda y: y, Y, "adjoint returns"),
        (np.abs, np.abs, Y, "linear function"),
        (lambda x: 1j * x, lambda y: 1j * y, Y + 0j, "adjoint test"),
        (np.eye(4), np.eye(4), Y, "callable|function"),
        (np.negative, np.negative, Y.numpy(), "tensor"),
    ],
)
def test_bad_linear_operator(forward, adjoint, x, words):
    with pytest.raises(invfold.InvfoldError, match=words):
        invfold.linear_operator(forward, adjoint)(x)
