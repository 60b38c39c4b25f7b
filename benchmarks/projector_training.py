"""Time to the same PSNR, against a plain whole-image critic:  python benchmarks/projector_training.py

All train unpaired, on ellipses and on TV reconstructions at the paper's weight. Two plain critics follow the
paper's three steps, with a gradient penalty, and each is credited with its best stage on the held-out images.
invfold then trains from scratch with growing budgets until it does as well, and gains at least 0.2 dB.
If no plain critic gains that much, the ratio is a lower bound.
"""

import time
import warnings

import torch
from torch import nn

import invfold
from invfold.imaging import TV, ParallelBeam, ellipses

PEER_SECONDS = 60
LEAST_GAIN = 0.2  # dB. Clamping the images to [0, 1], with no training, gains 0.02.


def psnr(images, truth):
    return float(-10 * (images - truth).square().mean((1, 2, 3)).log10().mean())


def slopes(critic, images, create_graph=False):
    images = images.detach().requires_grad_()
    return torch.autograd.grad(critic(images).sum(), images, create_graph=create_graph)[0]


def strided_critic():
    return nn.Sequential(
        nn.Conv2d(1, 16, 4, 2), nn.LeakyReLU(0.2), nn.Conv2d(16, 32, 4, 2), nn.LeakyReLU(0.2),
        nn.Conv2d(32, 1, 4, 2), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(196, 1),
    )  # fmt: skip


class SmoothCritic(nn.Module):
    """A sum of local energies of the amplified image: the best of the other plain critics that were tried."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3), nn.SiLU(), nn.Conv2d(16, 16, 4, 2), nn.SiLU(), nn.Conv2d(16, 1, 1)
        )
        edges = self.layers[0].weight.data
        edges -= edges.mean((1, 2, 3), keepdim=True)

    def forward(self, images):
        return self.layers(100 * (images - 0.5)).sum((1, 2, 3)) / 1280


def plain_training(clean, estimates, unseen, critic, batch, steps=150):
    """Yield the training time so far and the held-out images, after each stage."""
    critic.to(memory_format=torch.channels_last)
    optimiser = torch.optim.Adam(critic.parameters(), 1e-3, betas=(0.5, 0.9))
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
    stages = []
    for name, critic, batch in (("strided", strided_critic(), 8), ("smooth", SmoothCritic(), 2)):
        run = [
            (gain(images), spent) for spent, images in plain_training(clean, estimates, unseen, critic, batch)
        ]
        print("Plain {} critic: {:+.2f} dB at best, after {:.1f} s".format(name, *max(run)), end="; ")
        print("{:+.2f} dB after {:.1f} s".format(*run[-1]), flush=True)
        stages += run
    goal = max(max(stages)[0], LEAST_GAIN)
    peer = min((spent for reached, spent in stages if reached >= goal), default=None)

    warnings.filterwarnings("ignore", "This projector changes nothing")
    for seconds in (1, 2, 4, 8, 16):
        began = time.perf_counter()
        projector = invfold.train_projector(clean, estimates, minutes=seconds / 60, progress=False)
        mine, reached = time.perf_counter() - began, gain(projector(unseen))
        print(f"invfold: {reached:+.2f} dB after {mine:.1f} s", flush=True)
        if reached >= goal:
            ratio = f"{peer / mine:.1f}x" if peer else f"over {PEER_SECONDS / mine:.0f}x"
            print(f"Time to {goal:+.2f} dB: {ratio} (target 5x)")
            return
    print(f"invfold did not reach {goal:+.2f} dB (target 5x)")


if __name__ == "__main__":
    main()
