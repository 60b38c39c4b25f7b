"""Random ellipse images, drawn as in the adversarial projections paper."""

import numpy as np
import torch
from torch import Tensor

from invfold.default_device import cpu_by_default
from invfold.errors import InvfoldError


@cpu_by_default()
def ellipses(count: int, size: int = 128, seed: int = 0) -> Tensor:
    """Sums of about 50 random ellipses, each image rescaled to [0, 1], as (count, 1, size, size).

    Image i depends only on `seed` and i, and different seeds share no image.
    """
    if count < 1 or size < 2 or seed < 0:
        raise InvfoldError(
            f"Got count {count}, size {size} and seed {seed}. Give count >= 1, size >= 2 and seed >= 0."
        )
    return torch.stack([_phantom(size, np.random.default_rng([seed, i])) for i in range(count)])[:, None]


def _phantom(size: int, random: np.random.Generator) -> Tensor:
    count = max(random.poisson(50), 1)
    draws = [
        *random.uniform(-1, 1, (2, count)),
        *random.exponential(0.2, (2, count)),
        random.uniform(0, 2 * np.pi, count),
        random.uniform(-0.5, 0.5, count) * random.exponential(0.4, count),
    ]
    centre_x, centre_y, width, height, angle, value = torch.from_numpy(np.stack(draws)).float()[
        ..., None, None
    ]
    grid = (torch.arange(size, dtype=torch.float32) + 0.5) * (2 / size) - 1
    x, y = grid - centre_x, grid[:, None] - centre_y
    along = x * (angle.cos() / width) + y * (angle.sin() / width)
    across = y * (angle.cos() / height) - x * (angle.sin() / height)
    image = (value * (along.square_() + across.square_() <= 1)).sum(0)
    image -= image.min()
    return image / image.max() if image.any() else image
