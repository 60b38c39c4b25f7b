"""MATLAB files, with the shape that MATLAB shows. A field of a struct has the key `name/field`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io

from invfold.files.formats import hdf5
from invfold.files.stored import (
    DEFAULT_KEY,
    NUMERIC_KINDS,
    Index,
    Stored,
    choose,
    read_whole,
)

_CLASSES = {"double", "single", "logical"} | {f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)}
# Text, a subsystem offset, then version 2 and the mark of little-endian order.
_HEADER_73 = b"MATLAB 7.3 MAT-file, HDF5 schema 1.00 .".ljust(116) + bytes(8) + b"\x00\x02IM"


def open_stored(path: Path, key: str | None) -> Stored:
    return _open_v73(path, key) if h5py.is_hdf5(path) else _open_v5(path, key)


def _open_v5(path: Path, key: str | None) -> Stored:
    listed = scipy.io.whosmat(path)
    shapes = {name: shape for name, shape, kind in listed if kind in _CLASSES}
    structs = [name for name, shape, kind in listed if kind == "struct" and shape == (1, 1)]
    fields: dict[str, np.ndarray] = {}
    if structs and key not in shapes:
        loaded = scipy.io.loadmat(path, variable_names=structs)
        fields = dict(pair for name in structs for pair in _numeric_fields(name, loaded[name]))
    shapes |= {name: values.shape for name, values in fields.items()}
    name = choose(shapes, key)

    def decode() -> np.ndarray:
        values = fields[name] if name in fields else scipy.io.loadmat(path, variable_names=[name])[name]
        values = values.toarray() if hasattr(values, "toarray") else values  # A sparse logical.
        # MATLAB packs whole doubles as integers. SciPy's mat_dtype would drop imaginary parts.
        packed = values.dtype.kind in "iu" and (name, shapes[name], "double") in listed
        return values.astype(np.float64) if packed else values

    return Stored(shapes[name], read_whole(shapes[name], decode), -1, name)


def _numeric_fields(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    if not isinstance(value, np.ndarray):
        return
    if value.dtype.kind in NUMERIC_KINDS:
        yield name, value
    elif value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _numeric_fields(f"{name}/{field}", value[field].item())


def _open_v73(path: Path, key: str | None) -> Stored:
    # HDF5 is row-major and MATLAB column-major, so the file lists the axes in reverse.
    with h5py.File(path, "r") as file:
        shapes = {
            name: shape[::-1]
            for name, shape in hdf5.numeric_shapes(file).items()
            if not name.startswith("#") and _is_matrix(file[name].attrs)
        }
    name = choose(shapes, key)

    def read(index: Index) -> np.ndarray:
        full = index + (slice(None),) * (len(shapes[name]) - len(index))
        return hdf5.read_part(path, name, full[::-1]).T

    return Stored(shapes[name], read, -1, name)


def _is_matrix(attributes: Any) -> bool:
    """Text, empty arrays and the parts of sparse matrices are stored as numbers too."""
    kind = attributes.get("MATLAB_class", "")
    return (
        kind.decode() if isinstance(kind, bytes) else kind
    ) in _CLASSES and "MATLAB_empty" not in attributes


def write(path: Path, values: np.ndarray, like: Path | None, key: str | None) -> None:
    name = (key or DEFAULT_KEY).rsplit("/", 1)[-1]
    # Version 5 cannot hold an array of 2 GB.
    if values.nbytes < 2**31 and not (like and h5py.is_hdf5(like)):
        with open(path, "wb") as file:
            scipy.io.savemat(file, {name: values})
        return
    values = np.ascontiguousarray(np.atleast_2d(values).T)
    real = values.real.dtype
    if np.iscomplexobj(values):
        values = values.view([(field, real) for field in hdf5.COMPLEX_FIELDS])
    with h5py.File(path, "w", userblock_size=512) as file:
        file[name] = values
        file[name].attrs["MATLAB_class"] = np.bytes_("double" if real == np.float64 else "single")
    with open(path, "rb+") as file:
        file.write(_HEADER_73)
