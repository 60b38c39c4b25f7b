"""HDF5, as LoDoPaB-CT and fastMRI use it."""

from pathlib import Path

import h5py
import numpy as np

from invfold.files.stored import DEFAULT_KEY, NUMERIC_KINDS, Index, Shape, Stored, choose

# h5py itself turns fields (r, i) into complex numbers. MATLAB and ISMRMRD use these names.
COMPLEX_FIELDS = ("real", "imag")


def is_numeric(node: object) -> bool:
    return (
        isinstance(node, h5py.Dataset)
        and node.shape is not None
        and (node.dtype.kind in NUMERIC_KINDS or node.dtype.names == COMPLEX_FIELDS)
    )


def numeric_shapes(file: h5py.File) -> dict[str, Shape]:
    names: list[str] = []
    file.visit(names.append)
    return {name: node.shape for name in names if is_numeric(node := file[name])}


def read_part(path: Path, name: str, index: Index) -> np.ndarray:
    with h5py.File(path, "r") as file:
        values = file[name][index]
    if values.dtype.names:
        return values["real"] + np.complex64(1j) * values["imag"]
    return values


def open_stored(path: Path, key: str | None) -> Stored:
    with h5py.File(path, "r") as file:
        # Asked for by name, an array may lie behind a link, which a listing leaves out.
        shapes = {key: file[key].shape} if key and is_numeric(file.get(key)) else numeric_shapes(file)
    name = choose(shapes, key)
    return Stored(shapes[name], lambda index: read_part(path, name, index), key=name)


def write(path: Path, values: np.ndarray, like: Path | None, key: str | None) -> None:
    with h5py.File(path, "w") as file:
        file[key or DEFAULT_KEY] = values
