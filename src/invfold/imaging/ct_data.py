"""The images of the CT comparison, in four sets that share none."""

from dataclasses import dataclass

import torch
from torch import Tensor

from invfold.imaging.head import head_ct
from invfold.imaging.phantoms import ellipses

# Two ranges for each set, so that each sees both the skull's base and its vault. Neighbouring slices are
# much alike: four slices lie between a test or validation range and any other.
HEAD_RANGES = {
    "clean": (range(0, 14), range(54, 68)),
    "scanned": (range(16, 30), range(70, 84)),
    "test": (range(34, 42), range(88, 96)),
    "validation": (range(46, 50), range(100, 104)),
}


@dataclass(frozen=True)
class CTData:
    """Images, (n, 1, size, size) in [0, 1].

    Attributes:
        name: What they are.
        clean: The clean examples.
        scanned: Images of which training sees only reconstructions.
        validation: For tuning the baselines. No projector sees them.
        test: For the table.
    """

    name: str
    clean: Tensor
    scanned: Tensor
    validation: Tensor
    test: Tensor


def ellipse_data(count: int = 1000, test: int = 128, size: int = 128) -> CTData:
    """`count` ellipse phantoms a side."""
    counts = count, count, min(16, test), test
    return CTData("Ellipses", *(ellipses(n, size, seed) for seed, n in enumerate(counts, 101)))


def head_data(size: int = 128) -> CTData:
    """Ranges of slices from one patient. Each scanned slice is scanned eight times, with new noise."""
    slices = head_ct(size)
    sets = {name: torch.cat([slices[list(each)] for each in ranges]) for name, ranges in HEAD_RANGES.items()}
    sets["scanned"] = sets["scanned"].repeat(8, 1, 1, 1)
    return CTData("Head CT, one patient", **sets)
