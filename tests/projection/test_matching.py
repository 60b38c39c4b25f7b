import pytest
import skimage
import torch

from invfold.imaging.phantoms import ellipses
from invfold.projection.matching import match_surrogate
from invfold.seeding import seeded


def noise(x):
    return x + 0.2 * torch.randn_like(x)


def blur(x):
    return torch.nn.functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False)


def phantoms():
    return ellipses(64, 24, 0), ellipses(64, 24, 1)


def different_photographs():
    for names in (("camera", "coins", "brick", "grass"), ("text", "gravel", "moon")):
        photos = [torch.tensor(getattr(skimage.data, name)()) / 255 for name in names]
        tiles = torch.cat([photo.unfold(0, 24, 24).unfold(1, 24, 24).flatten(0, 1) for photo in photos])
        yield tiles[torch.randperm(len(tiles))[:64], None]


@pytest.mark.parametrize(
    ("sets", "spoil"), [(phantoms, noise), (phantoms, blur), (different_photographs, blur)]
)
def test_unpaired_sets_reveal_the_size_of_the_damage(sets, spoil):
    with seeded(1):
        clean, hidden = (5 * (images - 0.5) for images in sets())
        estimates = spoil(hidden)
        match = match_surrogate(clean, estimates, lambda: True)
        imitated = match.surrogate(hidden)
    assert match.after < 0.3 * match.before
    assert 0.7 < (imitated - hidden).norm() / (estimates - hidden).norm() < 1.3
