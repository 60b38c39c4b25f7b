"""NumPy's .npz: a zip archive of named .npy files."""

from pathlib import Path
from zipfile import ZipFile

import numpy as np

from invfold.errors import InvfoldError
from invfold.files.formats.npy import read_header
from invfold.files.stored import DEFAULT_KEY, NUMERIC_KINDS, Stored, choose, read_whole


def open_stored(path: Path, key: str | None) -> Stored:
    with ZipFile(path) as archive:
        headers = {n[:-4]: read_header(archive.open(n)) for n in archive.namelist() if n.endswith(".npy")}
    shapes = {name: shape for name, (shape, dtype) in headers.items() if dtype.kind in NUMERIC_KINDS}
    if not shapes and any(dtype.hasobject for _, dtype in headers.values()):
        raise InvfoldError("it holds pickled objects, which could run code. Save plain numeric arrays.")
    name = choose(shapes, key)

    def decode() -> np.ndarray:
        with np.load(path, allow_pickle=False) as arrays:
            return arrays[name]

    return Stored(shapes[name], read_whole(shapes[name], decode), key=name)


def write(path: Path, values: np.ndarray, like: Path | None, key: str | None) -> None:
    # Not np.savez, whose own argument names ("file") cannot be keys.
    with ZipFile(path, "w") as archive, archive.open(f"{key or DEFAULT_KEY}.npy", "w", force_zip64=True) as f:
        np.save(f, values)
