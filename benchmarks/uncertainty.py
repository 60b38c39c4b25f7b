"""uncertainty_manifold against LOBPCG, then L-BFGS at each grid point:  python benchmarks/uncertainty.py

The problem is blind deblurring: a 64x64 image and the two widths of a Gaussian blur, 4,098 unknowns. The
data are the blurred image and a small multiple of the sharp one, as in a Tikhonov penalty. The manifold
has dimension 2. invfold runs with its defaults, and its time includes recording, checks, the search for
the ends and the verification of every point.

The peer is the recipe of Jackpot. It is handed invfold's grid, so it guesses no extent. Trials, which are
not timed, give it the fewest LOBPCG iterations that match invfold's singular values to 0.1%, the loosest
L-BFGS tolerance that matches its misfits to 0.1% of the radius, and the best of three codes and memories.

Two more ratios show where the gain comes from. In one, the peer is told invfold's misfit at every point, and
stops the moment it gets there. In the other, invfold goes without the preconditioner that it measures.
"""

import itertools
import time
import warnings
from contextlib import suppress
from functools import partial

import numpy as np
import scipy.optimize
import scipy.sparse.linalg
import torch
from measure import best_of

import invfold
from invfold.imaging import deblurring_problem

SIZE, DIM, RADIUS, PRIOR, WIDTH_UNIT = 64, 2, 0.05, 0.02, 0.01
SLACK = 1e-3 * RADIUS
ROWS = (2 * torch.pi * torch.fft.fftfreq(SIZE)[:, None]) ** 2
COLUMNS = (2 * torch.pi * torch.fft.rfftfreq(SIZE)) ** 2


def forward(x):
    image, variances = x[0], (WIDTH_UNIT * x[1]).exp()
    transfer = torch.exp(-(variances[0] * ROWS + variances[1] * COLUMNS) / 2)
    blurred = torch.fft.irfft2(torch.fft.rfft2(image) * transfer, (SIZE, SIZE))
    return torch.cat([blurred.flatten(), PRIOR * image.flatten()])


def flat_forward(vector):
    return forward((vector[:-2].view(SIZE, SIZE), vector[-2:]))


def flat(x):
    return torch.cat([x[0].flatten(-2), x[1]], -1)


def lobpcg(x, tol, iterations):
    """The values after each iteration. In float64, without which J^T J loses them, on a graph built once."""
    point = x.double().requires_grad_()
    output = flat_forward(point)
    seed = torch.zeros_like(output, requires_grad=True)
    [pulled] = torch.autograd.grad(output, point, seed, create_graph=True)

    def normal(v):
        [image] = torch.autograd.grad(pulled, seed, torch.from_numpy(v.ravel()), retain_graph=True)
        return torch.autograd.grad(output, point, image, retain_graph=True)[0].numpy()

    operator = scipy.sparse.linalg.LinearOperator((len(x), len(x)), normal, dtype=np.float64)
    start = np.random.default_rng(0).standard_normal((len(x), DIM))
    with warnings.catch_warnings(action="ignore"):  # It is stopped by its count, not by its tolerance.
        *_, history = scipy.sparse.linalg.lobpcg(
            operator, start, largest=False, tol=tol, maxiter=iterations, retLambdaHistory=True
        )
    return np.sort(history) ** 0.5


def lbfgs(code, memory, tol, data, directions, start, target):
    """Lower the misfit from `start`, across `directions`, until it is `target` or its slope is `tol`."""
    best = [np.inf, start]

    def loss_and_gradient(offset):
        point = (start + offset).requires_grad_()
        loss = ((flat_forward(point) - data) / RADIUS).square().sum()
        if (misfit := RADIUS * loss.item() ** 0.5) < best[0]:
            best[:] = misfit, point.detach()
        if misfit <= target:
            raise StopIteration
        [gradient] = torch.autograd.grad(loss, point)
        gradient -= directions @ gradient @ directions
        if tol and gradient.norm() <= tol:
            raise StopIteration
        return loss.item(), gradient

    def for_scipy(offset):
        loss, gradient = loss_and_gradient(torch.from_numpy(offset).float())
        return loss, gradient.double().numpy()

    def for_torch():
        loss, offset.grad = loss_and_gradient(offset)
        return loss

    offset = torch.zeros_like(start)
    with suppress(StopIteration):
        if code == "SciPy":
            options = {"maxcor": memory, "maxiter": 1000, "ftol": 0, "gtol": 0}
            scipy.optimize.minimize(for_scipy, offset.numpy(), jac=True, method="L-BFGS-B", options=options)
        else:
            search = "strong_wolfe" if code == "torch, Wolfe" else None
            torch.optim.LBFGS([offset], 1, 1000, None, 0, 1e-12, memory, search).step(for_torch)
    return best


