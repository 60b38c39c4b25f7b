"""Two cheap solvers for small CT slices, in a file that workers can import."""

import torch

from invfold.imaging import FBP, ParallelBeam

FILE = __file__
PHYSICS = ParallelBeam(size=16, angles=8)


def fbp(y):
    return FBP()(y, PHYSICS)


def langevin(y):
    """It draws noise, so its results repeat only if every item keeps its seed."""
    x = fbp(y)
    for _ in range(2):
        x = (x - PHYSICS.A_adjoint(PHYSICS.A(x) - y) + 0.01 * torch.randn_like(x)).clamp(min=0)
    return x
