"""Tiny solvers whose stability is known in closed form, and cheap settings for auditing them."""

import os
import signal
from pathlib import Path

import torch

FILE = __file__
CHEAP = {"snr_db": 40, "k": 3, "count": 2, "starts": 1, "steps": 2, "grid": 3, "keep": 0}
OPTIONS = ["--snr-db", "40", "-k", "3", "--count", "2", "--starts", "1", "--steps", "2", "--grid", "3"]
GAINS = torch.tensor([10.0, 3, 2, 1, 1, 1])


def measurements(count):
    return 1 + torch.rand(count, 6, generator=torch.Generator().manual_seed(0))


def mild(y):
    return y * GAINS.sqrt()


def harsh(y):
    return y * GAINS


def noisy(y):
    return torch.sin(y * GAINS + torch.randn(6))


def fatal(y):
    """`noisy`, but it kills its process on the measurement that the environment names."""
    if float(y[0]) == float(os.environ.get("DIE_AT", "nan")):
        os.kill(os.getpid(), signal.SIGKILL)
    return noisy(y)


def table(folder):
    return (Path(folder) / "results.csv").read_text(encoding="utf-8-sig")
