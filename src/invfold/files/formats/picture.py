"""PNG and JPEG, scaled to [0, 1]: (height, width) if grey, (3, height, width) in colour."""

from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image, ImageOps

from invfold.errors import InvfoldError
from invfold.files.stored import Stored, quantize

_PNG_BIT_DEPTH = 24  # Its offset in the file.


def _pixels(path: Path) -> np.ndarray:
    """Unsigned integers, (channels, height, width), without alpha."""
    with Image.open(path, formats=("PNG", "JPEG")) as image:
        grey, indexed = Image.getmodebase(image.mode) == "L", image.mode == "P"
        if image.format == "PNG" and (content := path.read_bytes())[_PNG_BIT_DEPTH] == 16:
            # Pillow would keep only 8 bits of a 16-bit colour.
            pixels = imagecodecs.png_decode(content)
        else:
            if image.format != "PNG":
                ImageOps.exif_transpose(image, in_place=True)
            plain = image.mode in ("L", "RGB")
            pixels = np.asarray(image if plain else image.convert("LA" if grey else "RGBA"))
    planes = np.moveaxis(np.atleast_3d(pixels), -1, 0)
    if len(planes) < 3 or (indexed and (planes[:3] == planes[0]).all()):
        return planes[:1]
    return planes[:3]


def open_stored(path: Path, key: str | None) -> Stored:
    planes = np.ascontiguousarray(_pixels(path))  # Cheaper on integers than after scaling.
    values = (planes[0] if len(planes) == 1 else planes) / np.float32(np.iinfo(planes.dtype).max)
    return Stored(values.shape, values.__getitem__, stack_axis=None)


def write(path: Path, values: np.ndarray, like: Path | None, key: str | None) -> None:
    planes = values.reshape((1, 1, 1, *values.shape)[-3:]) if set(values.shape[:-3]) <= {1} else values
    if values.ndim < 2 or planes.ndim != 3 or len(planes) not in (1, 3):
        raise InvfoldError(
            f"a picture has shape (height, width) or (3, height, width), not {values.shape}. "
            "Write .npy or TIFF instead."
        )
    is_png = path.name.lower().endswith(".png")
    dtype = (_pixels(like).dtype if like else np.uint16) if is_png else np.uint8
    pixels = quantize(planes * np.float64(np.iinfo(dtype).max), dtype)
    pixels = np.ascontiguousarray(pixels[0] if len(pixels) == 1 else np.moveaxis(pixels, 0, -1))
    if is_png:
        path.write_bytes(imagecodecs.png_encode(pixels))
    else:
        Image.fromarray(pixels).save(path, "JPEG", quality=100, subsampling=0)
