"""Half precision, kinks, and solvers that live outside torch or outside the process."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import invfold
from tests.jacobian.reference import dense_jacobian, gap, precision, product_errors
from tests.jacobian.zoo import library, plain
from tests.jacobian.zoo.parts import convnet, filled, normal, picture

pytestmark = pytest.mark.filterwarnings("ignore::invfold.StabilityWarning")


def smooth_network():
    return convnet(1, nn.GroupNorm(2, 4), nn.SiLU(), plain.SelfAttention())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("style", ["half_model", "half_inside", "autocast_inside"])
def test_half_precision_has_the_spectrum_of_the_network_in_double(style, dtype):
    with precision(torch.float64):
        wanted = torch.linalg.svdvals(dense_jacobian(smooth_network(), picture()))[:3]
    net = smooth_network().to(torch.float32 if style == "autocast_inside" else dtype)
    solver, y = {
        "half_model": (net, picture().to(dtype)),
        "half_inside": (lambda y: net(y.to(dtype)).float(), picture()),
        "autocast_inside": (torch.autocast("cpu", dtype)(lambda y: net(y)), picture()),
    }[style]
    spectrum = invfold.jacobian_spectrum(solver, y, k=3)
    assert spectrum.check.method == "record", spectrum.check.notes
    assert gap(spectrum.values, wanted) <= 5 * torch.finfo(dtype).eps


@pytest.mark.parametrize("side", [8, 72])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "step",
    [
        pytest.param(lambda y: y.clamp(0, 1), id="clamp"),
        pytest.param(torch.relu, id="relu"),
        pytest.param(torch.abs, id="abs"),
        pytest.param(lambda y: (y * y).sqrt(), id="magnitude"),
        pytest.param(lambda y: torch.maximum(y, y.flip(-1)), id="ties"),
    ],
)
def test_clipped_measurement_on_a_kink_is_not_taken_for_flat(step, dtype, side):
    """The gain is 10 on the left and right edges, where y is clipped to zero, and 1 elsewhere."""
    y = picture(side=side).to(dtype)
    y[..., [0, -1]] = 0
    gain = torch.where(y == 0, 10.0, 1.0)
    spectrum = invfold.jacobian_spectrum(lambda y: gain * step(y), y, k=1)
    assert spectrum.check.method == "record", spectrum.check.notes
    assert 9.99 <= spectrum.values[0] <= 10 * 2**0.5 + 0.01


def test_one_clipped_entry_among_many_is_not_taken_for_flat():
    y, gain = picture(side=256), torch.ones(256, 256)
    y[..., 9, 9], gain[9, 9] = 0, 4
    assert invfold.attack(lambda y: gain * y.relu(), y, starts=2).gain == pytest.approx(4, rel=1e-2)


def test_infinite_slope_is_refused_or_reported():
    y = picture(side=72)
    y[..., 0, 0] = 0
    try:
        audit = invfold.audit(lambda y: y.abs().sqrt(), y, 70, k=1, count=5, starts=2)
    except invfold.DerivativeError as refusal:
        assert "use sample" in str(refusal)
    else:
        assert audit.levels[0].attack.gain >= 0.9 * audit.levels[0].radius ** -0.5


def test_solver_in_another_process():
    program = "import math, sys; a, b = map(float, sys.argv[1:]); print(a * b, math.sin(a))"

    def solver(y):
        command = [sys.executable, "-IS", "-c", program, *map(repr, y.tolist())]
        return np.array(subprocess.check_output(command).split(), dtype=float)

    spectrum = invfold.jacobian_spectrum(solver, np.array([0.5, 2.0]))
    assert spectrum.check.method == "finite differences"
    assert gap(spectrum.values, torch.linalg.svdvals(torch.tensor([[2, 0.5], [np.cos(0.5), 0]]))) <= 1e-4


def test_numpy_arithmetic_is_recorded_when_it_also_runs_on_tensors():
    y = normal(5000).double().numpy()
    spectrum = invfold.jacobian_spectrum(lambda y: y**3, y, k=1)
    assert spectrum.check.method == "record"
    assert spectrum.values[0] == pytest.approx(3 * np.abs(y).max() ** 2, rel=1e-4)


def test_astra_projector_inside_a_network():
    astra = pytest.importorskip("astra")
    geometry = astra.create_proj_geom("parallel", 1.0, 12, np.linspace(0.1, 3, 5))
    projector = astra.create_projector("linear", geometry, astra.create_vol_geom(8, 8))
    rays, stored = astra.OpTomo(projector), astra.projector.matrix(projector)
    wrapped = invfold.linear_operator(lambda x: rays.FP(x.reshape(8, 8)).ravel(), lambda y: rays.T @ y)

    def landweber(forward, adjoint):
        net = convnet()
        denoise = lambda x: net(x.reshape(1, 8, 8)).flatten()
        return lambda y: denoise(adjoint(y - forward(denoise(adjoint(y) / 40))) / 40)

    y = wrapped(picture().flatten())
    jacobian = invfold.linearize(landweber(wrapped, wrapped.T), y)
    with precision(torch.float64):
        matrix = torch.tensor(astra.matrix.get(stored).toarray()).double()
        wanted = dense_jacobian(landweber(matrix.mv, matrix.T.mv), y.double())
    assert jacobian.check.method == "record"
    assert max(product_errors(jacobian, wanted, y)) <= 1e-4
    astra.matrix.delete(stored)
    astra.projector.delete(projector)


def test_wrapped_operator_serves_ordinary_autograd():
    matrix = normal(3, 5).double().numpy()
    operator = invfold.linear_operator(lambda x: matrix @ x, lambda y: matrix.T @ y)
    x = normal(5).double().requires_grad_()
    assert torch.autograd.gradcheck(operator, x)
    assert torch.autograd.gradgradcheck(lambda x: operator(x).sin(), x)


@pytest.mark.parametrize(
    "build",
    [
        plain.conjugate_gradients,
        plain.backtracking,
        plain.logs_its_loss,
        plain.numpy_denoiser,
        plain.complex_kspace,
        plain.tiny_units,
        plain.gradient_step,
        library.early_stopping,
    ],
)
def test_attack_reports_what_the_solver_itself_does(build):
    """At 20 dB these take other branches than they did on the record."""
    solver, y = build()
    attack = invfold.attack(solver, y, 20, starts=1, steps=3)
    output, attacked = solver(y), solver(y + attack.delta)
    torch.testing.assert_close(attack.output, attacked, rtol=0, atol=1e-5 * output.abs().max().item())
    assert attack.change == pytest.approx((attacked - output).norm().item(), rel=1e-3, abs=0)
    assert attack.change > invfold.sample(solver, y, 20, count=10).change


def cancelling_branches(gain):
    """Pixel (3, 3) has this gain, through two wide convolutions whose weights are equal in bfloat16."""
    first, one, other, last = (
        filled(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)).requires_grad_(False)
        for inputs, outputs in ((1, 32), (32, 32), (32, 32), (32, 1))
    )
    one.weight.copy_(one.weight.bfloat16())
    other.weight.copy_(1.001 * one.weight)
    pixel = torch.zeros(1, 1, 12, 12)
    pixel[..., 3, 3] = 1
    elsewhere = (1 - pixel) * (1 + torch.linspace(0, 1, 144).view_as(pixel) ** 20)

    def branch(y):
        features = first(pixel * y).relu()
        return pixel * last(other(features) - one(features))

    scale = gain / branch(pixel).norm().item()
    return (lambda y: elsewhere * y + scale * branch(y)), picture(side=12)


@pytest.mark.parametrize("gain", [2.2, 2.5, 3, 5, 10])
def test_a_direction_that_bfloat16_loses_is_found(gain, monkeypatch):
    monkeypatch.setattr("invfold.jacobian.rough.has_fast_bf16", lambda device: True)
    values = invfold.jacobian_spectrum(*cancelling_branches(gain), k=3).values
    assert values[:2].tolist() == pytest.approx([gain, 2], rel=5e-3)


def test_a_black_box_whose_maximum_changes_hands_within_a_step():
    def build():
        net, y = convnet(), picture()
        y[0, 0, 0, :2] = torch.tensor([1, 1 - 2e-5])
        return (lambda y: net(y / y.max().item()) * y.max().item() ** 3), y

    with precision(torch.float64):
        values = torch.linalg.svdvals(dense_jacobian(*build()))[:3]
    assert gap(invfold.jacobian_spectrum(*build(), k=3).values, values) < 1e-2


def test_a_hard_threshold_warns_though_no_random_step_crosses_it():
    with pytest.warns(invfold.StabilityWarning, match="thresholds"):
        invfold.linearize(lambda y: y + nn.functional.hardshrink(y, 2), picture())


@pytest.mark.filterwarnings("error::invfold.StabilityWarning")
def test_normalising_by_a_quantile_is_no_jump():
    assert invfold.linearize(lambda y: y / y.quantile(0.9), picture()).check.notes == ()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_steep_step_that_leaves_torch_through_a_list_is_found(dtype):
    def solver(y):  # Its steep part is gone at the distance where a replay is compared with it.
        offset = 1e3 * (torch.tensor([y[0]]) - 1)
        return y + torch.eye(64)[0] * 0.01 * offset * (-offset.square()).exp()

    spectrum = invfold.jacobian_spectrum(solver, torch.ones(64, dtype=dtype), k=1)
    assert spectrum.values.item() == pytest.approx(11, rel=2e-2)


def test_a_lazy_layer_is_refused_and_left_usable():
    model = nn.Sequential(nn.LazyConv2d(1, 3))
    with pytest.raises(invfold.InvfoldError, match="Call it once first"):
        invfold.linearize(model, picture())
    assert torch.equal(model(picture()), invfold.linearize(model, picture()).output)


def test_a_note_names_the_users_line_and_not_numpys():
    jacobian = invfold.linearize(lambda y: np.fft.fft(y).real, normal(4).double())
    assert "test_awkward_solvers.py" in jacobian.check.notes[0]
