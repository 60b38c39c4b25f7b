"""Every public function and command, on a small and a large input:  python benchmarks/sizes.py

The solver is of a kind that no other benchmark has: a colour network with group normalisation and SiLU.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings

import torch
from torch import nn

import invfold
from invfold.seeding import seeded

SIZES = (32, 256)

with seeded(0):
    blocks = [(nn.GroupNorm(4, 24), nn.SiLU(), nn.Conv2d(24, 24, 3, padding=1)) for _ in range(2)]
    NETWORK = nn.Sequential(nn.Conv2d(3, 24, 3, 1, 1), *sum(blocks, ()), nn.Conv2d(24, 3, 3, 1, 1)).eval()


def solver(y):
    return y + NETWORK(y)


def command(*words):
    subprocess.run([sys.executable, "-m", "invfold", *words], check=True, capture_output=True)


def jobs(size):
    """Each job's name and a function. Later ones use what earlier ones wrote."""
    y, made = invfold.imaging.ellipses(3, size).view(1, 3, size, size), {}
    clean, other = invfold.imaging.ellipses(128, size).split(64)
    rough = other + 0.05 * torch.randn(other.shape, generator=torch.Generator().manual_seed(0))
    quick = {"snr_db": 50, "k": 1, "dim": 1, "count": 10, "starts": 2, "steps": 4, "grid": 3}
    invfold.write_array("y.npy", y)
    invfold.write_array("clean.npy", clean)
    yield "The solver, once", lambda: solver(y)
    for name in ("linearize", "jacobian_spectrum", "instability_manifold", "sample", "attack", "audit"):
        yield f"`{name}`", lambda name=name: made.update({name: getattr(invfold, name)(solver, y)})
    yield "`Audit.save`, `load`", lambda: (made["audit"].save("audit.h5"), invfold.load("audit.h5"))
    yield "`Audit.report`", lambda: made["audit"].report("report.html")
    yield "`invfold audit`", lambda: command("audit", f"{__file__}:solver", "y.npy", "--out", "audit")
    yield "`invfold report`", lambda: command("report", "audit.h5", "--out", "again.html")
    yield "`audit_dataset`, 3 short audits", lambda: invfold.audit_dataset(solver, [y] * 3, "run", **quick)
    yield "`write_array`, 64 images", lambda: invfold.write_array("rough.npy", rough)
    yield "`read_array`", lambda: invfold.read_array("rough.npy")
    yield (
        "`train_projector`, 200 steps",
        lambda: made.update(p=invfold.train_projector(clean, rough, steps=200)),
    )
    yield (
        "`invfold train`",
        lambda: command("train", "clean.npy", "rough.npy", "--steps=200", "--out=p.safetensors"),
    )
    yield "`Projector`, 64 images", lambda: made["p"](rough)
    yield "`invfold project`", lambda: command("project", "p.safetensors", "rough.npy", "--out", "projected")
    halved = lambda x: nn.functional.avg_pool2d(x, 2).tanh()
    yield "`uncertainty_manifold`", lambda: invfold.uncertainty_manifold(halved, y, dim=1, radius=0.1)


def seconds(size):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, job in jobs(size):
            began = time.perf_counter()
            job()
            yield name, time.perf_counter() - began


def main():
    warnings.simplefilter("ignore")
    small, large = (dict(seconds(size)) for size in SIZES)
    print("| Job |", " | ".join(f"{size}x{size}" for size in SIZES), "|\n|---|---|---|")
    for name in small:
        print(f"| {name} | {small[name]:.3f} s | {large[name]:.3f} s |")


if __name__ == "__main__":
    main()
