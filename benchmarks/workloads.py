"""Solvers as users write them, made differentiable so that autodiff peers are right on them."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import deepinv as dinv
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from invfold import imaging
from invfold.seeding import seeded


class Workload(NamedTuple):
    solver: Callable[[torch.Tensor], torch.Tensor]
    y: torch.Tensor
    network: nn.Module | None

    def channels_last(self):
        """What a user who knows the trick does by hand. Changes the network."""
        self.network.to(memory_format=torch.channels_last)
        for layer in self.network.modules():
            if isinstance(layer, nn.Conv2d) and layer.in_channels < 4:
                # With one channel both layouts look alike, and torch would pick the slow one.
                layer.register_forward_hook(lambda _, __, x: x.contiguous(memory_format=torch.channels_last))
        return self


def frozen(network, device):
    return network.to(device).eval().requires_grad_(False)


def trained_dncnn():
    """Six layers of 64 channels, trained briefly: random weights give a flat, untypical spectrum."""
    network = dinv.models.DnCNN(1, 1, depth=6, nf=64, pretrained=None)
    cache = Path(tempfile.gettempdir(), "invfold-benchmark-dncnn.safetensors")
    if not cache.exists():
        patches = (
            imaging.deblurring_problem(256).truth.unfold(2, 24, 4).unfold(3, 24, 4).reshape(-1, 1, 24, 24)
        )
        nn.init.zeros_(network.out_conv.weight)
        optimiser = torch.optim.Adam(network.to(memory_format=torch.channels_last).parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=600)
        for _ in range(600):
            clean = patches[torch.randint(len(patches), (8,))]
            optimiser.zero_grad()
            nn.functional.mse_loss(network(clean + 0.04 * torch.randn_like(clean)), clean).backward()
            optimiser.step()
            schedule.step()
        save_file({name: tensor.contiguous() for name, tensor in network.state_dict().items()}, cache)
    network.load_state_dict(load_file(cache))
    return network.to(memory_format=torch.contiguous_format)


def deblurring(network, size, device, **schedule):
    problem = imaging.deblurring_problem(size, frozen(network, device), device=device)
    solver = imaging.hqs_solver(problem.physics, network, problem.noise_std, unfold=True, **schedule)
    return Workload(solver, problem.y, network)


def dncnn(size, device):
    return deblurring(trained_dncnn(), size, device, iterations=8, first_sigma=0.01, prior_weight=0.05)


def demo(size, device):
    return deblurring(imaging.load_drunet("bundled"), size, device)


def drunet(size, device):
    return deblurring(dinv.models.DRUNet(1, 1, pretrained=None), size, device, iterations=8)


def sinogram(size, device):
    physics = imaging.ParallelBeam(size, 30).to(device)
    return physics, physics.measure(imaging.ellipses(1, size, seed=1).to(device))


def unet(size, device):
    physics, y = sinogram(size, device)
    network = frozen(dinv.models.UNet(1, 1, scales=4), device)
    return Workload(lambda y: network(imaging.FBP()(y, physics)), y, network)


def modl(size, device):
    maps = torch.randn(1, 8, 4, 4, dtype=torch.complex64)
    maps = torch.complex(
        *(nn.functional.interpolate(m, size, mode="bicubic") for m in (maps.real, maps.imag))
    )
    columns = torch.arange(size)
    mask = ((columns % 4 == 0) | ((columns - size // 2).abs() < size // 16)).expand(size, size).float()
    physics = dinv.physics.MultiCoilMRI(
        mask=mask, coil_maps=maps / maps.norm(dim=1, keepdim=True), img_size=(size, size), device=device
    )
    network = frozen(dinv.models.DnCNN(2, 2, depth=5, nf=64, pretrained=None), device)
    image = imaging.deblurring_problem(size, device=device).truth
    y = physics.A(torch.cat([image, 0 * image], 1))

    def solver(y):
        """Aggarwal et al. (2019): a denoiser, then a fixed number of conjugate-gradient steps."""
        x = start = physics.A_adjoint(y)
        for _ in range(5):
            target = start + 0.05 * network(x)
            x, residual, direction = torch.zeros_like(x), target, target
            for _ in range(5):
                product, energy = physics.A_adjoint_A(direction) + 0.05 * direction, residual.square().sum()
                step = energy / (direction * product).sum()
                x, residual = x + step * direction, residual - step * product
                direction = residual + residual.square().sum() / energy * direction
        return x

    return Workload(solver, y, network)


def tv(size, device):
    physics, y = sinogram(size, device)
    return Workload(lambda y: imaging.TV(2.5e-3, iterations=200)(y, physics), y, None)


WORKLOADS = {make.__name__: make for make in (dncnn, demo, drunet, unet, modl, tv)}


def build(name, size, device="cpu"):
    with seeded(0):
        return WORKLOADS[name](size, device)
