"""invfold beside its peers, in one run:  python benchmarks/run.py [--quick] [--device cuda] [TABLE ...]

docs/performance.md describes the method.
"""

import argparse
import math
import statistics
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import peers
import torch
from measure import Case, best_of, median_seconds, run

import invfold

# Loaded here, since imports are off the clock for every contender.
from invfold import attack, instability_manifold, jacobian_spectrum, linearize, sample

SPECTRA = [("demo", 128, 5), ("dncnn", 64, 2), ("modl", 64, 2), ("tv", 128, 5), ("dncnn", 128, 5)]
SPECTRA += [("demo", 64, 20), ("demo", 256, 2), ("unet", 64, 5), ("drunet", 64, 2)]
ROUNDS = 2


def result_of(job, case, *args):
    return run(job, case, *args).result


def seconds_of(job, case, *args):
    return run(job, case, *args).seconds


def top_values(solver, y, k):
    spectrum = jacobian_spectrum(solver, y, k, peers.TOL)
    return spectrum.values.tolist(), spectrum.products


def peer_seconds(values, method, setting, case, route):
    found, seconds, _ = run(peers.spectrum, case, len(values), route, method, setting)
    torch.testing.assert_close(found, values, rtol=2 * peers.TOL, atol=0)
    return seconds


def spectrum_row(case, k, rounds):
    values, products = run(top_values, case, k).result
    (method, setting), count = run(peers.best_method, case, values).result
    route = run(peers.best_route, case, count).result
    rivals = {"best": (case, route)}
    if case.name != "tv":
        rivals["by hand"] = case._replace(channels_last=True), route
    if (case.size, k) == (128, 5):
        rivals["func"] = case, peers.func
    timers = [partial(peer_seconds, values, method, setting, *rival) for rival in rivals.values()]
    ours, *theirs = best_of(rounds, partial(seconds_of, top_values, case, k), *timers)
    times = dict(zip(rivals, theirs, strict=True))
    if times.get("func", math.inf) < times["best"]:  # The short trials picked the wrong route.
        times["best"], route = times["func"], peers.func
    ratios = {name: f"{seconds / ours:.1f}x" for name, seconds in times.items()}
    return times["best"] / ours, (
        f"{case}, k = {k}",
        f"{ours:.1f} s, {products} products",
        f"{times['best']:.1f} s, {count} products, {method.__name__}, {route.__name__}",
        *(ratios.get(name, "") for name in ("best", "by hand", "func")),
    )


def spectra(device, quick):
    """Top-k spectrum. Targets: 5x as a geometric mean and none under 2x; 2.5x against channels-last."""
    yield "Solver, k", "invfold", "Best peer", "Ratio", "Against channels-last", "Against torch.func"
    ratios = []
    for name, size, k in SPECTRA[: 3 if quick else None]:
        ratio, row = spectrum_row(Case(name, size, device), k, 1 if quick else ROUNDS)
        ratios.append(ratio)
        yield row
    yield "Geometric mean", "", "", f"{statistics.geometric_mean(ratios):.1f}x", "", ""


def product_seconds(solver, y, transposed):
    jacobian = linearize(solver, y)
    return median_seconds(partial(jacobian.vjp, jacobian.output) if transposed else partial(jacobian.jvp, y))


@torch.no_grad()
def forward_seconds(solver, y):
    return median_seconds(lambda: solver(y))


def products(device, quick):
    """One product, in channels-last forward passes. Target: at most 1.1."""
    yield "Solver", "Forward pass", "J v", "J^T u"
    for name in ("dncnn", "demo", "modl", "tv", "unet", "drunet")[: 2 if quick else None]:
        case = Case(name, 64 if name == "drunet" else 128, device)
        forward, *ours = best_of(
            1 if quick else ROUNDS,
            partial(result_of, forward_seconds, case._replace(channels_last=name != "tv")),
            *(partial(result_of, product_seconds, case, transposed) for transposed in (False, True)),
        )
        yield case, f"{1e3 * forward:.0f} ms", *(f"{seconds / forward:.2f}" for seconds in ours)


def first_products(solver, y):
    with suppress(invfold.ConvergenceError):
        jacobian_spectrum(solver, y, 5, max_products=1)


def first_peer_product(solver, y):
    peers.double_backward(solver, y)(y)


