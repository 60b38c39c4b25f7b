"""Solvers in plain torch and NumPy, by the kind of trouble that they give automatic differentiation."""

import copy
import io
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy.ndimage
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import invfold
from tests.jacobian.zoo.parts import Zoo, complex_normal, convnet, filled, normal, picture, smear

ZOO = Zoo()
DIFFERENCES = {"method": "finite differences", "single": 1e-2, "double": 1e-4}


def blur(x):
    return F.conv2d(x, smear(), padding=1)


def unblur(x):
    return F.conv_transpose2d(x, smear(), padding=1)


def unrolled(denoise, y, iterations=3):
    x = unblur(y)
    for _ in range(iterations):
        x = x - unblur(blur(x) - y)
        x = x - 0.3 * denoise(x)
    return x


def objective(x, y):
    edges = x.diff(dim=-1)[..., 1:, :] ** 2 + x.diff(dim=-2)[..., 1:] ** 2
    return (blur(x) - y).square().sum() + 0.05 * (edges + 0.01).sqrt().sum()


# Hidden graphs


@ZOO.add
def under_no_grad():
    net = convnet()
    return torch.no_grad()(lambda y: unrolled(net, y)), picture()


@ZOO.add
def under_inference_mode():
    net = convnet(1, nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout())
    return torch.inference_mode()(lambda y: unrolled(net, y)), picture()


@ZOO.add
def built_under_inference_mode():
    with torch.inference_mode():
        net, y = convnet(1, nn.GroupNorm(2, 4), nn.PReLU()), picture()
    return torch.inference_mode()(lambda y: unrolled(net, y)), y


@ZOO.add
def detached_denoiser():
    net = convnet()
    return (lambda y: unrolled(lambda x: net(x.detach()) + net(x.data.flip(-1)), y)), picture()


@ZOO.add
def copied_and_rewrapped():
    net = convnet()
    rewrap = lambda x: net(nn.Parameter(copy.deepcopy(x.detach())))
    return (lambda y: unrolled(rewrap, y)), picture()


@ZOO.add
def assigned_data():
    holder, net = nn.Parameter(torch.zeros(1, 1, 8, 8)), convnet()

    def solver(y):
        holder.data = y.data
        holder.data.mul_(2)
        return net(holder)

    return solver, picture()


@ZOO.add
def lying_backward():
    class Shrink(torch.autograd.Function):
        forward = staticmethod(lambda _, x: F.softshrink(3 * x, 0.7))
        backward = staticmethod(lambda _, gradient: 0.1 * gradient)

    return (lambda y: unrolled(Shrink.apply, y)), picture()


@ZOO.add
def checkpointed():
    net = convnet(1, nn.Tanh())

    @torch.enable_grad()
    def gradient(x):
        x = x.detach().requires_grad_()
        inner = checkpoint(net, x, use_reentrant=True)
        checkpoint(net, inner, use_reentrant=False).square().sum().backward()
        return x.grad

    return (lambda y: unrolled(gradient, y, 1)), picture()


def energy_gradient(*layers):
    net = convnet(1, *layers)

    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(net(x).square().sum() / 2, x)[0]

    return (lambda y: unrolled(gradient, y, 2)), picture()


@ZOO.add
def gradient_step():
    return energy_gradient(nn.Softplus())


@ZOO.add
def gradient_step_through_pooling():
    return energy_gradient(nn.MaxPool2d(2), nn.GroupNorm(2, 4), nn.SiLU(), nn.Upsample(8, mode="bilinear"))


@ZOO.add
def gradient_step_through_batch_norm():
    return energy_gradient(nn.BatchNorm2d(4), nn.GELU(), nn.InstanceNorm2d(4), nn.LayerNorm(8), nn.Mish())


class SelfAttention(nn.Module):
    def forward(self, x):
        tokens = x.flatten(2).mT[:, None].contiguous()
        return F.scaled_dot_product_attention(tokens, tokens, tokens)[:, 0].mT.reshape(x.shape)


@ZOO.add
def gradient_step_through_attention():
    return energy_gradient(SelfAttention())


