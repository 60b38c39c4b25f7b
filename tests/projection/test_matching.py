import pytest
import torch

from invfold.imaging.phantoms import ellipses
from invfold.projection.matching import match_surrogate
from invfold.seeding import seeded


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x + 0.2 * torch.randn_like(x),
        lambda x: torch.nn.functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    ],
    ids=["noise", "blur"],
)
def test_unpaired_sets_reveal_the_size_of_the_damage(spoil):
    clean, hidden = (5 * (ellipses(64, 24, seed) - 0.5) for seed in (0, 1))
    with seeded(0):
        estimates = spoil(hidden)
        match = match_surrogate(clean, estimates, lambda: True)
        imitated = match.surrogate(hidden)
    assert match.after < 0.3 * match.before
    assert 0.7 < (imitated - hidden).norm() / (estimates - hidden).norm() < 1.3
