"""What the zoo's solvers are built from. The same numbers come out in either default precision."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from tests.jacobian.reference import dense_jacobian, precision, reseed


@dataclass(frozen=True)
class Case:
    """A solver as a user might write it.

    Attributes:
        build: Returns a new (solver, y) in torch's default precision.
        method: The route that invfold should take.
        stateful: The reference must build the solver anew for each call.
        noisy: The reference must reseed before each call.
        single: The relative error allowed in float32, or None if that is another solver altogether.
        double: The same in float64.
        step: The reference's step.
        slow: Left to the long run.
    """

    build: Callable
    method: str = "record"
    stateful: bool = False
    noisy: bool = False
    single: float | None = 2e-3
    double: float = 1e-5
    step: float = 1e-7
    slow: bool = False

    def reference(self):
        with precision(torch.float64):
            shared, y = self.build()

            def call(y):
                solver = self.build()[0] if self.stateful else shared
                if self.noisy:
                    reseed(0)
                return solver(y)

            return dense_jacobian(call, y, self.step)


class Zoo(dict):
    def add(self, build=None, **traits):
        """Registers a builder under its name: `@zoo.add` or `@zoo.add(noisy=True)`."""
        if build is None:
            return lambda build: self.add(build, **traits)
        self[build.__name__] = Case(build, **traits)
        return build


def normal(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape), dtype=torch.get_default_dtype())


def complex_normal(*shape, seed=0):
    return torch.complex(normal(*shape, seed=seed), normal(*shape, seed=seed + 1000))


def picture(channels=1, side=8):
    """A noisy disc, (1, channels, side, side), with no two entries equal."""
    axis = torch.linspace(-1, 1, side)
    disc = (axis[:, None] - 0.1) ** 2 + (axis + 0.2) ** 2 < 0.45
    return 0.25 + 0.5 * disc + 0.05 * normal(1, channels, side, side, seed=7)


def smear():
    """A lopsided blur, so that a forgotten flip shows."""
    weights = torch.tensor([[0.0, 1, 2], [1, 9, 3], [0.5, 2, 1]])
    return (weights / weights.sum())[None, None]


def filled(module, gain=1.0):
    """The module in eval mode, with seeded weights of a size at which every layer matters."""
    with torch.no_grad():
        for seed, (name, weight) in enumerate(module.named_parameters()):
            draws = (complex_normal if weight.is_complex() else normal)(*weight.shape, seed=seed)
            if weight.ndim > 1:
                weight.copy_(gain * draws / math.sqrt(weight[0].numel()))
            elif "weight" in name or "bias" in name:
                weight.copy_(("weight" in name) + 0.1 * draws)
    return module.eval()


def convnet(channels=1, *middle):
    layers = middle or [nn.ReLU()]
    return filled(nn.Sequential(nn.Conv2d(channels, 4, 3, 1, 1), *layers, nn.Conv2d(4, channels, 3, 1, 1)))