def descent(make_optimizer, steps):
    def solver(y):
        x = y.clone().detach().requires_grad_()
        optimizer = make_optimizer([x])

        def closure():
            optimizer.zero_grad()
            loss = objective(x, y)
            loss.backward()
            return loss

        for _ in range(steps):
            optimizer.step(closure)
        return x.detach()

    return solver, picture(side=6)


@ZOO.add
def adam():
    return descent(lambda x: torch.optim.Adam(x, 0.02, eps=1e-2), 4)


@ZOO.add
def adam_foreach():
    return descent(lambda x: torch.optim.AdamW(x, 0.02, eps=1e-2, amsgrad=True, foreach=True), 3)


@ZOO.add(**DIFFERENCES)
def adam_fused():
    return descent(lambda x: torch.optim.Adam(x, 0.02, eps=1e-2, fused=True), 3)


@ZOO.add
def heavy_ball():
    return descent(lambda x: torch.optim.SGD(x, 0.1, momentum=0.8, nesterov=True), 4)


@ZOO.add(**DIFFERENCES)
def lbfgs():
    """It keeps its step lengths as Python numbers."""
    return descent(lambda x: torch.optim.LBFGS(x, max_iter=4), 1)


@ZOO.add(stateful=True)
def fitted_network():
    """A deep image prior: the weights depend on y, and stay changed after the call."""
    net, code = convnet(1, nn.Tanh()), normal(1, 1, 6, 6)
    optimizer = torch.optim.SGD(net.parameters(), 0.005, momentum=0.5)

    def solver(y):
        for _ in range(3):
            optimizer.zero_grad()
            objective(net(code), y).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 5.0)
            optimizer.step()
        return net(code)

    return solver, picture(side=6)


@ZOO.add
def overwrites_its_input():
    def solver(y):
        for row in range(1, 8):
            y[..., row, :].lerp_(y[..., row - 1, :].tanh(), 0.4)
        return y.clamp_(min=0.27)

    return solver, picture()


@ZOO.add
def conjugate_gradients():
    def solver(y):
        x, residual = torch.zeros_like(y), unblur(y)
        direction, size = residual.clone(), residual.square().sum()
        while size > 1e-3:
            image = unblur(blur(direction)) + 0.1 * direction
            step = size / (direction * image).sum()
            x += step * direction
            residual -= step * image
            size, before = residual.square().sum(), size
            direction.mul_(size / before).add_(residual)
        return x

    return solver, picture()


@ZOO.add
def logs_its_loss():
    history, net = [], convnet()

    def denoise(x):
        history.append((x.norm().item(), f"{x.mean():.3f}", x.detach().numpy().std()))
        return net(x)

    return (lambda y: unrolled(denoise, y)), picture()


@ZOO.add
def backtracking():
    def solver(y):
        x, step = y, 8.0
        for _ in range(3):
            misfit = lambda x: (blur(x).tanh() - y).square().sum().item()
            gradient = unblur(blur(x).tanh() - y)
            while misfit(x - step * gradient) > misfit(x):
                step /= 2
            x = x - step * gradient
        return x

    return solver, picture()


@ZOO.add
def scripted():
    stream = io.BytesIO()
    torch.jit.save(torch.jit.script(convnet(1, nn.BatchNorm2d(4), nn.GELU())), stream)
    net = torch.jit.load(io.BytesIO(stream.getvalue()))
    return (lambda y: unrolled(net, y)), picture()


@ZOO.add
def traced_and_frozen():
    return torch.jit.freeze(torch.jit.trace(convnet(1, nn.BatchNorm2d(4), nn.ReLU()), picture())), picture()


@ZOO.add(slow=True)
def compiled():
    return torch.compile(convnet(), backend="aot_eager"), picture()


@ZOO.add(slow=True)
def exported():
    return torch.export.export(convnet(), (picture(),)).module(), picture()


# Layers


def recurrent(kind):
    net = filled(kind(8, 4, bidirectional=True, batch_first=True))
    return torch.no_grad()(lambda y: net(y[0])[0]), picture()


