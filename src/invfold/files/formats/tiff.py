"""TIFF pictures and stacks, in the file's own units, with any colour axis before the rows."""

from pathlib import Path

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from invfold.errors import InvfoldError
from invfold.files.stored import Index, Stored, choose, quantize, read_whole, refuse_large

_COLOUR = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)


def _series(file: tifffile.TiffFile, key: str | None) -> tuple[list[tifffile.TiffPageSeries], str | None]:
    """The series that form the array, and their key. A stack written page by page has one a page."""
    series = file.series
    alike = len({(s.shape, s.dtype) for s in series}) == 1
    if key is None and alike and (len(series) == 1 or all(len(s) == 1 for s in series)):
        return series, None
    name = choose({str(i): s.shape for i, s in enumerate(series)}, key)
    return [series[int(name)]], name


def _refuse_truncated(file: tifffile.TiffFile) -> None:
    """tifffile only logs a broken chain of pages, and returns the stack up to the break."""
    handle, last = file.filehandle, file.pages[-1]
    handle.seek(file.pages.next_page_offset or 0)
    ends = handle.read(file.tiff.offsetsize) == bytes(file.tiff.offsetsize)
    # Past 4 GB, ImageJ lists one page and says in its description how many follow.
    promised = (file.imagej_metadata or {}).get("images", 0) * last.nbytes if last.is_contiguous else 0
    needed = max(promised, *(a + b for a, b in zip(last.dataoffsets, last.databytecounts, strict=True)))
    if not ends or needed > handle.size:
        raise InvfoldError("it is truncated. Copy or save it again.")


def _to_planes(
    values: np.ndarray, axes: str, page: tifffile.TiffPage, palette: np.ndarray | None
) -> np.ndarray:
    """Apply the palette, drop alpha, and put colour before the rows. `axes` names the last axes."""
    if palette is not None:
        return palette[0][values] if len(palette) == 1 else np.moveaxis(palette[:, values], 0, -3)
    if page.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind in "bu":
        values = (2**page.bitspersample - 1) - values
    if "S" not in axes:
        return values
    values = np.moveaxis(values, axes.index("S") - len(axes), -3)
    if page.photometric in _COLOUR:
        return values[..., :3, :, :]
    return values[..., 0, :, :] if values.shape[-3] == 2 and any(page.extrasamples) else values


def _is_stack_in_planes(file: tifffile.TiffFile, page: tifffile.TiffPage) -> bool:
    """By default, tifffile writes a stack of three or four slices as the planes of a colour picture."""
    return file.is_shaped and page.samplesperpixel > 1 and page.planarconfig == tifffile.PLANARCONFIG.SEPARATE


def _palette(file: tifffile.TiffFile, page: tifffile.TiffPage) -> np.ndarray | None:
    # ImageJ stores its display colours as a palette; the indices are the data.
    if page.photometric != PHOTOMETRIC.PALETTE or page.colormap is None or file.is_imagej:
        return None
    colours = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
    return (colours[:1] if (colours == colours[0]).all() else colours).astype(np.uint8)


def open_stored(path: Path, key: str | None) -> Stored:
    with tifffile.TiffFile(path) as file:
        _refuse_truncated(file)
        series, name = _series(file, key)
        page, axes = series[0].keyframe, series[0].axes
        if in_planes := _is_stack_in_planes(file, page):
            axes = axes.replace("S", "Q")
        palette = _palette(file, page)
        stored_shape = (len(series),) * (len(series) > 1) + series[0].shape
        page_numbers = [p.index for s in series for p in s if p is not None]
        one_file = not series[0].is_multifile
    refuse_large(page.shape)
    leading = stored_shape[: len(stored_shape) - page.ndim]
    shape = leading + _to_planes(np.zeros(page.shape, page.dtype), axes, page, palette).shape

    def decode() -> np.ndarray:
        with tifffile.TiffFile(path) as file:
            parts = [s.asarray() for s in _series(file, key)[0]]
        values = parts[0] if len(parts) == 1 else np.stack(parts)
        return _to_planes(values.reshape(stored_shape), axes, page, palette)

    whole = None

    def read(index: Index) -> np.ndarray:
        nonlocal whole
        if one_file and leading == (len(page_numbers),) and len(index) == 1 and isinstance(index[0], int):
            return _to_planes(tifffile.imread(path, key=page_numbers[index[0]]), axes, page, palette)
        whole = whole or read_whole(shape, decode)
        return whole(index)

    return Stored(shape, read, 0 if leading or in_planes else None, name)


def write(path: Path, values: np.ndarray, like: Path | None, key: str | None) -> None:
    colour = False
    if like:
        with tifffile.TiffFile(like) as file:
            page = _series(file, key)[0][0].keyframe
            palette = _palette(file, page)
            colour = page.photometric in _COLOUR and not _is_stack_in_planes(file, page)
        colour = colour or (palette is not None and len(palette) == 3)
        if page.dtype is not None and page.dtype.kind in "iu":
            values = quantize(values, page.dtype)
    if colour and values.shape[-3:-2] == (3,):
        tifffile.imwrite(path, np.moveaxis(values, -3, -1), photometric="rgb")
    else:
        tifffile.imwrite(path, values, photometric="minisblack")
