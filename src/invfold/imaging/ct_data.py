"""The images of the CT comparison, in four sets that share none."""

from dataclasses import dataclass

import torch
from torch import Tensor

from invfold.imaging.head import head_ct
from invfold.imaging.phantoms import ellipses

# Each set has a range in each quarter of the head, so that all show jaw, sinuses and vault. Neighbouring
# slices are much alike: three lie between any that is trained on and any that is not.
HEAD_RANGES = {
    name: [range(quarter + first, quarter + first + count) for quarter in (0, 27, 54, 81)]
    for name, first, count in (("clean", 0, 6), ("scanned", 7, 6), ("test", 16, 4), ("validation", 21, 3))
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
