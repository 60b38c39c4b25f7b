"""The items of a data set: a name, a seed, a measurement, and perhaps a truth or a mask."""

import hashlib
import operator
import os
import re
from collections import Counter
from collections.abc import Mapping
from copy import copy
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from invfold.batch.importing import Reference, is_reference
from invfold.errors import InvfoldError
from invfold.files.collection import MAX_ITEMS, Collection, open_collection
from invfold.files.formats import suffix_of
from invfold.files.formats.pytorch import to_numpy
from invfold.seeding import seeded

Key = str | int | None


class Source:
    """One column of a data set: files, a sequence, or a reference to one, with a key into its items."""

    def __init__(self, data: Any, key: Key, axis: int | None) -> None:
        if isinstance(data, str) and is_reference(data):
            data = Reference.parse(data)
        elif isinstance(data, str | os.PathLike):
            data, key = open_collection(data, None if key is None else str(key), axis), None
        elif isinstance(data, Tensor) and axis:
            data = data.movedim(axis, 0)
        elif isinstance(data, np.ndarray) and axis:
            data = np.moveaxis(data, axis, 0)
        self.data, self.key = data, key
        loaded = self._loaded()
        indexable = hasattr(loaded, "__getitem__") and hasattr(loaded, "__len__")
        if not indexable or isinstance(loaded, Mapping) or getattr(loaded, "ndim", 1) == 0:
            raise InvfoldError(
                f"Cannot take items from a {type(loaded).__name__}. Give a folder, a stack, a list, "
                "or a Dataset that has a length (of a DataLoader, its .dataset)."
            )
        if not 0 < len(loaded) <= MAX_ITEMS:
            raise InvfoldError(f"The data set has {len(loaded):,} items. Give 1 to {MAX_ITEMS:,}.")
        self.names = loaded.names if isinstance(loaded, Collection) else [str(i) for i in range(len(loaded))]

    def item(self, index: int) -> Any:
        return self._loaded()[index]

    def only(self, indices: set[int]) -> "Source":
        """A copy to send to a worker: of data in memory, it holds these items alone."""
        part = copy(self)
        part.names = []
        if isinstance(self.data, Tensor):  # A view would take the whole storage along.
            part.data = {i: self.data[i].detach().clone() for i in indices}
        elif isinstance(self.data, np.ndarray | list | tuple):
            part.data = {i: self.data[i] for i in indices}
        return part

    def _loaded(self) -> Any:
        return self.data.load() if isinstance(self.data, Reference) else self.data


class Items:
    """Measurements, each with its own arguments for `audit`, such as a truth.

    `paired` gives each such argument's data and key; data of None is that of the measurements.
    An item's seed follows from its name, not from its place.
    """

    def __init__(
        self, data: Any, key: Key, paired: dict[str, tuple[Any, Key]], axis: int | None, seed: int
    ) -> None:
        self._y, self._seed = Source(data, key, axis), seed
        # A name that is not valid UTF-8 could not be written to a page.
        self.names: Any = [name.encode(errors="backslashreplace").decode() for name in self._y.names]
        self._paired: dict[str, Source] = {}
        self._in_same_item: set[str] = set()
        for name, (own, own_key) in paired.items():
            if own is None and own_key is None:
                continue
            self._paired[name] = Source(data if own is None else own, own_key, axis)
            _check_pairs(self._y, self._paired[name], name)
            if own is None and not isinstance(self._y.data, Collection):
                self._in_same_item.add(name)
        if isinstance(self._y.data, Collection):
            return
        first, _ = self.read(0)  # A wrong key fails here, and not once for each item.
        if key is None and not isinstance(self._y.data, list | tuple) and (parts := _parts(first)):
            raise InvfoldError(
                f"Each item has the parts {list(parts)}. Name the measurement with key= (--key) and the "
                "truth with truth_key= (--truth-key). For deepinv's pairs (x, y), these are 1 and 0."
            )

    def seed(self, index: int) -> int:
        """31 bits, which every generator takes and a spreadsheet shows in full."""
        return int.from_bytes(hashlib.sha256(f"{self._seed}/{self.names[index]}".encode()).digest()[:4]) >> 1

    def read(self, index: int) -> tuple[Any, dict[str, Any]]:
        """y and its own arguments. All are read under the item's seed, as a Dataset may draw noise."""
        with seeded(self.seed(index)):
            item = self._y.item(index)
        own = {}
        for name, source in self._paired.items():
            # One draw gives all parts of a Dataset's item, so that they belong together.
            with seeded(self.seed(index)):
                own[name] = _part(item if name in self._in_same_item else source.item(index), source.key)
        return _part(item, self._y.key), own

    def only(self, indices: set[int]) -> "Items":
        part = copy(self)
        part.names = {i: self.names[i] for i in indices}
        part._y = self._y.only(indices)
        part._paired = {name: source.only(indices) for name, source in self._paired.items()}
        return part


def digest(value: Any) -> str:
    """A fingerprint of the numbers in nested tensors."""
    hashed = hashlib.sha256()
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor | np.ndarray | np.number | int | float):
            values = np.ascontiguousarray(to_numpy(leaf) if isinstance(leaf, Tensor) else leaf)
            hashed.update(f"{values.dtype}{values.shape}".encode())
            hashed.update(values.data)
    return hashed.hexdigest()[:32]


def _parts(item: Any) -> dict[str, Any]:
    if isinstance(item, Mapping):
        return {str(name): part for name, part in item.items()}
    return {str(i): part for i, part in enumerate(item)} if isinstance(item, tuple | list) else {}


def _part(item: Any, key: Key) -> Any:
    if key is None:
        return item
    if str(key) not in (parts := _parts(item)):
        raise InvfoldError(f"An item has no part {key!r}. Its parts are {list(parts)}: choose one, or none.")
    return parts[str(key)]


def _check_pairs(y: Source, other: Source, name: str) -> None:
    if len(y.names) != len(other.names):
        raise InvfoldError(
            f"There are {len(y.names)} measurements and {len(other.names)} {name}s. Give one {name} for each"
            + (", or mask='nonzero' (--mask nonzero)." if name == "mask" else ".")
        )
    if not all(isinstance(s.data, Collection) and len(s.data.files) > 1 for s in (y, other)):
        return
    if len(y.data.files) != len(other.data.files):
        return  # Stacks against single files: only the order can pair them.
    marks = [_distinctive_words(source.data.files) for source in (y, other)]
    for first, second, *own in zip(y.data.files, other.data.files, *marks, strict=True):
        if own[0] != own[1]:
            raise InvfoldError(
                f"{first} would be paired with the {name} {second}. Give the two files of a pair the same "
                "name, apart from words that all in their folder share."
            )


def _distinctive_words(files: list[Path]) -> list[list[str]]:
    """In their own folders, `observation_007.h5` and `ground_truth_7.png` both come down to 7."""
    stems = (str(file)[: len(str(file)) - len(suffix_of(file.name))] for file in files)
    words = [re.findall(r"[1-9][0-9]*|0(?![0-9])|[^\W0-9_]+", stem.casefold()) for stem in stems]
    shared = reduce(operator.and_, map(Counter, words))
    return [sorted((Counter(own) - shared).elements()) for own in words]
