"""Small real audits, one for each kind of output, each made and rendered once."""

from dataclasses import replace
from functools import cache

import torch

import invfold
from invfold.report.audit import page_html

NAME = '</script><b id="mine">é & $x^$'


def noise(*shape, dtype=torch.float32):
    return torch.rand(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def fragile(y):
    """Curved everywhere, and far less stable at two entries: a third and two thirds of the way in."""
    gains = torch.ones(y.numel())
    gains[y.numel() // 3], gains[2 * y.numel() // 3 + 1] = 9, 5
    return y + 0.1 * torch.sin(gains.view(y.shape) * 10 * (y - noise(*y.shape)) + 0.3)


def run(solver, y, snr_db=(40,), **options):
    return invfold.audit(
        solver,
        y,
        snr_db,
        **{"k": 3, "count": 4, "starts": 1, "steps": 2, "grid": 5, **options},
        progress=False,
    )


def without_grid(audit):
    levels = [replace(level, manifold=replace(level.manifold, grid_outputs=None)) for level in audit.levels]
    return replace(audit, levels=tuple(levels))


CASES = {
    "grey": lambda: run(fragile, noise(1, 1, 16, 16), (30, 70), truth=noise(1, 1, 16, 16)),
    "colour": lambda: run(fragile, noise(1, 3, 6, 8), dim=3, k=4),
    "complex": lambda: run(lambda y: torch.fft.ifft2(y) * y[0, 0], 1e-5 * noise(6, 6, dtype=torch.complex64)),
    "pair": lambda: without_grid(run(fragile, noise(1, 2, 6, 6))),
    "signal": lambda: run(lambda y: fragile(y).repeat(2000), noise(60), dim=1),
    "number": lambda: run(lambda y: 1e4 * fragile(y).sum(), noise(8), dim=1, k=1),
    "several": lambda: run(lambda y: {NAME: fragile(y), "rest": [y.mean(), y[0, 0]]}, noise(5, 6, 6)),
    "constant": lambda: run(lambda y: 0 * y + 1, noise(6, 6)),
}


@cache
def audit_of(case):
    return CASES[case]()


@cache
def html_of(case):
    return page_html(audit_of(case), NAME)
