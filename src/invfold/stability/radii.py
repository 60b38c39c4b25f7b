"""Sizes of perturbations, given as radii or as signal-to-noise ratios."""

import math
from collections.abc import Sequence
from typing import Any

from invfold.errors import InvfoldError
from invfold.jacobian.problem import Problem
from invfold.limits import finite_number


def decibels(signal: float, noise: float) -> float:
    if not signal or not noise:
        return -math.inf if noise else math.inf
    return 20 * math.log10(signal / noise)


def requested(snr_db: Any, radius: Any, several: bool = False) -> tuple[list[float], list[float]]:
    """Check the two arguments before the solver is run. At most one of the lists has entries."""
    if snr_db is not None and radius is not None:
        raise InvfoldError("Both snr_db and radius are given. Give one of them.")

    def numbers(name: str, given: Any) -> list[float]:
        if given is None:
            return []
        is_list = several and not isinstance(given, str) and getattr(given, "ndim", hasattr(given, "__len__"))
        if is_list and not len(given):
            raise InvfoldError(f"{name} is empty. Give at least one value.")
        return [
            finite_number(name, item, positive=name == "radius") for item in (given if is_list else [given])
        ]

    return numbers("snr_db", snr_db), numbers("radius", radius)


def resolve(
    problem: Problem, request: tuple[list[float], list[float]], default: Sequence[float]
) -> list[float]:
    """The radii that a request stands for."""
    snrs, radii = request
    smallest = 3 * problem.rounding * problem.scale
    finest = decibels(problem.y_norm, smallest)
    if not radii:
        if not problem.y_norm:
            raise InvfoldError(
                "y is zero, so an SNR says nothing about size. Give radius= instead of snr_db=."
            )
        # Half precision cannot hold the default perturbations, which then move down in steps of 10 dB.
        shift = 10 * max(0, math.ceil((max(default) - finest) / 10))
        radii = [
            problem.y_norm * 10 ** (-max(snr, -300) / 20) for snr in snrs or [d - shift for d in default]
        ]
    if problem.y_norm and min(radii) < smallest:
        raise InvfoldError(
            f"A perturbation of {decibels(problem.y_norm, min(radii)):.0f} dB is lost when y is rounded to "
            f"its type. Stay below {finest:.0f} dB, or pass y in higher precision."
        )
    return radii
