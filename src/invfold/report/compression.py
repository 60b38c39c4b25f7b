"""Fit many similar images into a page: principal components, rounded and deflated."""

import base64
import zlib
from typing import Any

import numpy as np

TARGET_ERROR = 0.005  # Relative, for each frame, where the budget allows.
MAX_RANK = 96  # The browser mixes this many images at each move of the pointer.
LARGEST_CODE = 2**15 - 1


def pack(array: np.ndarray, step: float = 0.0) -> tuple[dict[str, Any], np.ndarray]:
    """Round to 16-bit multiples of at least `step`. Returns what explorer.js unpacks, and what it gets."""
    step = max(step, float(np.abs(array).max(initial=0)) / LARGEST_CODE) or 1.0
    codes = np.rint(array / step).astype("<i2")
    # With the sign in the lowest bit, and low bytes apart from high ones, small codes deflate well.
    zigzag = ((codes << 1) ^ (codes >> 15)).ravel().view(np.uint8)
    deflate = zlib.compressobj(strategy=zlib.Z_RLE)
    data = deflate.compress(zigzag.reshape(-1, 2).T.tobytes()) + deflate.flush()
    return {"step": step, "data": base64.b64encode(data).decode()}, codes * step


def compress(frames: np.ndarray, budget: float) -> tuple[dict[str, Any], float]:
    """Write frames (n, values) as norms * (weights @ basis), in about `budget` characters.

    Returns:
        The three factors, and the largest relative error of a frame.
    """
    norms = np.linalg.norm(frames, axis=1)
    # Unit frames, so that a small change is kept as well as a large one.
    frames = (frames / np.where(norms > 0, norms, 1)[:, None]).astype(np.float32)
    _, vectors = np.linalg.eigh((frames @ frames.T).astype(np.float64))
    weights = vectors[:, ::-1][:, :MAX_RANK].astype(np.float32)
    basis = weights.T @ frames
    energies = np.square(basis).sum(1)
    tolerance = TARGET_ERROR
    while True:
        # Rounding adds tolerance^2 to a component's energy, so a weaker one is not worth its bytes.
        kept = energies > tolerance**2
        packed_weights, rounded_weights = pack(weights[:, kept])
        packed_basis, rounded_basis = pack(basis[kept], tolerance * (12 / frames.shape[1]) ** 0.5)
        excess = (len(packed_weights["data"]) + len(packed_basis["data"])) / budget
        if excess <= 1 or not kept.any():
            break
        tolerance *= min(1.25 * excess, 4)
    restored = rounded_weights.astype(np.float32) @ rounded_basis.astype(np.float32)
    error = float(np.linalg.norm(restored - frames, axis=1).max())
    return {"norms": norms.tolist(), "weights": packed_weights, "basis": packed_basis}, error
