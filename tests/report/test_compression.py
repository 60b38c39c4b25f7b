import base64
import zlib

import numpy as np
import pytest

from invfold.report.compression import compress


def unpack(packed):
    low, high = np.frombuffer(zlib.decompress(base64.b64decode(packed["data"])), np.uint8).reshape(2, -1)
    codes = low + 256 * high.astype(int)
    return packed["step"] * np.where(codes % 2, -(codes + 1) // 2, codes // 2)


@pytest.mark.parametrize("scale", [1e-30, 1e4])
@pytest.mark.parametrize("budget, bound", [(1e6, 0.01), (30_000, 0.2)])
def test_the_budget_is_kept_and_the_stated_error_is_the_true_one(scale, budget, bound):
    random = np.random.default_rng(0)
    frames = random.normal(size=(30, 12)) * 0.5 ** np.arange(12) @ random.normal(size=(12, 5000))
    frames *= scale * np.logspace(-6, 0, 30)[:, None]
    factors, stated = compress(frames, budget)
    restored = unpack(factors["weights"]).reshape(30, -1) @ unpack(factors["basis"]).reshape(-1, 5000)
    errors = np.linalg.norm(restored * np.c_[factors["norms"]] - frames, axis=1) / np.linalg.norm(
        frames, axis=1
    )
    assert stated == pytest.approx(errors.max(), rel=1e-2) and stated < bound
    assert len(factors["weights"]["data"] + factors["basis"]["data"]) <= budget
