"""Time to the same PSNR, against a plain whole-image critic:  python benchmarks/projector_training.py

Both train unpaired, on ellipses and on TV reconstructions at the paper's weight, where the plain critic does
best. It follows the paper's three steps for 100 s, and is credited with its best stage on the held-out images.
invfold then trains from scratch with growing budgets until it does as well.
"""

import time
import warnings

import torch
from torch import nn

import invfold
from invfold.imaging import TV, ParallelBeam, ellipses

PEER_SECONDS = 100


def psnr(images, truth):
    return float(-10 * (images - truth).square().mean((1, 2, 3)).log10().mean())


def slopes(critic, images, create_graph=False):
    images = images.detach().requires_grad_()
    return torch.autograd.grad(critic(images).sum(), images, create_graph=create_graph)[0]


def plain_critic():
    return nn.Sequential(
        nn.Conv2d(1, 16, 4, 2), nn.LeakyReLU(0.2), nn.Conv2d(16, 32, 4, 2), nn.LeakyReLU(0.2),
        nn.Conv2d(32, 1, 4, 2), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(196, 1),
    )  # fmt: skip


def plain_training(clean, estimates, unseen, critic, rate=1e-3, steps=100, batch=8):
    """Yield the training time so far and the held-out images, after each stage."""
    optimiser = torch.optim.Adam(critic.parameters(), rate, betas=(0.5, 0.9))
    current, moved, spent, k = estimates, unseen, 0.0, 0
    while spent < PEER_SECONDS:
        began, k = time.perf_counter(), k + 1
        for _ in range(steps):
            x, u = (each[torch.randint(len(each), (batch,))] for each in (clean, current))
            mixed = torch.lerp(x, u, torch.rand(batch, 1, 1, 1))
            steep = (slopes(critic, mixed, True).flatten(1).norm(dim=1) - 1).relu().square().mean()
            low = critic(x)
            optimiser.zero_grad()
            (low.mean() - critic(u).mean() + 20 * steep + 0.1 * low.square().mean()).backward()
            optimiser.step()
        with torch.no_grad():
            size = 0.5 * (critic(current).mean() - critic(clean).mean()).relu()
        current = torch.lerp(current - size * slopes(critic, current), estimates, 0.1 / k).clamp(0, 1)
        spent += time.perf_counter() - began
        moved = torch.lerp(moved - size * slopes(critic, moved), unseen, 0.1 / k).clamp(0, 1)
        yield spent, moved


def problem():
    physics, clean, hidden = ParallelBeam(128, 30), ellipses(256, seed=201), ellipses(288, seed=202)
    solved = torch.cat([TV(1e-3)(y, physics) for y in physics.measure(hidden).split(32)])
    return clean, solved[32:], solved[:32], hidden[:32]


def main():
    torch.manual_seed(0)
    clean, estimates, unseen, truth = problem()
    gain = lambda images: psnr(images, truth) - psnr(unseen, truth)
    stages = plain_training(clean, estimates, unseen, plain_critic())
    best, peer = max((gain(images), spent) for spent, images in stages)
    print(f"Plain critic: {best:+.2f} dB at best, after {peer:.1f} s", flush=True)
    warnings.filterwarnings("ignore", "This projector changes nothing")
    for seconds in (2, 3, 4, 6, 9, 14):
        began = time.perf_counter()
        projector = invfold.train_projector(clean, estimates, minutes=seconds / 60, progress=False)
        mine, reached = time.perf_counter() - began, gain(projector(unseen))
        print(f"invfold: {reached:+.2f} dB after {mine:.1f} s", flush=True)
        if reached >= best:
            print(f"Time to {best:+.2f} dB: {peer / mine:.1f}x (target 5x)")
            return
    print("invfold did not reach the plain critic's PSNR (target 5x)")


if __name__ == "__main__":
    main()
