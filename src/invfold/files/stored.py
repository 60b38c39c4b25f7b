"""What every format shares: an array not yet read, the choice among several, and the size limit."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from invfold.errors import InvfoldError

MAX_ENTRIES = 2**30
DEFAULT_KEY = "data"
NUMERIC_KINDS = "biufc"

Shape = tuple[int, ...]
Index = tuple[int | slice, ...]


@dataclass(frozen=True)
class Stored:
    """An array in a file.

    Attributes:
        shape: Its shape, as `read_array` returns it.
        read: Gives the part at an index; `()` is the whole.
        stack_axis: The axis along which this format stacks items; None for a single picture.
        key: Its name in the file, if the format has names.
    """

    shape: Shape
    read: Callable[[Index], np.ndarray]
    stack_axis: int | None = 0
    key: str | None = None


def refuse_large(shape: Sequence[int]) -> None:
    if math.prod(int(n) for n in shape) > MAX_ENTRIES:
        raise InvfoldError(
            f"an array of shape {tuple(shape)} is past the limit of {MAX_ENTRIES:,} entries at once. "
            "Split it, or save it as .npy or HDF5 and read it as a stack."
        )


def read_whole(shape: Sequence[int], decode: Callable[[], np.ndarray]) -> Callable[[Index], np.ndarray]:
    """A `Stored.read` for a format that cannot be read in part: decodes once, on first use."""
    refuse_large(shape)
    decoded = cache(decode)
    return lambda index: decoded()[index]


def choose(shapes: dict[str, Shape], key: str | None) -> str:
    """The name that `key` picks among a file's numeric arrays. Scalars beside one array do not count."""
    if not shapes:
        raise InvfoldError("it holds no dense numeric array. Save the data as one.")
    if key is None:
        arrays = [name for name, shape in shapes.items() if math.prod(shape) > 1] or list(shapes)
        if len(arrays) == 1:
            return arrays[0]
    elif found := [name for name in (key, key.lstrip("/")) if name in shapes]:
        return found[0]
    choices = ", ".join(f"{name!r} {shape}" for name, shape in list(shapes.items())[:30])
    cause = "it holds several arrays" if key is None else f"it has no numeric array {key!r}"
    more = f" and {len(shapes) - 30} more" if len(shapes) > 30 else ""
    raise InvfoldError(f"{cause}. Choose with key= (--key) among {choices}{more}.")


def quantize(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Round to an integer type, and clip to its range rather than wrap around."""
    require_real_and_finite(values)
    limits = np.iinfo(dtype)
    return np.rint(values.astype(np.float64)).clip(limits.min, limits.max).astype(dtype)


def require_real_and_finite(values: np.ndarray) -> None:
    if np.iscomplexobj(values) or not np.isfinite(values).all():
        raise InvfoldError("this format holds only real, finite values. Write .npy or HDF5 instead.")


@contextmanager
def explained(verb: str, path: Path, remedy: str = "") -> Iterator[None]:
    """Name the file in any failure. The libraries raise dozens of types for a damaged one."""
    try:
        yield
    except InvfoldError as error:
        raise InvfoldError(f"Cannot {verb} {path}: {error}") from error
    except (FileNotFoundError, PermissionError) as error:
        raise InvfoldError(f"Cannot {verb} {path}: {error.strerror or error}. Check the path.") from error
    except Exception as error:
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise InvfoldError(f"Cannot {verb} {path}: {cause}. {remedy}".strip()) from error


def reading(path: Path) -> Any:
    return explained("read", path, "The file may be truncated, or not what its name says: save it again.")