def peer_grid(x, manifold, code, memory, tol):
    """Each point from its neighbour on the way to x. Yields the excess of its misfit over invfold's.

    With `tol` 0, L-BFGS is told invfold's misfit.
    """
    data, places, directions = flat_forward(x), manifold.distances.tolist(), flat(manifold.directions)
    lines, solved = {}, {}
    for index in sorted(range(len(places)), key=lambda i: (abs(places[i][1]) > 0, *map(abs, places[i]))):
        along, across = places[index]
        lines.setdefault((along, across > 0) if across else (None, along > 0), []).append(index)
    for (along, _), line in lines.items():
        point = x if along is None else solved[along]
        for index in line:
            shift = manifold.coordinates[index] - directions @ (point - x)
            start, ours = point + shift @ directions, manifold.misfits[index].item()
            misfit, point = lbfgs(code, memory, tol, data, directions, start, 0 if tol else ours + SLACK)
            if along is None:
                solved[places[index][0]] = point
            yield misfit - ours


def timed(function, *arguments):
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began


def matches(excesses):
    return all(excess <= SLACK for excess in excesses)


def tuned_lobpcg(x, values, tol):
    """The time to reach `values`, and the settings. The tolerance only decides when a vector rests."""
    tol *= values[0].item() ** 2
    close = np.isclose(lobpcg(x, tol, 5000), values, rtol=1e-3, atol=0).all(1)
    return timed(lobpcg, x, tol, close.argmax())[1] if close.any() else np.inf, tol, close.argmax()


def tuned_lbfgs(grid):
    """The time at the loosest tolerance that matches every misfit, and that tolerance."""
    for tol in 0.2 / 1.3 ** np.arange(15):
        matched, seconds = timed(matches, grid(tol))
        if matched:
            return seconds, tol
    return np.inf, 0


def main():
    x = (deblurring_problem(SIZE).truth[0, 0], torch.tensor([1.4, 0.7]).log() / WIDTH_UNIT)
    run = partial(invfold.uncertainty_manifold, forward, x, DIM, RADIUS, progress=False)
    manifold = run()  # Also loads torch's lazy parts, as the trials do for the peer.
    x, grid = flat(x), partial(peer_grid, flat(x), manifold)
    print(f"{len(x):,} unknowns, {len(manifold.misfits)} points, {torch.get_num_threads()} torch thread(s)")

    spectrum, *settings = min(tuned_lobpcg(x, manifold.values, tol) for tol in (1, 3, 5))
    codes = ("SciPy", "torch, Wolfe", "torch, unit steps")
    trials = {code: timed(matches, itertools.islice(grid(code, 5, 0), 40)) for code in codes}
    code = min(codes, key=lambda code: (not trials[code][0], trials[code][1]))
    tuned, tol, memory = min((*tuned_lbfgs(partial(grid, code, memory)), memory) for memory in (2, 5, 10))
    if spectrum + tuned == np.inf or not matches(grid(code, memory, 0)):
        raise SystemExit("The peer does not reach invfold's singular values or misfits.")

    jobs = (
        run,
        partial(run, preconditioner=lambda v: v),
        partial(lobpcg, x, *settings),
        lambda: matches(grid(code, memory, tol)),
        lambda: matches(grid(code, memory, 0)),
    )
    ours, plain, spectrum, tuned, told = best_of(3, *(lambda job=job: timed(job)[1] for job in jobs))
    print(f"invfold: {ours:.2f} s, or {plain:.2f} s without its preconditioner")
    print(f"peer's LOBPCG: {spectrum:.2f} s")
    print(f"peer's L-BFGS ({code}, memory {memory}, tolerance {tol:.2g}): {tuned:.2f} s")
    print(f"  told each misfit: {told:.2f} s")

    # Equal misfit would mean little if both were far from the least.
    polish = partial(lbfgs, code, memory, tol / 10, flat_forward(x), flat(manifold.directions))
    sample = list(zip(flat(manifold.points), manifold.misfits.tolist(), strict=True))[::16]
    gain = max(misfit - polish(point, 0)[0] for point, misfit in sample)
    print(f"L-BFGS, run on from {len(sample)} of invfold's points, gains {gain / RADIUS:.2%} of the radius")
    print(f"ratio: {(spectrum + tuned) / ours:.1f}x (target 5x)")
    print(f"  if the peer is told each misfit: {(spectrum + told) / ours:.1f}x")
    print(f"  without invfold's preconditioner: {(spectrum + tuned) / plain:.1f}x")


if __name__ == "__main__":
    main()
