"""Many arrays, in a folder or a stack, read one at a time."""

import glob
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from invfold.atomic import PathLike, refuse_existing
from invfold.errors import InvfoldError
from invfold.files.arrays import open_stored, read_part, write_array
from invfold.files.formats import KNOWN, has_dicom_mark, suffix_of
from invfold.files.stored import Stored, reading

MAX_ITEMS = 1_000_000


class Collection(Sequence[Tensor]):
    """A lazy sequence of tensors. Cheap to pickle: it holds paths, not data.

    Attributes:
        names: For each item, its file's name, followed by `[index]` if the file is a stack.
        files: The files, in order.
    """

    def __init__(self, files: list[Path], key: str | None, axis: int | None) -> None:
        self.files, self._key, self._axis = files, key, axis
        self._last: tuple[Path, Stored] | None = None
        self._items: list[tuple[Path, int | None]] = []
        for file in files:
            count = 1 if axis is None else self._length(file, axis)
            if len(self._items) + count > MAX_ITEMS:
                raise InvfoldError(
                    f"{file} takes the data past {MAX_ITEMS:,} items. Check the axis, or split it."
                )
            self._items += [(file, None if axis is None else i) for i in range(count)]
        # A pattern can match the same name in several folders.
        depth = next(
            n
            for n in range(1, 1 + max(len(f.parts) for f in files))
            if len({f.parts[-n:] for f in files}) == len(files)
        )
        self._relative = {file: "/".join(file.parts[-depth:]) for file in files}
        self.names = [self._relative[file] + ("" if i is None else f"[{i}]") for file, i in self._items]

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        file, position = self._items[index]
        stored = self._open(file)
        if position is None or self._axis is None:
            return read_part(file, stored)
        return read_part(file, stored, (slice(None),) * (self._axis % len(stored.shape)) + (position,))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_last": None}

    def write(self, folder: PathLike, items: Iterable[Tensor], overwrite: bool = False) -> list[Path]:
        """Write one new array for each item into `folder`, with the sources' names, formats and units.

        `items` may be lazy: it is read a file at a time, and only once no target is in the way.
        """
        targets = {file: Path(folder, name) for file, name in self._relative.items()}
        for target in targets.values():
            refuse_existing(target, overwrite)
        pairs: Iterator[tuple[Any, Tensor]] = zip(self._items, items, strict=True)
        for file, group in groupby(pairs, lambda pair: pair[0][0]):
            arrays = [array for _, array in group]
            array = arrays[0] if self._axis is None else torch.stack(arrays, self._axis)
            write_array(targets[file], array, like=file, key=self._key, overwrite=overwrite)
        return list(targets.values())

    def _open(self, file: Path) -> Stored:
        # The last file stays open, so that a compressed stack is decoded once and not for each item.
        last = self._last
        if last is None or last[0] != file:
            last = self._last = file, open_stored(file, self._key)
        return last[1]

    def _length(self, file: Path, axis: int) -> int:
        shape = self._open(file).shape
        if not -len(shape) <= axis < len(shape) or 0 in shape:
            raise InvfoldError(
                f"{file} has shape {shape}, so no items along axis {axis}. Choose another axis."
            )
        return shape[axis]


def open_collection(path: PathLike, key: str | None = None, axis: int | None = None) -> Collection:
    """Open a folder, a pattern such as `test_*.hdf5`, or a stack in one file.

    Args:
        path: Files come in natural order (2 before 10). Hidden files, subfolders and files of
            unknown formats are left out.
        key: The array's name, where each file holds several.
        axis: Split every file into items along this axis. By default each file of a folder or
            pattern is one item, and a single file is split as its format stacks: along the last
            axis for MATLAB and NIfTI, not at all for one picture, and otherwise along the first.
    """
    path = Path(path)
    if not names_many(path):
        axis = open_stored(path, key).stack_axis if axis is None else axis
        return Collection([path.absolute()], key, axis)
    with reading(path):
        found = path.iterdir() if path.is_dir() else map(Path, glob.glob(str(path)))
        files = sorted((file.absolute() for file in found if _is_data(file)), key=_natural)
    if not files:
        raise InvfoldError(
            f"Found no files to read in {path}. Give a folder of DICOM or {KNOWN} files, "
            "or a pattern such as 'folder/*/*.png' for its subfolders."
        )
    return Collection(files, key, axis)


def names_many(path: Path) -> bool:
    """Whether `path` is a folder or a pattern."""
    return path.is_dir() or (not path.exists() and any(mark in str(path) for mark in "*?["))


def _is_data(file: Path) -> bool:
    if file.name.startswith(".") or file.is_dir():
        return False
    # A broken link with a known suffix stays in, to fail by name rather than go missing.
    return bool(suffix_of(file.name)) or (file.is_file() and has_dicom_mark(file))


def _natural(file: Path) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", str(file).casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], str(file)
