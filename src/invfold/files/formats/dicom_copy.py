"""A new DICOM image with the geometry and units of another, and nothing about the patient."""

import hashlib
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.uid import SecondaryCaptureImageStorage, generate_uid
from pydicom.valuerep import format_number_as_ds

from invfold.errors import InvfoldError
from invfold.files.stored import quantize, require_real_and_finite

# A list of what to keep: no list of what to remove could cover private tags and free text.
_KEPT = {
    *("SOPClassUID", "Modality", "InstanceNumber", "PatientPosition", "PixelSpacing", "ImagerPixelSpacing"),
    *("SliceThickness", "SpacingBetweenSlices", "SliceLocation", "ImagePositionPatient"),
    *("ImageOrientationPatient", "WindowCenter", "WindowWidth", "RescaleType", "FrameTime"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence", "PixelMeasuresSequence"),
    *("PlanePositionSequence", "PlaneOrientationSequence", "FrameVOILUTSequence"),
}
_PRESENT_BUT_EMPTY = ("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyID")


def _kept(source: Dataset) -> Dataset:
    copy = Dataset()
    for keyword in _KEPT:
        if keyword in source:
            value = source[keyword].value
            setattr(copy, keyword, [_kept(part) for part in value] if source[keyword].VR == "SQ" else value)
    return copy


def _decimal(number: float) -> float:
    """The number as DICOM's 16 characters will hold it."""
    return float(format_number_as_ds(float(number)))


def _stored_values(values: np.ndarray, rescaling: Dataset, bits: int) -> tuple[np.ndarray, float, float]:
    """16-bit values, slope and intercept: the source's own where they fit, so that nothing is clipped."""
    values = values.astype(np.float64)
    slope = float(rescaling.get("RescaleSlope") or 1)
    intercept = float(rescaling.get("RescaleIntercept") or 0)
    steps = np.rint((values - intercept) / slope)
    for dtype in (np.int16, np.uint16):
        if bits <= 16 and np.iinfo(dtype).min <= steps.min() and steps.max() <= np.iinfo(dtype).max:
            return steps.astype(dtype), slope, intercept
    slope, intercept = _decimal(np.ptp(values) / 65535 or 1), _decimal(values.min())
    return quantize((values - intercept) / slope, np.uint16), slope, intercept


def derived_copy(source: Dataset, values: np.ndarray, rescaling: Dataset, folder: Path) -> Dataset:
    require_real_and_finite(values)
    copy = _kept(source)
    copy.setdefault("SOPClassUID", SecondaryCaptureImageStorage)
    copy.ImageType = ["DERIVED", "SECONDARY"]
    for keyword in _PRESENT_BUT_EMPTY:
        setattr(copy, keyword, "")
    # Hashed, so that slices written one by one into a folder still form a series.
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"):
        digest = hashlib.sha256(bytes(folder.resolve()) + f"{keyword}{source.get(keyword)}".encode())
        setattr(copy, keyword, generate_uid(entropy_srcs=[digest.hexdigest()]))
    kind = source.PhotometricInterpretation
    if "DoseGridScaling" in source:
        rescaling = Dataset()
        rescaling.RescaleSlope = source.DoseGridScaling
    if kind.startswith("MONOCHROME"):
        pixels, slope, intercept = _stored_values(values, rescaling, source.BitsAllocated)
        copy.RescaleSlope, copy.RescaleIntercept = format_number_as_ds(slope), format_number_as_ds(intercept)
    elif source.BitsAllocated > 16:
        raise InvfoldError("DICOM colour is written with 16 bits at most. Write .npy instead.")
    else:
        narrow = source.BitsAllocated == 8 and (kind != "PALETTE COLOR" or values.max() < 256)
        pixels, kind = quantize(np.moveaxis(values, -3, -1), np.uint8 if narrow else np.uint16), "RGB"
    copy.set_pixel_data(np.ascontiguousarray(pixels), kind, 8 * pixels.itemsize)
    return copy
