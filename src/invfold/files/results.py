"""Results in HDF5: a group for each dataclass or container, a dataset for each tensor, JSON for the rest."""

import json
from dataclasses import fields, is_dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor

from invfold.atomic import PathLike, atomic_path
from invfold.errors import InvfoldError
from invfold.files.stored import reading, refuse_large

FORMAT = "invfold result"
VERSION = 1

# A file can only choose among the dataclasses of these modules. It never names code to import.
_RESULT_MODULES = ("invfold.jacobian.check", "invfold.stability.results", "invfold.uncertainty.results")
_SEQUENCES = {"tuple": tuple, "list": list}
# NumPy lacks these types, so they are stored in a wider one, which is exact.
_WIDER = {torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
_NARROW = {str(dtype): dtype for dtype in _WIDER}


def save_result(result: Any, path: PathLike, overwrite: bool = False) -> None:
    """Write an audit, or any other result of invfold, for `invfold.load` to restore."""
    if not _is_result(result):
        raise InvfoldError(
            f"Cannot save a {type(result).__name__}. Give a result of invfold, such as an Audit."
        )
    # The layout of HDF5 1.10 has checksums on its metadata, and is far smaller for many small arrays.
    with atomic_path(path, overwrite) as draft, h5py.File(draft, "w", libver=("v110", "v110")) as file:
        file.attrs.update(format=FORMAT, format_version=VERSION)
        _write_members(file, result, {})


def load_result(path: PathLike) -> Any:
    """Restore what `save_result` wrote, with its tensors on the CPU."""
    with reading(Path(path)), h5py.File(path, "r") as file:
        if file.attrs.get("format") != FORMAT:
            raise InvfoldError("it is HDF5, but no result of invfold. Read arrays with invfold.read_array.")
        if (version := file.attrs["format_version"]) != VERSION:
            raise InvfoldError(
                f"it has format version {version}, and this invfold reads {VERSION}. Upgrade it."
            )
        return _read(file, {})


@cache
def _result_class(name: str) -> Any:
    for module in _RESULT_MODULES:
        found = vars(import_module(module)).get(name)
        if is_dataclass(found) and found.__module__ == module:
            return found
    return None


def _is_result(value: Any) -> bool:
    return is_dataclass(value) and _result_class(type(value).__name__) is type(value)


def _is_json(value: Any) -> bool:
    """Whether JSON gives it back as it is: a tuple would return as a list, and a number key as text."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(part) for key, part in value.items())
    if isinstance(value, list):
        return all(map(_is_json, value))
    return value is None or isinstance(value, str | int | float)


def _identity(value: Any) -> Any:
    if isinstance(value, Tensor):  # `detach` makes a new object of the same numbers.
        view = (value.shape, value.stride(), value.dtype, value.is_conj(), value.is_neg())
        return (value.device, value.data_ptr(), *view)
    return id(value)


def _write(parent: h5py.Group, name: str, value: Any, written: dict[Any, Any]) -> None:
    if isinstance(value, np.generic):
        value = value.item()
    if _is_json(value):
        parent.attrs[name] = json.dumps(value)
    elif (identity := _identity(value)) in written:
        parent[name] = written[identity]  # A hard link.
    elif isinstance(value, Tensor | np.ndarray):
        written[identity] = _write_array(parent, name, value)
    else:
        written[identity] = parent.create_group(name)
        _write_members(written[identity], value, written)


def _write_array(parent: h5py.Group, name: str, value: Tensor | np.ndarray) -> h5py.Dataset:
    values = (
        value.to(_WIDER.get(value.dtype, value.dtype)).numpy(force=True)
        if isinstance(value, Tensor)
        else value
    )
    checked = values.ndim > 0 and values.size > 0
    chunks = values.shape if checked and values.nbytes < 2**26 else None
    dataset = parent.create_dataset(name, data=values, fletcher32=checked, chunks=chunks)
    dataset.attrs["_type"] = str(value.dtype) if isinstance(value, Tensor) else "numpy"
    return dataset


def _write_members(group: h5py.Group, value: Any, written: dict[Any, Any]) -> None:
    members: dict[Any, Any]
    kind = type(value).__name__
    if _is_result(value):
        members = {f.name: getattr(value, f.name) for f in fields(value) if not f.name.startswith("_")}
    elif isinstance(value, dict) and _is_json(list(value)):
        kind, members = "dict", dict(enumerate(value.values()))
        group.attrs["_keys"] = json.dumps(list(value))
    elif isinstance(value, tuple | list):
        kind, members = "tuple" if isinstance(value, tuple) else "list", dict(enumerate(value))
    else:
        raise InvfoldError(
            f"Cannot save the {kind} at {group.name}. Use tensors, containers and JSON values."
        )
    group.attrs["_type"] = kind
    for name, member in members.items():
        _write(group, str(name), member, written)


def _read(node: Any, loaded: dict[Any, Any]) -> Any:
    if node.id not in loaded:
        loaded[node.id] = _read_array(node) if isinstance(node, h5py.Dataset) else _read_group(node, loaded)
    return loaded[node.id]


def _read_array(dataset: h5py.Dataset) -> Any:
    refuse_large(dataset.shape)
    if dataset.external or dataset.is_virtual:
        raise InvfoldError(f"{dataset.name} points into another file, which no result does. Save it again.")
    values, kind = np.asarray(dataset[()]), dataset.attrs["_type"]
    if kind == "numpy":
        return values
    tensor = torch.from_numpy(values)
    return tensor.to(_NARROW.get(kind, tensor.dtype))


def _read_group(group: h5py.Group, loaded: dict[Any, Any]) -> Any:
    own = ("format", "format_version") if group.name == "/" else ()
    members = {
        name: json.loads(text) for name, text in group.attrs.items() if name[0] != "_" and name not in own
    }
    for name in group:
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            raise InvfoldError(f"{name} points elsewhere, which no result does. Save it again.")
        members[name] = _read(group[name], loaded)
    kind = group.attrs["_type"]
    if kind == "dict":
        return {key: members[str(i)] for i, key in enumerate(json.loads(group.attrs["_keys"]))}
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](members[str(i)] for i in range(len(members)))
    if (result_class := _result_class(kind)) is None:
        raise InvfoldError(f"it holds a {kind!r}, which this invfold does not know. Upgrade it.")
    return result_class(**members)
