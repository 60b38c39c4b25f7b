"""DICOM in real units: one image, a multi-frame file, or a folder that holds a series."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.pixels import apply_color_lut, apply_modality_lut, get_decoder, pixel_array

from invfold.errors import InvfoldError
from invfold.files import formats
from invfold.files.formats.dicom_copy import derived_copy
from invfold.files.stored import Index, Stored, choose, read_whole, reading, refuse_large


def _header(path: Path) -> Dataset:
    """Large values, pixels among them, stay in the file until used. Parsing costs more than decoding."""
    return pydicom.dcmread(path, defer_size="4 KB", force=True)


def _shape(header: Dataset) -> tuple[int, ...]:
    if "Rows" not in header:
        raise InvfoldError("it holds no DICOM image, or is truncated. Choose a whole file with pixel data.")
    frames = _frames(header)
    colour = header.get("SamplesPerPixel", 1) == 3 or header.PhotometricInterpretation == "PALETTE COLOR"
    return (frames,) * (frames > 1) + (3,) * colour + (header.Rows, header.Columns)


def _frames(header: Dataset) -> int:
    return int(header.get("NumberOfFrames") or 1)


def _rescaling(header: Dataset, frame: int) -> Dataset:
    """Where a frame's rescaling is: enhanced files keep it with the frame, or shared by all."""
    own = header.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]
    for group in [*own, *header.get("SharedFunctionalGroupsSequence", [])]:
        if group.get("PixelValueTransformationSequence"):
            return group.PixelValueTransformationSequence[0]
    return header


def _decode(data: Dataset) -> np.ndarray:
    if "TransferSyntaxUID" not in data.file_meta:  # Old files come without the header that names it.
        implicit, little = data.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        data.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    syntax = data.file_meta.TransferSyntaxUID
    if not get_decoder(syntax).is_available:
        raise InvfoldError(f"{syntax.name} needs a decoder. Run: pip install python-gdcm")
    shape, pixels = _shape(data), pixel_array(data)
    if data.PhotometricInterpretation == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, data)[..., :3]
    if pixels.size != np.prod(shape):
        raise InvfoldError(
            f"its header promises shape {shape}, but it holds {pixels.shape}. Export it again."
        )
    if len(shape) - (_frames(data) > 1) == 3:
        return np.moveaxis(pixels, -1, -3)
    values = np.empty((_frames(data), *shape[-2:]), np.float32)
    for index, frame in enumerate(pixels.reshape(values.shape)):
        values[index] = apply_modality_lut(frame, _rescaling(data, index))
    if "DoseGridScaling" in data:
        values *= float(data.DoseGridScaling)
    return values.reshape(shape)


def _series(folder: Path, key: str | None) -> tuple[list[tuple[Path, Dataset]], tuple[int, ...], str]:
    """One series' files and headers in slice order, their shape together, and the series' key."""
    groups: dict[Any, list[tuple[Path, Dataset]]] = {}
    for path in sorted(folder.iterdir()):
        if path.is_file() and path.name[0] != "." and formats.format_of(path) is formats.format_of(folder):
            with reading(path):
                if "Rows" in (header := _header(path)):
                    groups.setdefault((header.get("SeriesInstanceUID"), _shape(header)), []).append(
                        (path, header)
                    )
                elif "Image" in header.file_meta.get("MediaStorageSOPClassUID", uid.UID("")).name:
                    raise InvfoldError("it is truncated. Copy it again.")
    _refuse_stumps(folder, [path for group in groups.values() for path, _ in group])
    if not groups:
        raise InvfoldError("it is a folder without DICOM images. Name one file, or read it as a data set.")
    # A series is named after its first file: its UID and description can identify a patient.
    by_name = {group[0][0].name: group for group in groups.values()}
    shapes = {name: (len(group), *_shape(group[0][1])) for name, group in by_name.items()}
    name = choose(shapes, key)
    return sorted(by_name[name], key=lambda pair: _position(pair[1])), shapes[name], name


def _refuse_stumps(folder: Path, slices: list[Path]) -> None:
    """A failed copy can leave a file that is named like a slice, but too short to be marked as DICOM."""
    pattern = lambda path: re.sub("[0-9]+", "0", path.name)
    patterns = set(map(pattern, slices))
    for path in folder.iterdir():
        if pattern(path) in patterns and path.is_file() and path.stat().st_size < 132:
            raise InvfoldError(f"{path.name} is truncated. Copy it again.")


def _position(header: Dataset) -> tuple[float, int]:
    """The distance along the slice's normal, then the instance number. File names follow neither."""
    cosines, corner = header.get("ImageOrientationPatient"), header.get("ImagePositionPatient")
    depth = np.cross(cosines[:3], cosines[3:]) @ np.array(corner, float) if cosines and corner else 0
    return float(depth), int(header.get("InstanceNumber") or 0)


def open_stored(path: Path, key: str | None) -> Stored:
    if not path.is_dir():
        header = _header(path)
        shape = _shape(header)
        return Stored(shape, read_whole(shape, lambda: _decode(header)), 0 if _frames(header) > 1 else None)
    files, shape, name = _series(path, key)
    refuse_large(shape)

    def read(index: Index) -> np.ndarray:
        values = np.empty(shape, np.float32)
        for position, (file, header) in enumerate(files):
            with reading(file):
                values[position] = _decode(header)
        return values[index]

    return Stored(shape, read, key=name)


def write(path: Path, values: np.ndarray, like: Path | None, key: str | None) -> None:
    if like is None:
        raise InvfoldError("DICOM needs a source for its geometry. Give like=, or write NIfTI or .npy.")
    files, shape = _series(like, key)[:2] if like.is_dir() else ([(like, h := _header(like))], _shape(h))
    if values.squeeze().shape != tuple(n for n in shape if n > 1):
        raise InvfoldError(f"the array has shape {values.shape} and {like} has {shape}. Write .npy instead.")
    if like.is_dir():
        path.mkdir(parents=True)
    for (file, header), image in zip(files, values.reshape(len(files), -1), strict=True):
        target = path / file.name if like.is_dir() else path
        copy = derived_copy(header, image.reshape(_shape(header)), _rescaling(header, 0), target.parent)
        copy.save_as(target, enforce_file_format=True)
