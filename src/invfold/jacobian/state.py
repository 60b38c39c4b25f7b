"""Find the Python state that a solver can reach, and put it back after a call.

A solver is any callable, so its model hides in closures, globals, attributes and containers.
Numbers overwritten inside tensors are not this module's job: `dispatch.Watch` undoes those.
"""

import functools
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# Past these, what is reached is a data set and no solver state. The solver's own objects come first.
_MOST_OBJECTS = 100_000
_LARGEST_ARRAY = 2**26
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_MISSING = object()


class Snapshot:
    """The state reachable from `root`, as it is now.

    Attributes:
        modules: The torch modules that were reached.
    """

    def __init__(self, root: Any) -> None:
        self.modules: list[nn.Module] = []
        self._containers: list[tuple[Any, Any]] = []
        self._bindings: list[tuple[Callable[[], Any], Callable[[Any], None], Any]] = []
        self._tensors: list[tuple[Tensor, Tensor, Tensor | None, bool]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._generators: list[tuple[Any, Any]] = []
        seen: dict[int, Any] = {}
        waiting = deque([root])
        while waiting and len(seen) < _MOST_OBJECTS:
            item = waiting.popleft()
            if type(item) not in _PLAIN and id(item) not in seen:
                seen[id(item)] = item
                waiting.extend(self._save(item))

    def restore(self) -> tuple[bool, bool]:
        """Undo all changes. Returns whether any number had changed, and whether any generator had drawn."""
        changed = False
        for container, saved in self._containers:
            if not _same_items(container, saved):
                changed |= _matters(saved, container if isinstance(container, dict) else list(container))
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(saved)
        for get, put, saved in self._bindings:
            if get() is not saved:
                changed |= _matters(saved, get())
                put(saved)
        for tensor, data, grad, requires_grad in self._tensors:
            if tensor.layout == torch.strided and not _same_memory(tensor, data):
                changed, tensor.data = True, data
            if tensor.is_leaf and tensor.grad is not grad:
                tensor.grad = grad
            if tensor.is_leaf and tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
        for array, saved in self._arrays:
            if array.tobytes() != saved.tobytes():
                changed, array[...] = True, saved
        drew = False
        for generator, saved in self._generators:
            if not same_generator_state(generator_state(generator), saved):
                drew = True
                _set_generator_state(generator, saved)
        return changed, drew

    def _save(self, item: Any) -> Iterable[Any]:
        """Save the state of `item` itself, and return what it leads to."""
        if isinstance(item, dict):
            self._containers.append((item, dict(item)))
            return item.values() if type(item) is dict else [*item.values(), *_attributes(item)]
        if isinstance(item, list | set | deque):
            self._containers.append((item, list(item)))
            return item
        if isinstance(item, tuple | frozenset):
            return item
        if isinstance(item, Tensor):
            self._tensors.append((item, item.data, item.grad if item.is_leaf else None, item.requires_grad))
        elif isinstance(item, np.ndarray):
            if item.flags.writeable and item.nbytes <= _LARGEST_ARRAY and not isinstance(item, np.memmap):
                self._arrays.append((item, item.copy()))
        elif isinstance(item, torch.Generator | np.random.Generator | np.random.RandomState | random.Random):
            with suppress(NotImplementedError):  # The system's generator has no state to hold.
                self._generators.append((item, generator_state(item)))
        elif isinstance(item, types.FunctionType):
            return self._save_function(item)
        elif isinstance(item, types.MethodType):
            return item.__self__, item.__func__
        elif isinstance(item, functools.partial):
            return item.func, item.args, item.keywords
        elif isinstance(item, type | types.ModuleType):
            return self._save_namespace(item) if _is_users(item) else ()
        elif isinstance(item, types.SimpleNamespace) or not _is_infrastructure(type(item)):
            if isinstance(item, nn.Module):
                self.modules.append(item)
            slots = [name for kind in type(item).__mro__ for name in vars(kind).get("__slots__", ())]
            return [*_attributes(item), type(item), *(self._bind_attribute(item, name) for name in slots)]
        return ()

    def _save_function(self, function: types.FunctionType) -> list[Any]:
        reached = [function.__defaults__, function.__kwdefaults__, vars(function)]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # An empty cell.
                reached.append(self._bind_attribute(cell, "cell_contents"))
        if not function.__code__.co_filename.startswith(_INSTALLED):
            scope = function.__globals__
            for name in _names(function.__code__) & scope.keys():
                self._bindings.append(
                    (
                        functools.partial(scope.get, name),
                        functools.partial(scope.__setitem__, name),
                        scope[name],
                    )
                )
                reached.append(scope[name])
        return reached

    def _save_namespace(self, owner: Any) -> list[Any]:
        names = [name for name in vars(owner) if name == "__call__" or not name.startswith(("__", "_abc"))]
        plain = [name for name in names if not hasattr(type(vars(owner)[name]), "__get__")]
        functions = [getattr(vars(owner)[name], "__func__", vars(owner)[name]) for name in names]
        return [
            *(self._bind_attribute(owner, n) for n in plain),
            *functions,
            *getattr(owner, "__bases__", ()),
        ]

    def _bind_attribute(self, owner: Any, name: str) -> Any:
        saved = getattr(owner, name, _MISSING)
        if saved is _MISSING or name in ("__dict__", "__weakref__"):
            return None
        get = functools.partial(getattr, owner, name, None)
        self._bindings.append((get, functools.partial(setattr, owner, name), saved))
        return saved


def _attributes(item: Any) -> list[dict[str, Any]]:
    attributes = getattr(item, "__dict__", None)
    return [attributes] if isinstance(attributes, dict) else []


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> frozenset[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def _is_users(owner: Any) -> bool:
    """Whether a class or module comes from the user's own code."""
    module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    package = getattr(module, "__name__", "").partition(".")[0]
    if package == "invfold" or package in sys.stdlib_module_names:
        return False
    return not (getattr(module, "__file__", None) or "").startswith(_INSTALLED)


def _is_infrastructure(kind: type) -> bool:
    """Loggers, streams, locks and progress bars must not be wound back."""
    package = (kind.__module__ or "").partition(".")[0]
    shared = package in sys.stdlib_module_names or package in ("tqdm", "rich", "_pytest", "h5py")
    return shared or kind.__module__.startswith(("torch._ops", "torch._dynamo.backends", "torch._C"))


def _same_items(container: Any, saved: Any) -> bool:
    if len(container) != len(saved):
        return False
    if isinstance(container, dict):
        return container.keys() == saved.keys() and all(map(is_, container.values(), saved.values()))
    return all(map(is_, container, saved))


def _matters(old: Any, new: Any) -> bool:
    """Whether a change is worth telling. Libraries set flags, and rebind equal copies, on every call."""
    if old is new or isinstance(new, bool | str):
        return False
    if isinstance(old, dict) and isinstance(new, dict):
        return any(_matters(old.get(key), new[key]) for key in new)
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) != len(new) or any(map(_matters, old, new))
    if isinstance(old, Tensor) and isinstance(new, Tensor) and old.layout == new.layout == torch.strided:
        return old.shape != new.shape or not torch.equal(old.to(new), new)
    return isinstance(new, Tensor | np.ndarray | list) or (
        isinstance(new, int | float) and repr(old) != repr(new)
    )


def _same_memory(tensor: Tensor, data: Tensor) -> bool:
    return tensor.data_ptr() == data.data_ptr() and tensor.shape == data.shape


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def same_generator_state(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return all(same_generator_state(one[key], other[key]) for key in one)
    if isinstance(one, tuple) and isinstance(one[0], str):
        return all(map(same_generator_state, one, other))
    return bool(np.array_equal(one, other)) if isinstance(one, Tensor | np.ndarray) else one == other
