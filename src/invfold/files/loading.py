"""Open whatever invfold saved."""

from pathlib import Path
from typing import Any

from invfold.atomic import PathLike
from invfold.errors import InvfoldError
from invfold.files.results import load_result
from invfold.files.stored import reading

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def load(path: PathLike) -> Any:
    """Restore a saved audit, uncertainty manifold or projector, on the CPU. Nothing is unpickled.

    Raises:
        InvfoldError: If the file is missing, damaged, from a newer invfold, or not invfold's.
    """
    if Path(path).is_dir():
        raise InvfoldError(f"{path} is a folder. Name a file, or read a run with invfold.Comparison.load.")
    with reading(Path(path)), open(path, "rb") as file:
        signature = file.read(len(_HDF5_SIGNATURE))
    if signature == _HDF5_SIGNATURE:
        return load_result(path)
    from invfold.files.weights import load_projector

    return load_projector(path)
