"""Open whatever invfold saved."""

from pathlib import Path
from typing import Any

from invfold.atomic import PathLike
from invfold.default_device import cpu_by_default
from invfold.errors import InvfoldError
from invfold.files.results import load_result
from invfold.files.stored import reading

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


@cpu_by_default()
def load(path: PathLike) -> Any:
    """Restore a saved audit, uncertainty manifold or projector, on the CPU. Nothing is unpickled.

    Raises:
        InvfoldError: If the file is missing, damaged, from a newer invfold, or not invfold's.
    """
    if Path(path).is_dir():
        raise InvfoldError(f"{path} is a folder. Name a file, or read a run with invfold.Comparison.load.")
    with reading(Path(path)), open(path, "rb") as file:
        start = file.read(9)
    if start.startswith(_HDF5_SIGNATURE):
        return load_result(path)
    if start[8:] != b"{":  # A safetensors file opens with eight bytes of length, and then JSON.
        raise InvfoldError(
            f"{path} is damaged, or is no result or projector that invfold saved. Name a file such as "
            "audit.h5, or read an array with invfold.read_array."
        )
    from invfold.files.weights import load_projector

    return load_projector(path)
