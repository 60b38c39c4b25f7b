"""A mask, noise levels, a region and a quantity mean the same to every method. Jumps lead the finding."""

import numpy as np
import pytest
import torch
from torch import nn

import invfold
from tests.jacobian.reference import dense_jacobian, flatten, gap, precision
from tests.jacobian.zoo import plain
from tests.jacobian.zoo.parts import convnet, normal, picture

# So small a perturbation that the dense Jacobian predicts every result.
SNR_DB = 100
MASK = torch.tensor([1, 0, 1, 1, 0, 0])
NOISE = (0.7 * normal(6, 6, seed=4)).exp().double() / 50
REGION = (torch.arange(6)[:, None] < 2) & (torch.arange(6) > 2)
QUESTIONS = {
    "mask": {"mask": MASK},
    "noise_std": {"noise_std": NOISE},
    "region": {"region": REGION},
    "quantity": {"quantity": lambda x: x.square().sum(-1)},
    "together": {"mask": MASK, "noise_std": NOISE, "region": REGION, "quantity": torch.exp},
}


class Question:
    """A question about a small network, with its answer as a dense matrix from noise units to the region."""

    def __init__(self, options):
        with precision(torch.float64):
            self.solver, self.y, self.options = convnet(1, nn.Tanh()), picture(side=6), options
        self.function = lambda y: options.get("quantity", lambda x: x)(self.solver(y)).detach()
        self.output = self.function(self.y)
        per_entry = lambda name, like: flatten(options.get(name, torch.ones(())).expand(like.shape))
        self.measured, self.seen = per_entry("mask", self.y) > 0, per_entry("region", self.output) > 0
        self.noise = per_entry("noise_std", self.y)
        self.matrix = (dense_jacobian(self.function, self.y) * self.noise)[self.seen][:, self.measured]
        self.values = torch.linalg.svdvals(self.matrix)

    def ask(self, method, *arguments, **options):
        return method(self.solver, self.y, *arguments, **self.options, **options)

    def coordinates(self, delta):
        assert not flatten(delta)[~self.measured].any()
        return (flatten(delta) / self.noise)[self.measured]

    def check(self, found):
        """The perturbation obeys the question, and its figures are those of the user's own solver."""
        assert self.coordinates(found.delta).norm().item() == pytest.approx(found.radius)
        assert found.input_snr_db == pytest.approx(SNR_DB)
        attacked = self.function(self.y + found.delta)
        torch.testing.assert_close(found.output, attacked)
        change = flatten(attacked - self.output)[self.seen].norm().item()
        assert found.change == pytest.approx(change)
        assert found.output_snr_db == pytest.approx(20 * np.log10(norm(self.output, self.seen) / change))


def norm(tensor, selected):
    return flatten(tensor)[selected].norm().item()


@pytest.fixture(scope="module", params=QUESTIONS)
def question(request):
    return Question(QUESTIONS[request.param])


def test_spectrum(question):
    spectrum = question.ask(invfold.jacobian_spectrum, k=3, tol=1e-6)
    assert gap(spectrum.values, question.values[:3]) <= 1e-6
    for value, v, u in zip(
        spectrum.values, spectrum.input_directions, spectrum.output_directions, strict=True
    ):
        assert gap(value * flatten(u)[question.seen], question.matrix @ question.coordinates(v)) <= 1e-5
        assert not flatten(u)[~question.seen].any()


def test_manifold(question):
    manifold = question.ask(invfold.instability_manifold, dim=2, snr_db=SNR_DB, grid=3)
    question.check(manifold.worst)
    assert manifold.worst.gain == pytest.approx(question.values[0].item(), rel=1e-3)
    assert manifold.error_bound == pytest.approx(question.values[2].item(), rel=1e-3)
    second = manifold([0, manifold.radius]) - question.output
    assert norm(second, question.seen) / manifold.radius == pytest.approx(question.values[1].item(), rel=1e-3)


def test_sampling(question):
    samples = question.ask(invfold.sample, SNR_DB, count=400)
    question.check(samples)
    # On a sphere, the mean squared gain is the mean of the squared singular values.
    wanted = question.values.square().sum() / question.matrix.shape[1]
    assert (samples.changes / samples.radius).square().mean() == pytest.approx(wanted.item(), rel=0.15)


def test_attack(question):
    attack = question.ask(invfold.attack, SNR_DB, starts=2, steps=4)
    question.check(attack)
    assert attack.gain == pytest.approx(question.values[0].item(), rel=1e-3)


