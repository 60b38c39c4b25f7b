"""Files from `torch.save` that hold only tensors, alone or in dicts, lists and tuples."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import numpy as np
import torch

from invfold.errors import InvfoldError
from invfold.files.stored import Stored, choose


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    narrow = {torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
    return tensor.to(narrow.get(tensor.dtype, tensor.dtype)).numpy(force=True)


def _tensors(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        yield name, value
    elif isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(part, f"{name}/{key}" if name else str(key))


def open_stored(path: Path, key: str | None) -> Stored:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    except pickle.UnpicklingError:
        # Not chained: torch's message advises turning the protection off.
        raise InvfoldError(
            "it holds pickled objects other than tensors, which could run code, or it is damaged. "
            "Save the tensor alone with torch.save."
        ) from None
    tensors = dict(_tensors(content))
    name = "" if "" in tensors else choose({name: tuple(t.shape) for name, t in tensors.items()}, key)
    tensor = tensors[name]
    return Stored(tuple(tensor.shape), lambda index: to_numpy(tensor[index]), key=name or None)


def write(path: Path, values: np.ndarray, like: Path | None, key: str | None) -> None:
    tensor = torch.tensor(values)
    with open(path, "wb") as file:
        torch.save({key: tensor} if key else tensor, file)
