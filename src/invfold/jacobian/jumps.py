"""Notice thresholds and quantisers. Their exact Jacobian is small, and would pass for stability."""

import warnings
from contextlib import suppress

import torch
from torch import Tensor

from invfold.errors import InvfoldError, StabilityWarning
from invfold.jacobian.check import Check
from invfold.jacobian.operations import name_of
from invfold.jacobian.replay import FAR, Replay
from invfold.jacobian.space import is_inexact, norm
from invfold.jacobian.tape import Node, Tape

JUMP_NOTE = "The solver jumps or bends sharply near y"

_ROUNDINGS = {
    *("round", "floor", "ceil", "trunc", "floor_divide", "hardshrink"),
    *("bernoulli", "poisson", "binomial"),
}


def jump_notes(replay: Replay, image: Tensor) -> tuple[str, ...]:
    """A note if there is evidence of a jump. `image` is J times the probe direction."""
    problem = replay.problem
    # Noise of 30 dB is beyond what many a sound denoiser expects, so there it takes more to count.
    for snr_db, step, excess in ((50, 3e-3, 3), (30, FAR, 10), (80, 1e-4, 3)):
        if step < 3 * problem.rounding:
            continue
        radius = step * problem.scale
        with suppress(InvfoldError):
            gain = norm(problem.observed(replay.probe(step))) / radius
            if gain > excess * norm(image) + 1e-5 * problem.output_norm / radius:
                return (
                    f"{JUMP_NOTE}: at {snr_db} dB it amplifies a random perturbation {gain:.3g} times, "
                    f"where its Jacobian predicts {norm(image):.3g}. Judge it by sampling and the attack.",
                )
    # Rounding that affects few directions is lost in a random one, but shows on the record.
    if replay.program is not None and _has_steps(replay.program.tape):
        return (f"{JUMP_NOTE}: it rounds or thresholds numbers that depend on y. Its Jacobian ignores that.",)
    return ()


def _has_steps(tape: Tape) -> bool:
    """Only numbers that vary smoothly with y count: `quantile` rounds a rank that depends on it via isnan."""
    smooth = set(tape.inputs)
    for node in tape.pruned(guards=False).nodes:
        if not smooth.isdisjoint(node.inputs):
            if _rounds(node):
                return True
            smooth.update(value for value in node.outputs if is_inexact(value.dtype))
    return False


def _rounds(node: Node) -> bool:
    name = name_of(node.op).rstrip("_")
    if name == "_to_copy":
        target = node.outputs[0].dtype
        return node.inputs[0].dtype.is_floating_point and not is_inexact(target) and target != torch.bool
    return name in _ROUNDINGS or "fake_quantize" in name or node.kwargs.get("rounding_mode") is not None


def warn_of_jumps(check: Check) -> None:
    for note in check.notes:
        if note.startswith(JUMP_NOTE):
            warnings.warn(note, StabilityWarning, stacklevel=4)
