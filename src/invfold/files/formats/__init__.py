"""One module a file format. Each has the same two functions:

- `open_stored(path, key) -> Stored`, which reads no more than it must to learn the shape;
- `write(path, values, like, key)`, where `like` is None or a file of that format.

To add a format, write its module and list its suffixes here.
"""

from importlib import import_module
from pathlib import Path
from types import ModuleType

SUFFIXES = {
    "npy": (".npy",),
    "npz": (".npz",),
    "hdf5": (".h5", ".hdf5", ".hdf", ".he5"),
    "matlab": (".mat",),
    "picture": (".png", ".jpg", ".jpeg"),
    "tiff": (".tif", ".tiff"),
    "dicom": (".dcm", ".dicom", ".ima"),
    "nifti": (".nii", ".nii.gz"),
    "pytorch": (".pt", ".pth"),
}
KNOWN = ", ".join(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)


def suffix_of(name: str) -> str:
    """The known suffix that ends `name`, in lower case, or an empty string."""
    return next((s for suffixes in SUFFIXES.values() for s in suffixes if name.lower().endswith(s)), "")


def format_by_name(path: Path) -> ModuleType | None:
    suffix = suffix_of(path.name)
    return next((_module(name) for name, suffixes in SUFFIXES.items() if suffix in suffixes), None)


def format_of(path: Path) -> ModuleType | None:
    """The format of an existing path. Scanners name DICOM files freely, and a series is a folder."""
    if path.is_dir():
        return _module("dicom")
    return format_by_name(path) or (_module("dicom") if has_dicom_mark(path) else None)


def has_dicom_mark(path: Path) -> bool:
    with open(path, "rb") as file:
        return file.read(132)[128:] == b"DICM" and path.name.upper() != "DICOMDIR"


def _module(name: str) -> ModuleType:
    # On demand: reading a PNG should not wait for pydicom, nibabel and SciPy.
    return import_module(f"{__name__}.{name}")