def test_audit(question):
    audit = question.ask(invfold.audit, SNR_DB, k=3, count=4, starts=1, steps=2, grid=3)
    [level] = audit.levels
    for found in (level.samples, level.manifold.worst, level.attack):
        question.check(found)
    assert gap(audit.spectrum.values, question.values[:3]) <= 1e-3
    assert level.linear_snr_db == pytest.approx(level.attack.output_snr_db, abs=0.01)
    assert not audit.jumps


def test_snr_is_in_units_of_the_noise():
    y, noise = picture(side=6), NOISE.float()
    samples = invfold.sample(torch.sin, y, 40, count=1, noise_std=noise)
    assert (y / noise).norm() / (samples.delta / noise).norm() == pytest.approx(100, rel=1e-4)


def test_mask_and_noise_cover_both_parts_of_complex_kspace():
    with precision(torch.float64):
        solver, y = plain.complex_kspace()
        lines, noise = y[0, 0] != 0, torch.tensor([1.0, 3.0])[:, None, None]
        weights = flatten((lines * noise * (1 + 1j)).expand(y.shape))
        wanted = torch.linalg.svdvals(dense_jacobian(solver, y) * weights)[:3]
    spectrum = invfold.jacobian_spectrum(solver, y, k=3, tol=1e-6, mask=lines.numpy(), noise_std=noise)
    assert gap(spectrum.values, wanted) <= 1e-6
    assert not spectrum.input_directions[..., ~lines].any()


def test_each_of_several_tensors_has_its_own_mask():
    y, mask = {"scan": normal(3), "map": normal(3, seed=1)}, {"scan": torch.tensor([1, 1, 0]), "map": 0}
    solver = lambda y: torch.tensor([1.0, 2, 3]) * y["scan"] + 100 * y["map"]
    assert invfold.jacobian_spectrum(solver, y, mask=mask).values.tolist() == pytest.approx([2, 1])


def test_black_box_takes_the_same_questions():
    question = Question(QUESTIONS["together"])
    solver = lambda y: question.solver(torch.tensor(y.tolist(), dtype=y.dtype))
    spectrum = invfold.jacobian_spectrum(solver, question.y, k=3, **question.options)
    assert spectrum.check.method == "finite differences"
    assert gap(spectrum.values, question.values[:3]) <= 1e-4


def test_one_number_as_the_quantity():
    """The mean of n entries of 3 y has a gradient of norm 3 / sqrt(n)."""
    lesion = lambda x: x[..., 2:4, 2:4].mean()
    audit = invfold.audit(lambda y: 3 * y, picture(), 50, quantity=lesion, count=4, starts=1)
    assert audit.spectrum.values.tolist() == pytest.approx([1.5])
    assert audit.levels[0].attack.gain == pytest.approx(1.5, rel=1e-3)


def hard_threshold(y):
    spectrum = torch.fft.fft2(y, norm="ortho")
    return torch.fft.ifft2(spectrum * (spectrum.abs() > 0.05), norm="ortho").real


JUMPING = {
    "hard_threshold": hard_threshold,
    "eight_bits": lambda y: (255 * y).round() / 255,
    "integer_output": lambda y: (255 * y).to(torch.uint8),
    "segmentation": lambda y: torch.cat([y, 0.5 - y], 1).argmax(1),
    "quantised_branch": lambda y: y + 5 * torch.fake_quantize_per_tensor_affine(y, 1 / 255, 0, 0, 255),
}


@pytest.mark.filterwarnings("ignore::invfold.StabilityWarning")
@pytest.mark.parametrize("name", JUMPING)
def test_audit_of_a_solver_that_jumps_leads_with_that(name):
    audit = invfold.audit(JUMPING[name], picture(side=16), 50, k=1, starts=2, steps=4, grid=3)
    assert audit.jumps
    assert audit.finding.startswith("The solver jumps")


def test_quantiser_outside_torch_is_refused_and_can_be_sampled():
    solver, y = lambda y: np.round(y.numpy(), 2), picture(side=16)
    with pytest.raises(invfold.DerivativeError, match="use sample"):
        invfold.audit(solver, y)
    assert invfold.sample(solver, y, 50, count=20).gain > 1.5


@pytest.mark.parametrize(
    "method", [invfold.linearize, invfold.jacobian_spectrum, invfold.instability_manifold]
)
def test_jacobian_of_a_quantiser_comes_with_a_warning(method):
    with pytest.warns(invfold.StabilityWarning, match="jumps"):
        method(JUMPING["eight_bits"], picture(side=16))


@pytest.mark.filterwarnings("error::invfold.StabilityWarning")
@pytest.mark.parametrize("solver", [convnet(), lambda y: nn.functional.softshrink(y, 0.25), torch.zeros_like])
def test_continuous_solver_is_not_said_to_jump(solver):
    assert not invfold.audit(solver, picture(), k=1, count=20, starts=2, steps=4, grid=3).jumps
