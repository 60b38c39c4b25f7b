"""What `audit` promises beyond its parts: bad input, batches, seeds, accuracy and devices."""

import math
import pickle

import pytest
import torch
from torch import nn

import invfold
from tests.jacobian.zoo.parts import convnet, picture

QUICK = {"count": 10, "starts": 2, "steps": 4, "grid": 3}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"k": 65}, "only 64 singular values"),
        ({"k": 0}, "k is 0"),
        ({"dim": 2.5}, "dim is 2.5"),
        ({"radius": 0}, "radius is 0"),
        ({"radius": -1}, "above zero"),
        ({"radius": 1, "snr_db": 50}, "Both"),
        ({"snr_db": math.nan}, "snr_db is nan"),
        ({"snr_db": []}, "empty"),
        ({"snr_db": 200}, "lost when y is rounded"),
        ({"grid": 4}, "odd"),
        ({"tol": 1}, "tol is 1"),
        ({"truth": torch.ones(3)}, "truth has shape"),
    ],
)
def test_bad_argument_is_named(options, words):
    with pytest.raises(invfold.InvfoldError, match=words):
        invfold.audit(convnet(), picture(), **options)


def test_job_beyond_the_memory_is_refused_with_an_estimate(monkeypatch):
    monkeypatch.setattr("invfold.limits.free_memory", lambda device: 10**8)
    with pytest.raises(invfold.InvfoldError, match=r"needs about 0\.\d GB.*0\.1 GB free.*fewer"):
        invfold.jacobian_spectrum(torch.sin, picture(side=256), k=200)


def iterated(network, coupled):
    def solver(y):
        x = y
        for _ in range(8):
            x = 0.5 * y + 0.3 * network(x - (x.mean() if coupled else x.mean((1, 2, 3), keepdim=True)))
        return x

    return solver


@pytest.mark.parametrize("coupled", [False, True])
def test_batches_change_no_sample(coupled):
    solver = iterated(convnet(), coupled)
    batched = invfold.sample(solver, picture(), 20)
    # An input without the leading axis of 1 is never stacked.
    single = invfold.sample(lambda y: solver(y.view(1, 1, 8, 8)), picture().view(8, 8), 20)
    torch.testing.assert_close(batched.changes, single.changes, rtol=1e-4, atol=0)


def test_seed_decides_everything_and_parts_match_the_whole():
    solver, y = convnet(), picture()
    one, again, other = (invfold.audit(solver, y, 30, seed=seed, **QUICK).levels[0] for seed in (1, 1, 2))
    assert torch.equal(one.attack.delta, again.attack.delta)
    assert not torch.equal(one.samples.delta, other.samples.delta)
    assert torch.equal(one.samples.delta, invfold.sample(solver, y, 30, 10, seed=1).delta)


def test_accuracy_stands_beside_stability():
    truth = picture()
    audit = invfold.audit(lambda y: 2 * y - truth, truth + 0.01, 40, truth=truth, **QUICK)
    assert audit.psnr_db == pytest.approx(20 * math.log10((truth.max() - truth.min()) / 0.02), abs=1e-3)
    assert f"{audit.psnr_db:.1f} dB" in audit.finding
    assert audit.levels[0].attack.gain == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize("quantity", [lambda x: torch.sum(x[0, 0], 0), lambda x: x[0, 0].sum(0)])
def test_a_quantity_sees_the_truth_as_it_sees_the_output(quantity):
    y = picture()
    audit = invfold.audit(torch.tanh, y, 50, truth=y[0, 0].double().numpy(), quantity=quantity, **QUICK)
    torch.testing.assert_close(audit.truth, quantity(y))


def test_a_numpy_quantity_takes_a_truth():
    y = picture().numpy()
    audit = invfold.audit(lambda y: y.copy(), y, 50, truth=y, quantity=lambda x: x.copy()[0, 0, 0], **QUICK)
    assert audit.psnr_db == math.inf


def test_outputs_may_hold_masks_and_things_that_are_no_tensors(tmp_path):
    audit = invfold.audit(lambda y: (2 * y, y > 0.5, {"losses": [1.0]}, None), picture(), 50, **QUICK)
    assert audit.spectrum.values[0] == pytest.approx(2, rel=1e-3)
    audit.save(tmp_path / "audit.h5")
    invfold.load(tmp_path / "audit.h5").report(tmp_path / "report.html")
    assert "<img" in (tmp_path / "report.html").read_text()


def test_an_audit_can_return_from_another_process():
    audit = invfold.audit(lambda y: y.tanh(), picture(), 50, **QUICK)
    copy = pickle.loads(pickle.dumps(audit))
    assert torch.equal(copy.levels[0].manifold.snr_map, audit.levels[0].manifold.snr_map)
    assert torch.equal(audit.levels[0].manifold([0, 0]), picture().tanh())


def test_the_trial_of_a_batch_raises_no_warning(recwarn):
    def solver(y):
        nn.functional.mse_loss(y, picture())  # Warns if it has to broadcast.
        for _ in range(20):
            y = y.sin()
        return y

    invfold.sample(solver, picture())
    assert not recwarn
