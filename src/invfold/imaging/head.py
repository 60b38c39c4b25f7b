"""One patient's head CT, from the InVesalius examples (GPL-2; Debian's `invesalius-examples`)."""

import math
import tarfile

import numpy as np
import torch
from torch import Tensor

from invfold.atomic import PathLike
from invfold.errors import InvfoldError

HEAD_CT = "/usr/share/doc/invesalius-examples/examples/Cranium.inv3"
_SHAPE = 108, 256, 256
_AIR, _DENSE_BONE = -1000, 2000


def head_ct(size: int = 128, path: PathLike = HEAD_CT) -> Tensor:
    """The 108 axial slices, as (108, 1, size, size), with -1000 to 2000 HU mapped to [0, 1].

    Args:
        size: The side in pixels, at most 256. Smaller slices are area averages.
        path: The file `Cranium.inv3`.
    """
    if not 2 <= size <= _SHAPE[-1]:
        raise InvfoldError(f"The size is {size}. The slices have 256 pixels a side: give 2 to 256.")
    try:
        with tarfile.open(path) as archive:
            (member,) = (each for each in archive if each.isfile() and each.name.endswith("/matrix.dat"))
            stream = archive.extractfile(member)
            assert stream is not None
            units = np.frombuffer(stream.read(2 * math.prod(_SHAPE) + 2), "<i2").reshape(_SHAPE)
    except (OSError, EOFError, ValueError, tarfile.TarError) as error:
        raise InvfoldError(
            f"Cannot read the head CT at {path}: {error}. "
            "Install Debian's invesalius-examples, or give the path of its Cranium.inv3."
        ) from error
    slices = (torch.from_numpy(units.astype(np.float32))[:, None] - _AIR) / (_DENSE_BONE - _AIR)
    return torch.nn.functional.adaptive_avg_pool2d(slices.clamp(0, 1), size)
