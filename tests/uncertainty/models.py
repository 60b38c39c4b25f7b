"""Small forward models that several tests share."""

import torch

from invfold import uncertainty_manifold

TIMES = torch.linspace(0, 3, 30, dtype=torch.float64)


def vector(*entries, dtype=torch.float64):
    return torch.tensor(entries, dtype=dtype)


def random(*shape, dtype=torch.float64, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def decay(p):
    """Only the product of a and b shows in the data."""
    return p["a"] * p["b"] * torch.exp(-p["k"] * TIMES)


def decay_manifold(**options):
    return uncertainty_manifold(decay, {"a": 2.0, "b": 3.0, "k": 1.0}, 1, 0.01, **options)


def two_decays(p):
    return p[0] * torch.exp(-p[1] * TIMES) + p[2] * torch.exp(-p[3] * TIMES)


def misfits(forward, x, points):
    return torch.stack([(forward(point) - forward(x)).norm() for point in points])
