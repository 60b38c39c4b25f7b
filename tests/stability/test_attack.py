"""The attack on solvers whose worst case is known in closed form."""

import pytest
import torch

import invfold

Y = torch.ones(400, dtype=torch.float64)
GAINS = torch.cat([torch.tensor([2, 1.8, 1.6]), torch.ones(397)])


def test_finds_an_instability_that_wakes_only_at_full_amplitude():
    def solver(y):
        return GAINS * y + 30 * torch.cat([0 * y[:390], (y[390:] - 1.25).relu()])

    assert invfold.jacobian_spectrum(solver, Y, 1).values.item() == pytest.approx(2, rel=1e-3)
    # All of the radius on one of the last entries: 1 + 30 * (1 - 0.25).
    assert invfold.attack(solver, Y, radius=1).gain == pytest.approx(23.5, rel=1e-2)


def test_solver_need_not_be_defined_beyond_the_radius():
    def solver(y):
        if (y - Y).norm() > 1.5:
            raise ValueError("out of range")
        return GAINS * y

    assert invfold.attack(solver, Y, radius=1).gain == pytest.approx(2, rel=1e-3)


def test_stays_within_the_radius_without_random_starts():
    worst = invfold.attack(lambda y: GAINS * y, Y, radius=0.1, starts=0)
    assert worst.delta.norm() == pytest.approx(0.1)
    assert worst.gain == pytest.approx(2, rel=1e-3)
