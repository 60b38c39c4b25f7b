"""On a GPU: the zoo against finite differences, and every method against the CPU."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import invfold
from invfold.imaging import TV, ParallelBeam, ellipses
from tests.jacobian import test_zoo as zoo
from tests.jacobian.reference import precision
from tests.jacobian.zoo.parts import convnet, filled, normal, picture
from tests.projection.problems import DISC, gain_db, noisy, noisy_phantoms

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore"),
]


def on_gpu(case, dtype):
    def build():
        with torch.device("cuda"):
            solver, y = case.build()

        def call(y):
            with torch.device("cuda"):
                return solver(y)

        return call, y

    try:
        for each in (dtype, torch.float64):
            with precision(each):
                solver, y = build()
                solver(y)
    except Exception as error:
        pytest.skip(f"the solver itself is written for a CPU: {error}")
    return replace(case, build=build)


@pytest.mark.parametrize(("case", "dtype", "tolerance"), zoo.runs(zoo.SOLVERS))
def test_spectrum_is_that_of_the_dense_jacobian(case, dtype, tolerance):
    zoo.test_spectrum_is_that_of_the_dense_jacobian(on_gpu(case, dtype), dtype, tolerance)


@pytest.mark.parametrize(("case", "dtype", "tolerance"), zoo.runs(zoo.STEPS))
def test_products_are_those_of_the_dense_jacobian(case, dtype, tolerance):
    zoo.test_products_are_those_of_the_dense_jacobian(on_gpu(case, dtype), dtype, tolerance)


def wide_network(device):
    layers = (
        nn.Conv2d(1, 32, 3, 1, 1),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, 1, 1),
        nn.ReLU(),
        nn.Conv2d(32, 1, 3, 1, 1),
    )
    network = filled(nn.Sequential(*layers)).to(device)

    def solver(y):
        x = y
        for _ in range(4):
            x = 0.5 * y + 0.3 * network(x)
        return x

    return solver, picture(side=16).to(device)


def coupled_network(device):
    """Its batches differ from its single calls, so the attack takes one point at a time."""
    network = convnet(1, nn.GELU()).to(device)
    return (lambda y: network(y - y.mean()) / y.norm()), picture(side=16).to(device)


def total_variation(device):
    physics = ParallelBeam(16, 8)
    return (lambda y: TV(1e-2, 20)(y, physics)), physics.measure(ellipses(1, 16)).to(device)


def through_the_host(device):
    return (lambda y: (y.tanh().cpu().cumsum(-1) * normal(16)).to(device).sin()), picture(side=16).to(device)


@pytest.mark.parametrize("build", [wide_network, coupled_network, total_variation, through_the_host])
def test_an_audit_gives_what_the_cpu_gives(build, tmp_path):
    settings = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    state = torch.cuda.get_rng_state()
    on_cpu, audit = (invfold.audit(*build(device), 40) for device in ("cpu", "cuda"))
    assert settings == (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32)
    assert torch.equal(state, torch.cuda.get_rng_state()) and not torch.cuda.get_sync_debug_mode()
    assert audit.spectrum.input_directions.is_cuda
    torch.testing.assert_close(audit.spectrum.values.cpu(), on_cpu.spectrum.values, rtol=1e-3, atol=0)
    [level], [wanted] = audit.levels, on_cpu.levels
    torch.testing.assert_close(level.samples.changes.cpu(), wanted.samples.changes, rtol=1e-3, atol=0)
    assert level.manifold.worst.gain == pytest.approx(wanted.manifold.worst.gain, rel=0.02)
    assert level.attack.gain == pytest.approx(wanted.attack.gain, rel=0.02)
    audit.save(tmp_path / "audit.h5")
    audit.report(tmp_path / "report.html")
    assert invfold.load(tmp_path / "audit.h5").finding == audit.finding


def test_an_audit_gives_its_memory_back():
    solver, y = wide_network("cuda")
    used = []
    for _ in range(4):
        invfold.audit(solver, y, 40)
        used.append(torch.cuda.memory_allocated())
    assert used[-1] <= used[1]


def test_a_data_set_runs_there(tmp_path):
    items, quick = [picture(), 2 * picture()], {"snr_db": 50, "count": 10, "starts": 2, "grid": 3}
    run = lambda device: invfold.audit_dataset(convnet(), items, tmp_path / device, device=device, **quick)
    assert str(run("cuda")) == str(run("cpu"))


@pytest.mark.parametrize("simulated", [True, False])
def test_a_projector_learns_to_denoise(simulated, tmp_path):
    source = {"estimate": noisy} if simulated else {"estimates": noisy_phantoms(64, seed=2)[1]}
    projector = invfold.train_projector(ellipses(64, 32), **source, steps=300, device="cuda")
    truth, estimates = noisy_phantoms(16)
    gain = gain_db(projector, truth.cuda(), estimates.cuda())
    projector.save(tmp_path / "weights.safetensors")
    assert gain > 4
    assert gain_db(invfold.load(tmp_path / "weights.safetensors"), truth, estimates) == pytest.approx(
        gain, abs=0.05
    )


def test_points_end_near_their_exact_projection():
    clean, estimates = (points.cuda() for points in DISC.sets(2000, 0))
    unseen = DISC.sets(500, 1)[1]
    moved = invfold.train_projector(clean, estimates, steps=1200)(unseen.cuda())
    assert DISC.distance_left(unseen, moved.cpu()) < 0.2


@pytest.mark.parametrize("columns", [4, 300])
def test_an_uncertainty_manifold_reaches_the_ends_of_its_ellipsoid(columns, tmp_path):
    with precision(torch.float64):
        matrix, x = normal(2 * columns, columns).cuda(), normal(columns).cuda()
    manifold = invfold.uncertainty_manifold(lambda x: matrix @ x, x, 1, 0.1)
    smallest = torch.linalg.svdvals(matrix)[-1].item()
    assert manifold.values[0].item() == pytest.approx(smallest, rel=1e-3)
    assert (manifold.points - x).norm(dim=1).max().item() == pytest.approx(0.1 / smallest, rel=0.02)
    manifold.report(tmp_path / "report.html")
