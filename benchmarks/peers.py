"""The best that a user can assemble from stock PyTorch and SciPy."""

import warnings
from contextlib import suppress

import numpy as np
import torch
from measure import clock, median_seconds
from scipy.sparse import linalg

import invfold

TOL = 1e-3


def func(solver, y):
    """`torch.func`: forward mode for J v, and one stored graph for J^T u."""
    _, pull = torch.func.vjp(solver, y)
    return lambda v: pull(torch.func.jvp(solver, (y,), (v,))[1])[0]


def double_backward(solver, y):
    """Both products from stored graphs, so that the solver is never run again."""
    y = y.clone().requires_grad_()
    x = solver(y)
    u = torch.zeros_like(x, requires_grad=True)
    [pulled] = torch.autograd.grad(x, y, u, create_graph=True)
    push = lambda v: torch.autograd.grad(pulled, u, v, retain_graph=True)
    return lambda v: torch.autograd.grad(x, y, push(v), retain_graph=True)[0]


def traced(solver, y):
    """`torch.func.linearize`, which folds what does not depend on the tangent."""
    (_, push), (_, pull) = torch.func.linearize(solver, y), torch.func.vjp(solver, y)
    return lambda v: pull(push(v))[0]


def recorded(solver, y):
    jacobian = invfold.linearize(solver, y)
    return lambda v: jacobian.vjp(jacobian.jvp(v))


ROUTES = (double_backward, func, traced)


def eigsh(operator, k, ncv):
    return linalg.eigsh(operator, k, ncv=ncv, tol=TOL, v0=_start(operator, 1)[:, 0])[0]


def lobpcg(operator, k, scale):
    """Its tolerance is absolute, so it is told the k-th eigenvalue in advance."""
    return linalg.lobpcg(operator, _start(operator, k), tol=TOL * scale, maxiter=500)[0]


def _start(operator, count):
    return np.random.default_rng(0).standard_normal((operator.shape[0], count), dtype=np.float32)


def _operator(normal, y):
    product = lambda v: normal(torch.from_numpy(v).to(y).view_as(y)).detach().flatten().cpu().numpy()
    return linalg.LinearOperator((y.numel(),) * 2, product, dtype=np.float32)


def spectrum(solver, y, k, route, method, setting):
    squares = method(_operator(route(solver, y), y), k, setting)
    return np.sqrt(np.sort(squares)[::-1]).tolist()


def best_method(solver, y, values):
    """The eigensolver and setting that reach `values` in the fewest products, counted on invfold's.

    `svds` is `eigsh` on J^T J, followed by k more products, so it never wins.
    """
    k, normal, best, fewest, count = len(values), recorded(solver, y), None, np.inf, 0

    def counted(v):
        nonlocal count
        if (count := count + 1) >= fewest:
            raise TimeoutError
        return normal(v)

    for method, setting in ((eigsh, 2 * k + 16), (eigsh, k + 10), (lobpcg, values[-1] ** 2)):
        count = 0
        with suppress(TimeoutError):
            if np.allclose(spectrum(solver, y, k, lambda *_: counted, method, setting), values, TOL, 0):
                best, fewest = (method, setting), count
    return best, fewest


def best_route(solver, y, products):
    """Of the routes that are right, the quickest to set up and give that many products."""
    v = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    wanted = recorded(solver, y)(v)

    def seconds(route):
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            began, normal = clock(), route(solver, y)
            setup = clock() - began
            if (normal(v) - wanted).norm() < 0.02 * wanted.norm():
                return setup + products * median_seconds(lambda: normal(v), 0)
        return np.inf

    return min(ROUTES, key=seconds)


def attack(solver, y, snr_db, starts=20, steps=20):
    """Projected ascent from a batch of random starts, with full steps to the sphere. Returns the SNR."""
    radius, axes = y.norm() * 10 ** (-snr_db / 20), tuple(range(1, y.ndim))
    on_sphere = lambda b: radius * b / torch.linalg.vector_norm(b, dim=axes, keepdim=True)
    with torch.no_grad():
        x = solver(y)
    b = torch.randn(starts, *y.shape[1:], generator=torch.Generator().manual_seed(0)).to(y)
    largest = 0.0
    for _ in range(steps):
        b = on_sphere(b).requires_grad_()
        sizes = (solver(y + b) - x).flatten(1).norm(dim=1)
        largest = max(largest, sizes.max().item())
        [b] = torch.autograd.grad(sizes.sum(), b)
    return 20 * np.log10(x.norm().item() / largest)


@torch.no_grad()
def loop(solver, y, count):
    """One call of the solver for each of `count` perturbations at 50 dB."""
    x, radius = solver(y), y.norm() * 10**-2.5
    noise = (torch.randn_like(y) for _ in range(count))
    return max((solver(y + radius * b / b.norm()) - x).norm().item() for b in noise)
