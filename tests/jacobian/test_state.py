"""invfold leaves no trace on the solver or on torch, and does not depend on the modes it is called in."""

import copy
import random
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

import invfold
from tests.jacobian.reference import flatten, precision, reseed
from tests.jacobian.zoo import library, plain
from tests.jacobian.zoo.parts import convnet, normal, picture

pytestmark = pytest.mark.filterwarnings("ignore::invfold.StabilityWarning")

METHODS = {
    "linearize": lambda solver, y: invfold.linearize(solver, y).vjp(y),
    "spectrum": lambda solver, y: invfold.jacobian_spectrum(solver, y, k=2).values,
    "manifold": lambda solver, y: invfold.instability_manifold(solver, y, grid=3)([1e-3, 0]),
    "sample": lambda solver, y: invfold.sample(solver, y, count=4).output,
    "attack": lambda solver, y: invfold.attack(solver, y, starts=1, steps=2).output,
    "audit": lambda solver, y: quick_audit(solver, y).levels[0].attack.output,
}


def quick_audit(solver, y, **options):
    return invfold.audit(solver, y, 50, k=1, count=4, starts=1, steps=2, grid=3, **options)


class Restless(nn.Module):
    """Changes all that a solver can: weights, buffers, gradients, mode, attributes and its input."""

    def __init__(self):
        super().__init__()
        self.net = convnet(1, nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Tanh()).train()
        self.net[0].weight.grad = normal(4, 1, 3, 3)
        self.register_buffer("start", torch.zeros(1, 1, 8, 8))
        self.calls, self.history, self.table = 0, [], np.ones(3)
        self.generator = torch.Generator().manual_seed(3)

    def forward(self, y):
        self.calls += 1
        self.table *= 1.1
        noise = torch.rand(1, generator=self.generator) + np.random.rand() + random.random()
        x = self.net(y.mul_(self.table[0]) + self.start) * self.calls + noise
        x.sum().backward()
        self.net[0].bias.data.add_(0.1)
        self.net[-1].requires_grad_(False)
        self.start.copy_(x.detach())
        self.history.append(x)
        self.last = x
        self.eval()
        return x


def model_state(model):
    tensors = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    weights = [(p.requires_grad, p.data_ptr(), p.grad is None or p.grad.tolist()) for p in model.parameters()]
    modes = [module.training for module in model.modules()]
    attributes = sorted(vars(model)), model.calls, len(model.history), model.table.tolist()
    return tensors, weights, modes, attributes, model.generator.get_state().tolist()


def global_state():
    generators = torch.get_rng_state().tolist(), repr(np.random.get_state()), random.getstate()
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
    settings = torch.get_default_dtype(), torch.get_num_threads(), torch.get_float32_matmul_precision()
    backends = torch.backends.mkldnn.enabled, torch.backends.mha.get_fastpath_enabled()
    kernels = torch.backends.cuda.flash_sdp_enabled(), torch.are_deterministic_algorithms_enabled()
    return generators, modes, settings, backends, kernels


@pytest.mark.parametrize("method", METHODS)
def test_everything_is_left_as_it_was(method):
    model, y = Restless(), picture().requires_grad_()
    before = model_state(model), global_state()
    METHODS[method](model, y)
    assert (model_state(model), global_state()) == before
    assert torch.equal(y, picture()) and y.grad is None and y.requires_grad


def test_everything_is_left_as_it_was_after_an_interrupt():
    model = Restless()

    def interrupted(y):
        model(y)
        raise KeyboardInterrupt

    before = model_state(model), global_state()
    with pytest.raises(KeyboardInterrupt):
        invfold.linearize(interrupted, picture())
    assert (model_state(model), global_state()) == before


def test_every_call_starts_from_the_same_state_and_noise():
    model = Restless()
    twin = copy.deepcopy(model)
    audit = quick_audit(model, picture(), seed=4)
    reseed(4)
    attack = audit.levels[0].attack
    torch.testing.assert_close(attack.output, twin(picture() + attack.delta))
    notes = " ".join(audit.notes)
    assert all(words in notes for words in ("held fixed (seed 4)", "keeps state", "train mode"))


def test_solver_that_was_used_before_continues_from_its_warm_start():
    (solver, y), (twin, _) = library.tv_denoiser(), library.tv_denoiser()
    cold = solver(y)
    twin(y)
    output, warm = invfold.linearize(solver, y).output, twin(y)
    assert not torch.allclose(cold, warm)
    assert torch.equal(output, warm) and torch.equal(solver(y), warm)


def test_graph_that_the_user_holds_still_runs_backward():
    net = convnet(1, nn.BatchNorm2d(4)).train()
    loss = net(picture()).square().sum()
    invfold.linearize(net, picture())
    loss.backward()
    assert net[0].weight.grad.any()


def test_jacobian_outlives_changes_to_the_model_and_to_y():
    net, y, v = convnet(), picture(), normal(1, 1, 8, 8)
    wanted = torch.func.vjp(net, y)[1](v)[0].detach()
    jacobian = invfold.linearize(net, y)
    for tensor in (y, *net.parameters()):
        tensor.data.mul_(-2)
    torch.testing.assert_close(jacobian.vjp(v), wanted)


@pytest.mark.parametrize("build", [plain.under_no_grad, plain.lstm, library.hqs, library.unet_after_adjoint])
def test_plain_solver_gets_no_notes(build):
    assert invfold.linearize(*build()).check.notes == ()


@pytest.mark.parametrize("build", [plain.batch_norm_in_train_mode, plain.dropout, library.unet_in_train_mode])
def test_train_mode_is_reported(build):
    assert any("train mode" in note for note in invfold.sample(*build(), count=2).notes)


def test_seed_chooses_the_solvers_noise():
    solver, y = plain.torch_noise()
    first, again, other = (invfold.linearize(solver, y, seed=seed).output for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.allclose(first, other)


@pytest.mark.parametrize("method", ["spectrum", "sample"])
def test_noise_out_of_reach_is_refused(method):
    solver = lambda y: y + 0.1 * torch.from_numpy(np.random.default_rng().random(y.shape)).float()
    with pytest.raises(invfold.InvfoldError, match=r"different results.*Seed its generator"):
        METHODS[method](solver, picture())


@contextmanager
def anomaly_detection():
    with torch.autograd.set_detect_anomaly(True):
        yield


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, anomaly_detection, lambda: precision(torch.float64)]
)
def test_callers_mode_does_not_change_the_result(mode, method):
    net, y = convnet(1, nn.Softplus()), picture()

    def solver(y):
        return y - torch.autograd.grad(net(y.requires_grad_()).square().sum(), y)[0]

    wanted = METHODS[method](solver, y)
    with mode():
        before = global_state()
        got = METHODS[method](solver, y.clone())
        assert global_state() == before
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("method", METHODS)
def test_call_under_autocast_gives_about_the_same(method):
    net = convnet(1, nn.Tanh())
    solver, y = (lambda y: net(y).float()), picture()
    wanted = flatten(METHODS[method](solver, y))
    with torch.autocast("cpu", torch.bfloat16):
        before = global_state()
        got = flatten(METHODS[method](solver, y))
        assert global_state() == before
    assert (got - wanted).norm() <= 0.05 * wanted.norm()
