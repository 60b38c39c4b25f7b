"""Small problems, and projectors trained on them once for all tests."""

from functools import cache

import torch
from torch import nn

from invfold import train_projector
from invfold.imaging.phantoms import ellipses
from invfold.projection.toys import TOYS
from invfold.seeding import seeded

DISC = TOYS["disc"]


def noisy(images):
    return images + 0.1 * torch.randn_like(images)


def noisy_phantoms(count, size=32, seed=1):
    truth = ellipses(count, size, seed)
    with seeded(seed):
        return truth, noisy(truth)


def gain_db(projector, truth, estimates):
    return float(20 * ((estimates - truth).norm() / (projector(estimates) - truth).norm()).log10())


def own_critic(length=2):
    with seeded(0):
        return nn.Sequential(nn.Linear(length, 32), nn.Softplus(4), nn.Linear(32, 1))


@cache
def image_projector():
    return train_projector(ellipses(64, 32), estimate=noisy, steps=120, stages=2)


@cache
def vector_projector():
    return train_projector(*DISC.sets(500, 0), steps=300, stages=3)
