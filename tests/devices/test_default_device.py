"""With another default device, users' code sees it and invfold's own does not. "meta" stands in for a GPU."""

import pytest
import torch

import invfold
from invfold.imaging import ParallelBeam, ellipses
from tests.jacobian.zoo.parts import convnet, picture
from tests.projection.problems import noisy

QUICK = {"count": 10, "starts": 2, "steps": 4, "grid": 3}


@pytest.fixture
def elsewhere():
    """Calls a function after `torch.set_default_device`."""

    def call(function):
        torch.set_default_device("meta")
        result = function()
        assert torch.empty(0).is_meta
        torch.set_default_device(None)
        return result

    yield call
    torch.set_default_device(None)


def test_an_audit_is_the_same(elsewhere, tmp_path):
    network, y = convnet(), picture()

    def job():
        invfold.audit(network, y, 50, **QUICK).save(tmp_path / "a.h5")
        audit = invfold.load(tmp_path / "a.h5")
        audit.report(tmp_path / "report.html")
        return audit

    assert elsewhere(job).finding == invfold.audit(network, y, 50, **QUICK).finding
    sized = lambda y: y * (2 if torch.empty(0).is_meta else 3)
    assert elsewhere(lambda: invfold.jacobian_spectrum(sized, y, 1)).values[0] == pytest.approx(2)


def test_a_data_set_is_the_same(elsewhere, tmp_path):
    network, items = convnet(), [picture(), 2 * picture()]
    run = lambda name: invfold.audit_dataset(network, items, tmp_path / name, snr_db=50, **QUICK)
    assert str(elsewhere(lambda: run("a"))) == str(run("b"))


def test_a_projector_is_the_same(elsewhere, tmp_path):
    seen = []

    def estimate(images):
        seen.append(torch.empty(0).device.type)
        return noisy(images)

    def job(name):
        clean = ellipses(32, 16)
        invfold.train_projector(clean, estimate=estimate, steps=30).save(tmp_path / name)
        return invfold.load(tmp_path / name)(clean)

    moved = elsewhere(lambda: job("a.safetensors"))
    assert set(seen) == {"meta"}
    torch.testing.assert_close(moved, job("b.safetensors"))


def test_an_uncertainty_manifold_is_the_same(elsewhere, tmp_path):
    x = torch.tensor([2.0, 3.0])
    job = lambda: invfold.uncertainty_manifold(torch.prod, x, 1, 1e-3)
    manifold = elsewhere(job)
    elsewhere(lambda: manifold.report(tmp_path / "report.html"))
    torch.testing.assert_close(manifold.points, job().points)


def test_a_scan_is_the_same(elsewhere):
    job = lambda: ParallelBeam(16, 5).measure(ellipses(1, 16))
    torch.testing.assert_close(elsewhere(job), job())
