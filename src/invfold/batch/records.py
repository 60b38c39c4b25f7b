"""The few numbers that stand for one audit in a comparison."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from invfold.default_device import cpu_by_default
from invfold.stability.results import Audit

INTERRUPTED = "The process ended during this item."


@dataclass(frozen=True)
class Record:
    """What one solver did on one item.

    Attributes:
        solver: The solver's name.
        item: The item's name.
        seed: With this seed and the run's settings, `audit` repeats the result.
        error: Why there is no result; empty if there is one.
        amplification_db: Input SNR minus the attack's output SNR, at the level where that is largest.
            At 20 dB, the image changes ten times as much as the measurement, each relative to its size.
        psnr_db: The accuracy, if the truth was given.
        singular_values: The Jacobian's largest.
        jumps: Whether finite changes far exceed the linear prediction.
        levels: For each input SNR, the output SNR that each method found.
        notes: The audit's notes.
        data_digest: A fingerprint of y and what is paired with it, to notice changed data on resuming.
        output_sketch: Random projections of S(y), to notice a changed solver on resuming.
    """

    solver: str
    item: str
    seed: int
    error: str = ""
    amplification_db: float = float("nan")
    psnr_db: float | None = None
    singular_values: list[float] = field(default_factory=list)
    jumps: bool = False
    levels: list[dict[str, Any]] = field(default_factory=list, repr=False)
    notes: list[str] = field(default_factory=list, repr=False)
    data_digest: str = field(default="", repr=False)
    output_sketch: list[float] = field(default_factory=list, repr=False)


def record_of(audit: Audit, solver: str, item: str, data_digest: str) -> Record:
    levels = [
        {
            "input_snr_db": level.snr_db,
            "linear_snr_db": level.linear_snr_db,
            "sampling_snr_db": level.samples.output_snr_db,
            "manifold_snr_db": level.manifold.worst.output_snr_db,
            "attack_snr_db": level.attack.output_snr_db,
            "attacked_psnr_db": level.attacked_psnr_db,
        }
        for level in audit.levels
    ]
    return Record(
        solver,
        item,
        audit.seed,
        amplification_db=max(level.snr_db - level.attack.output_snr_db for level in audit.levels),
        psnr_db=audit.psnr_db,
        singular_values=audit.spectrum.values.tolist(),
        jumps=bool(audit.jumps),
        levels=levels,
        notes=list(audit.notes),
        data_digest=data_digest,
        output_sketch=sketch(audit.output),
    )


@cpu_by_default()
def sketch(output: Any) -> list[float]:
    """16 signed sums, whose distances follow those of the outputs themselves (a count sketch)."""
    parts = [torch.as_tensor(part).detach().cpu().flatten() for part in tree_leaves(output)]
    values = torch.cat([torch.cat([p.real, p.imag]) if p.is_complex() else p for p in parts]).double()
    signs = torch.randint(2, values.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return [float(part.sum()) for part in (values * signs).tensor_split(16)]


def worst_first(record: Record) -> tuple[float, str]:
    return -record.amplification_db, record.item
