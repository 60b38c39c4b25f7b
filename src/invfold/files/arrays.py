"""Users' image and measurement files, to and from tensors."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from invfold.atomic import PathLike, atomic_path, refuse_existing
from invfold.default_device import cpu_by_default
from invfold.errors import InvfoldError
from invfold.files.formats import KNOWN, format_by_name, format_of
from invfold.files.formats.pytorch import to_numpy
from invfold.files.stored import NUMERIC_KINDS, Index, Stored, explained, reading, refuse_large


def read_array(path: PathLike, key: str | None = None) -> Tensor:
    """Read an image, volume or measurement.

    Reads .npy, .npz, HDF5, MATLAB, PNG, JPEG, TIFF, DICOM, NIfTI and tensor-only .pt. PNG and JPEG
    are scaled to [0, 1], and DICOM and NIfTI to their real units. A colour picture comes as
    (3, height, width) and a grey one as (height, width). Nothing is unpickled.

    Args:
        path: A file, or a folder that holds a DICOM series.
        key: The array's name, where the file holds several.

    Returns:
        A float32 or complex64 tensor, or one of double precision if the file has that.

    Raises:
        InvfoldError: If the file is missing, damaged, ambiguous, pickled, or past 2**30 entries.
    """
    return read_part(Path(path), open_stored(Path(path), key))


@cpu_by_default()
def write_array(
    path: PathLike, array: Any, like: PathLike | None = None, key: str | None = None, overwrite: bool = False
) -> None:
    """Write a tensor or NumPy array, atomically, so that `read_array` gives it back.

    PNG, JPEG and integer TIFF round the values and clip them to the format's range.

    Args:
        path: Its suffix chooses the format. Without a known one, `like` must be DICOM.
        array: Values in the units and layout of `read_array`.
        like: The file that the array came from. If it has the same format, its bit depth, units,
            key and geometry carry over; nothing about a patient does. If it is a DICOM series,
            `path` becomes a folder.
        key: The array's name, in `like` and in the new file.
        overwrite: Replace an existing file. A folder is never replaced.
    """
    target, source = Path(path), None if like is None else Path(like)
    refuse_existing(target, overwrite)
    module = format_by_name(target)
    if source is not None:
        stored, source_module = open_stored(source, key), _format(source)
        if module is None and source_module.__name__.endswith("dicom"):
            module = source_module
        key, source = stored.key or key, source if module is source_module else None
    if module is None:
        raise InvfoldError(
            f"Cannot tell which format {target} should have. End its name with one of {KNOWN}."
        )
    with explained("write", target):
        values = _floating(to_numpy(array) if isinstance(array, Tensor) else np.asarray(array))
    is_series = source is not None and source.is_dir()
    with (_new_folder if is_series else atomic_path)(target, overwrite) as draft, explained("write", target):
        module.write(draft, values, source, key)


@contextmanager
def _new_folder(path: PathLike, overwrite: bool) -> Iterator[Path]:
    """As `atomic_path`, for a folder. The old one may hold other files, so it is never replaced."""
    if os.path.lexists(path):
        raise InvfoldError(f"{path} exists, and a series needs a new folder. Choose another path.")
    draft = Path(path).with_name(f".{uuid.uuid4().hex[:12]}")
    try:
        yield draft
        with explained("write", Path(path)):
            draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def open_stored(path: Path, key: str | None) -> Stored:
    module = _format(path)
    with reading(path):
        return module.open_stored(path, key)


@cpu_by_default()
def read_part(path: Path, stored: Stored, index: Index = ()) -> Tensor:
    with reading(path):
        refuse_large([n for axis, n in enumerate(stored.shape) if not _is_picked(index, axis)])
        return torch.from_numpy(_floating(np.asarray(stored.read(index))))


def _is_picked(index: Index, axis: int) -> bool:
    return axis < len(index) and isinstance(index[axis], int)


def _format(path: Path) -> ModuleType:
    with reading(path):
        path.stat()
        if module := format_of(path):
            return module
        raise InvfoldError(f"its format is unknown. Save it as one of {KNOWN}. Pickles are never loaded.")


def _floating(values: np.ndarray) -> np.ndarray:
    """A copy in the byte order, layout and types that torch computes with."""
    if values.dtype.kind not in NUMERIC_KINDS:
        raise InvfoldError(f"its values have type {values.dtype}. Give plain numbers.")
    if values.size == 0:
        raise InvfoldError(f"the array is empty, with shape {values.shape}. Give one that has values.")
    size = values.dtype.itemsize
    if values.dtype.kind == "c":
        return np.array(values, np.complex128 if size > 8 else np.complex64, order="C")
    return np.array(values, np.float64 if values.dtype.kind == "f" and size > 4 else np.float32, order="C")