@ZOO.add
def lstm():
    return recurrent(nn.LSTM)


@ZOO.add
def gru():
    return recurrent(nn.GRU)


@ZOO.add
def transformer():
    """In eval mode and without a graph, torch runs each layer as one fused operation."""
    net = filled(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))
    return torch.no_grad()(lambda y: net(y[0])), picture()


@ZOO.add
def multi_head_attention():
    net = filled(nn.MultiheadAttention(8, 2, batch_first=True))
    return (lambda y: net(y, y, y)[0]), picture()[0]


@ZOO.add
def channels_last():
    net = convnet(3).to(memory_format=torch.channels_last)
    return (lambda y: net(y).permute(0, 2, 3, 1).view(-1, 3)), picture(3, 4)


# Values that leave torch


@ZOO.add
def wrapped_numpy_operator():
    kernel, net = smear().numpy(), convnet()
    forward = invfold.linear_operator(
        lambda x: scipy.ndimage.convolve(x, kernel, mode="wrap"),
        lambda y: scipy.ndimage.correlate(y, kernel, mode="wrap"),
    )
    return (lambda y: net(forward.T(forward(net(forward.T(y))) - y))), picture()


@ZOO.add
def wrapped_complex_operator():
    matrix = complex_normal(5, 9).numpy()
    forward = invfold.linear_operator(lambda x: matrix @ x, lambda y: matrix.conj().T @ y)
    return (lambda y: forward.T(forward(forward.T(y).abs()) - y)), complex_normal(5, seed=3)


@ZOO.add(**DIFFERENCES)
def numpy_solver():
    return (lambda y: np.tanh(2 * y - scipy.ndimage.gaussian_filter(y, 1.0))), picture()[0, 0].numpy()


@ZOO.add(**DIFFERENCES)
def numpy_denoiser():
    denoise = lambda x: torch.from_numpy(scipy.ndimage.uniform_filter(x.detach().numpy(), 3)).tanh()
    return (lambda y: unrolled(denoise, y)), picture()


@ZOO.add
def non_local_means():
    def solver(y):
        patches = F.unfold(y, 3, padding=1)[0].T  # Past 25 rows, cdist takes another route.
        return (-torch.cdist(patches, patches).square() / 0.3).softmax(1) @ y.flatten()

    return solver, picture()


@ZOO.add
def matching_pursuit():
    matrix = normal(20, 40)

    def solver(y):
        chosen, residual = [], y
        for _ in range(4):
            chosen.append(int((residual @ matrix).abs().argmax()))
            weights = torch.linalg.lstsq(matrix[:, chosen], y[:, None]).solution[:, 0]
            residual = y - matrix[:, chosen] @ weights
        x = torch.zeros(40)
        x[chosen] = weights
        return x

    return solver, normal(20, seed=1)


@ZOO.add(**DIFFERENCES)
def normalised_by_item():
    net = convnet()
    return (lambda y: net(y / y.max().item()) * float(y.max())), picture()


@ZOO.add(**DIFFERENCES)
def changed_through_numpy():
    def solver(y):
        x = blur(y).detach()
        x.numpy()[..., 2:4, :] *= 3
        return x

    return solver, picture()


@ZOO.add(**DIFFERENCES)
def in_a_thread():
    net = convnet()

    def solver(y):
        with ThreadPoolExecutor(1) as pool:
            return y + pool.submit(net, y).result()

    return solver, picture()


# Randomness and state


def langevin(draw):
    net = convnet()
    return (lambda y: unrolled(lambda x: net(x + 0.1 * draw(x.shape).to(x)), y)), picture()


@ZOO.add(noisy=True)
def torch_noise():
    return langevin(lambda shape: torch.randn(shape, dtype=torch.float32))


@ZOO.add(noisy=True)
def numpy_and_python_noise():
    return langevin(lambda shape: torch.tensor(random.random() * np.random.randn(*shape)))


