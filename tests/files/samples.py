"""Real files from packages, and small arrays to write in every way that users do."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import pydicom
import pytest

GREY = np.random.default_rng(0).integers(0, 256, (6, 8), dtype=np.uint8)
COLOUR = np.random.default_rng(1).integers(0, 256, (6, 8, 3), dtype=np.uint8)
STACK = np.random.default_rng(2).normal(size=(5, 6, 8)).astype(np.float32)
COMPLEX = STACK + 1j * STACK[::-1]
SLICES = np.random.default_rng(0).integers(-1000, 2000, (5, 6, 8)).astype(np.float32)


def packaged(package, *parts):
    return Path(str(files(package).joinpath(*parts)))


def dicom(name):
    """From pydicom or pydicom-data as installed, never from the network."""
    own = packaged("pydicom", "data", "test_files", name)
    return own if own.exists() else packaged("data_store", "data", name)


def make_series(folder, slices, uid="1.2.3", prefix="IM"):
    """Names and instance numbers both disagree with the order in space."""
    folder.mkdir(exist_ok=True)
    for place, values in enumerate(slices):
        data = pydicom.dcmread(dicom("CT_small.dcm"))
        data.set_pixel_data((values + 1024).astype(np.int16), "MONOCHROME2", 16)
        data.SeriesInstanceUID, data.InstanceNumber = uid, 7 * place % len(slices)
        data.ImagePositionPatient = [0, 0, 2.5 * place - 5]
        data.save_as(folder / f"{prefix}{len(slices) - place}")
    return folder


def head_mri():
    path = Path("/usr/share/mricron/templates/ch2.nii.gz")
    if not path.exists():
        pytest.skip("Needs Debian's mricron-data")
    return path


def same(tensor, expected):
    np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)
