"""NIfTI, scaled to real units, with nibabel's axes: (x, y, z), so slices lie along the last."""

from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from invfold.errors import InvfoldError
from invfold.files.stored import Stored, read_whole

_FREE_TEXT = ("descrip", "aux_file", "db_name", "intent_name")


def open_stored(path: Path, key: str | None) -> Stored:
    image: Any = nibabel.load(path, mmap=False)
    proxy, shape = image.dataobj, tuple(int(n) for n in image.shape)

    def real_units(values: np.ndarray) -> np.ndarray:
        # nibabel scales in float64 whatever the file's precision.
        return values.astype(np.float32) if proxy.dtype.kind in "iu" or proxy.dtype == "f4" else values

    if path.name.lower().endswith(".gz"):
        read = read_whole(shape, lambda: real_units(np.asarray(proxy)))
    elif path.stat().st_size < proxy.offset + proxy.dtype.itemsize * np.prod(shape, dtype=float):
        raise InvfoldError("it is truncated. Copy or save it again.")
    else:
        read = lambda index: real_units(proxy[index])
    return Stored(shape, read, -1 if len(shape) > 2 else None)


def write(path: Path, values: np.ndarray, like: Path | None, key: str | None) -> None:
    image: Any
    if like:
        source: Any = nibabel.load(like)
        image = type(source)(values, source.affine, source.header)
        image.set_data_dtype(values.dtype)
        # Converters copy patient details into these.
        image.header.extensions.clear()
        for field in set(_FREE_TEXT) & set(image.header):
            image.header[field] = b""
    else:
        image = nibabel.Nifti1Image(values, np.eye(4))
    image.to_file_map({"image": nibabel.FileHolder(str(path))})