@ZOO.add(stateful=True)
def own_generators():
    ours, theirs = torch.Generator().manual_seed(5), np.random.default_rng(5)
    draw = lambda shape: torch.rand(shape, generator=ours, dtype=torch.float32) * theirs.normal()
    return langevin(draw)


@ZOO.add(noisy=True, single=None)
def noise_centred_on_the_iterate():
    net = convnet()
    return (lambda y: unrolled(lambda x: net(torch.normal(x, 0.05 * x.abs())), y)), picture()


@ZOO.add(noisy=True)
def dropout():
    return convnet(1, nn.Dropout(0.3), nn.ReLU(), nn.Dropout2d(0.2)).train(), picture()


@ZOO.add
def batch_norm_in_train_mode():
    return convnet(1, nn.BatchNorm2d(4), nn.ReLU()).train(), picture()


@ZOO.add(stateful=True)
def spectral_norm_in_train_mode():
    with torch.random.fork_rng():
        layer = nn.utils.spectral_norm(filled(nn.Conv2d(4, 4, 3, padding=1)))
    layer.weight_u.copy_(normal(4))
    return convnet(1, layer, nn.ReLU()).train(), picture()


@ZOO.add(stateful=True)
def warm_start():
    class Solver:
        def __init__(self):
            self.x, self.calls, self.net = torch.zeros(1, 1, 8, 8), 0, convnet()

        def __call__(self, y):
            self.calls += 1
            self.x += self.net(y - blur(self.x)) / self.calls
            return self.x

    return Solver(), picture()


# Real measurements


def coil_problem():
    maps, lines, net = complex_normal(2, 4, 4), torch.tensor([1.0, 1, 0, 1]), convnet(2)

    def solver(kspace):
        x = (maps.conj() * torch.fft.ifft2(lines * kspace, norm="ortho")).sum(0)
        x = x + torch.complex(*net(torch.stack([x.real, x.imag])))
        return (maps * x).abs().square().sum(0).sqrt()

    return solver, lines * torch.fft.fft2(maps * picture(side=4)[0], norm="ortho")


@ZOO.add
def complex_kspace():
    return coil_problem()


def rescaled(scale):
    solver, y = coil_problem()
    return (lambda y: solver(y / y.abs().max()) * y.abs().max()), y * scale


@ZOO.add
def tiny_units():
    return rescaled(1e-10)


@ZOO.add
def large_units():
    return rescaled(1e4)


@ZOO.add
def tiny_in_large_out():
    net = convnet()
    return (lambda y: 1e4 * net(y * 1e10)), 1e-10 * picture()


@ZOO.add
def photon_counts():
    net = convnet()
    return (lambda counts: net(-(counts / 1e4).log())), 1e4 * (-6 * picture()).exp()


@ZOO.add
def large_offset():
    net = convnet()
    return (lambda y: net(y - 1000) + 1000), 1000 + picture()


@ZOO.add
def zero_measurement():
    return convnet(1, nn.Tanh()), torch.zeros(1, 1, 6, 6)


@ZOO.add
def several_in_and_out():
    net = convnet()

    def solver(y):
        x = net(y["image"]) * y["extra"][0].abs().sum()
        return x, {"phase": y["extra"][0] * x.mean() * y["extra"][1]}

    return solver, {"image": picture(side=4), "extra": (complex_normal(3), torch.tensor(2.0))}


@ZOO.add
def signal():
    layers = nn.Conv1d(1, 4, 5, 2, 2), nn.LeakyReLU(), nn.ConvTranspose1d(4, 1, 4, 2, 1)
    net = filled(nn.Sequential(*layers))
    return (lambda y: y + net(y[None])[0]), normal(32)


@ZOO.add
def volume():
    layers = nn.Conv3d(1, 3, 3, 1, 1), nn.InstanceNorm3d(3), nn.ReLU(), nn.ConvTranspose3d(3, 1, 2, 2)
    return filled(nn.Sequential(*layers)), normal(1, 1, 3, 4, 4)


@ZOO.add
def strided_measurement():
    return convnet(), picture(side=12).mT[..., ::2, 1:9]