def memory(device, quick):
    """Peak memory up to the first product of the spectrum. Targets: a third, and 6 GB at 512."""
    yield "Solver", "invfold", "Peer", "Share"
    for size in (64,) if quick else (128, 256, 512):
        case = Case("drunet", size, device)
        ours = run(first_products, case).peak_bytes / 1e9
        peer = run(first_peer_product, case).peak_bytes / 1e9 if size < 512 else None
        yield case, f"{ours:.2f} GB", *((f"{peer:.2f} GB", f"{ours / peer:.2f}") if peer else ("not run", ""))


def attacked_snr(solver, y, snr_db):
    return attack(solver, y, snr_db).output_snr_db


def snr_and_seconds(job, case, snr_db):
    return run(job, case, snr_db)[:2]


def attacks(device, quick):
    """The attack. Target: within 0.1 dB of the peer's output SNR or below it, and 5x."""
    yield "Solver, input SNR", "invfold", "Peer", "Ratio"
    for case in (Case("demo", 64, device), Case("dncnn", 64, device))[: 1 if quick else None]:
        for snr_db in (70, 50):
            ours, peer = best_of(
                1 if quick else ROUNDS,
                *(partial(snr_and_seconds, job, case, snr_db) for job in (attacked_snr, peers.attack)),
            )
            both = ("{:.2f} dB, {:.1f} s".format(*each) for each in (ours, peer))
            yield f"{case}, {snr_db} dB", *both, f"{peer[1] / ours[1]:.1f}x"


def samples(solver, y):
    sample(solver, y, 50, 200)


def manifold(solver, y, grid):
    instability_manifold(solver, y, grid=grid)


def loops(device, quick):
    """200 samples, and what a 15 x 15 map costs beyond a 3 x 3 one, against a loop. Target: 2x."""
    yield "Solver", "Loop, one call", "Sampling", "Map"
    for name, size in (("demo", 128), ("dncnn", 64), ("tv", 64), ("modl", 64))[: 1 if quick else None]:
        case = Case(name, size, device)
        loop, sampling, large, small = best_of(
            1 if quick else ROUNDS,
            partial(seconds_of, peers.loop, case, 200),
            partial(seconds_of, samples, case),
            *(partial(seconds_of, manifold, case, grid) for grid in (15, 3)),
        )
        call, node = loop / 201, (large - small) / (15**2 - 3**2)
        yield case, f"{1e3 * call:.0f} ms", f"{loop / sampling:.1f}x", f"{call / node:.1f}x"


def short_audit(solver, y):
    """With a fixed amount of work: how many products converge depends on the image, not on its size."""
    jacobian = linearize(solver, y)
    for _ in range(10):
        jacobian.vjp(jacobian.jvp(y))
    sample(solver, y, 50, 20)


def growth(device, quick):
    """Recording, 10 products and 20 samples, for each pixel. Target: no growth."""
    yield "Solver", "Time", "Memory", "Time a pixel", "Memory a pixel"
    for size in (128, 256) if quick else (128, 408, 1280):
        case = Case("demo", size, device)
        _, seconds, peak = run(short_audit, case)
        each = f"{1e6 * seconds / size**2:.0f} us", f"{peak / size**2 / 1e3:.1f} kB"
        yield case, f"{seconds:.1f} s", f"{peak / 1e9:.2f} GB", *each


def start(device, quick):
    """The command line. Target: 0.5 s."""
    command = [sys.executable, "-m", "invfold", "--help"]
    yield "Command", "Time"
    yield "invfold --help", f"{median_seconds(lambda: subprocess.run(command, capture_output=True)):.2f} s"


TABLES = {table.__name__: table for table in (spectra, products, memory, attacks, loops, growth, start)}
SCRIPTS = ("ct_operator", "uncertainty", "sizes", "projector_training")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"By default all of: {', '.join([*TABLES, *SCRIPTS])}")
    parser.add_argument("--quick", action="store_true", help="A subset that takes a few minutes")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if unknown := set(options.tables) - {*TABLES, *SCRIPTS}:
        parser.error(f"no table is called {', '.join(unknown)}")
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads")
    for name in options.tables or [*TABLES, *SCRIPTS[: 1 if options.quick else None]]:
        print(f"\n## {name}\n", flush=True)
        if name in SCRIPTS:
            subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)
            continue
        print(TABLES[name].__doc__, end="\n\n")
        for index, row in enumerate(TABLES[name](options.device, options.quick)):
            print("|", " | ".join(map(str, row)), "|", flush=True)
            if not index:
                print("|---" * len(row) + "|")


if __name__ == "__main__":
    main()
