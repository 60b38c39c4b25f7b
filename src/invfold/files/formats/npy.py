"""NumPy's .npy, mapped so that a stack is read one item at a time."""

from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from invfold.errors import InvfoldError
from invfold.files.stored import NUMERIC_KINDS, Shape, Stored


def read_header(file: IO[bytes]) -> tuple[Shape, np.dtype]:
    first = npy_format.read_magic(file) == (1, 0)
    shape, _, dtype = (npy_format.read_array_header_1_0 if first else npy_format.read_array_header_2_0)(file)
    return shape, dtype


def open_stored(path: Path, key: str | None) -> Stored:
    with open(path, "rb") as file:
        shape, dtype = read_header(file)
    if dtype.kind not in NUMERIC_KINDS:
        what = "pickled objects, which could run code" if dtype.hasobject else f"values of type {dtype}"
        raise InvfoldError(f"it holds {what}. Save a plain numeric array.")
    # A new map for each read: pages that stay mapped would count as memory in use.
    mapped = lambda: np.load(path, mmap_mode="r", allow_pickle=False)
    mapped()  # Fails if the file is shorter than its header says.
    return Stored(shape, lambda index: mapped()[index])


def write(path: Path, values: np.ndarray, like: Path | None, key: str | None) -> None:
    with open(path, "wb") as file:
        np.save(file, values)
