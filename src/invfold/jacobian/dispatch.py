"""Watch the ATen operations of a call. The only module that uses torch's semi-private modes.

This level lies below `no_grad`, `detach`, custom backward functions, autocast and TorchScript.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from invfold.jacobian.aliasing import storage_key
from invfold.jacobian.tape import find

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LAZY_KEYS = [getattr(torch._C.DispatchKey, name) for name in ("Conjugate", "Negative", "ZeroTensor")]
_LEAVES_TORCH = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "__reduce_ex__"}
# They read the tensors within a list as plain numbers, with no ATen operation.
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}


@dataclass(frozen=True)
class Traits:
    """What an operation's schema says about it."""

    name: str
    written: tuple[int, ...]
    out_names: tuple[str, ...]
    aliases: bool
    only_relays: bool
    composite: bool
    random: bool
    dynamic_shape: bool


@cache
def traits(op: Any) -> Traits:
    schema = op._schema
    writes = [a for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    only_relays = torch.Tag.inplace_view in op.tags
    return Traits(
        name=op.overloadpacket.__name__,
        written=tuple(i for i, a in enumerate(schema.arguments) if a in writes and not a.kwarg_only),
        out_names=tuple(a.name for a in writes if a.kwarg_only),
        aliases=any(result.alias_info is not None for result in schema.returns),
        only_relays=only_relays,
        composite=torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE),
        random=torch.Tag.nondeterministic_seeded in op.tags,
        dynamic_shape=torch.Tag.dynamic_output_shape in op.tags,
    )


def written_tensors(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors whose numbers the operation overwrites."""
    kind = traits(op)
    if kind.only_relays or not (kind.written or kind.out_names):
        return []
    targets = [args[i] for i in kind.written if i < len(args)] + [kwargs.get(n) for n in kind.out_names]
    return find(Tensor, targets)


def running_statistics(op: Any, args: Any) -> list[Tensor]:
    """Batch normalisation in train mode overwrites these, though its schema does not say so."""
    trains = traits(op).name in ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm") and args[5]
    return find(Tensor, args[3:5]) if trains else []


class Listener(Protocol):
    def operation(self, op: Any, args: Any, kwargs: Any, outlives: Callable[[Tensor], bool]) -> Any: ...
    def opaque(self, op: Any, tensor: Tensor, result: Tensor) -> None: ...
    def escape(self, tensor: Tensor) -> None: ...


class Watch(TorchDispatchMode):
    """Keeps a copy of each older tensor that the call overwrites, and tells a listener of every step."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled during a call, and the default would spend seconds on imports.

    def __init__(self, listener: Listener | None) -> None:
        super().__init__()
        self.listener = listener
        self.drew = False
        self._fresh: set[int | None] = set()
        self._backups: dict[int | None, tuple[Any, Any]] = {}
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Torch turns lazy conjugation off in here, but kernels such as pinv rely on it inside.
        conjugate, negative, zero = (torch._C._SetExcludeDispatchKeyGuard(key, False) for key in _LAZY_KEYS)
        with conjugate, negative, zero:
            if isinstance(func, torch._ops.HigherOrderOperator):
                return self._control_flow(func, args, kwargs or {})
            return self._operation(func, args, kwargs or {})

    def _control_flow(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.name() == "cond":
            with self:
                return (args[1] if args[0] else args[2])(*args[3])
        if self.listener is not None:
            for tensor in find(Tensor, args):
                self.listener.escape(tensor)
        return func(*args, **kwargs)

    def _operation(self, func: Any, args: Any, kwargs: Any) -> Any:
        kind = traits(func)
        if kind.composite:  # Only under inference_mode, which skips the level that splits these up.
            with self:  # `decompose` would prefer the compiler's slow forms, where those are loaded.
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        for tensor in written_tensors(func, args, kwargs) + running_statistics(func, args):
            if self._is_untouched(tensor):
                storage = tensor.untyped_storage()
                self._backups[storage._cdata] = (storage, storage.clone())
        if (generator := kwargs.get("generator")) is not None:
            self.drew = True
            self._generators.setdefault(generator._cdata, (generator, generator.get_state()))
        if self.listener is None:
            result = func(*args, **kwargs)
        else:
            result = self.listener.operation(func, args, kwargs, self._is_untouched)
        if not kind.aliases or kind.name == "lift_fresh":  # The latter ends torch.tensor(...).
            self.adopt(find(Tensor, [result]))
        return result

    def adopt(self, tensors: Any) -> None:
        """These belong to the call, which may overwrite them."""
        self._fresh.update(map(storage_key, tensors))

    @property
    def was_needed(self) -> bool:
        return bool(self._backups or self._generators)

    def undo(self) -> bool:
        """Put back what the call overwrote, and say whether there was any."""
        changed = False
        for storage, backup in self._backups.values():
            changed = changed or not torch.equal(_bytes(storage), _bytes(backup))
            if storage.nbytes() != backup.nbytes():
                storage.resize_(backup.nbytes())
            storage.copy_(backup)
        for generator, state in self._generators.values():
            generator.set_state(state)
        return changed

    def _is_untouched(self, tensor: Tensor) -> bool:
        key = storage_key(tensor)
        return key is not None and key not in self._fresh and key not in self._backups

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self, nullcontext() if self.listener is None else _Exits(self.listener):
            yield


def _bytes(storage: Any) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class _Exits(TorchFunctionMode):
    """Sees the ways out of torch that are no ATen operations."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.listener = listener

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _LEAVES_TORCH or name in _FROM_LISTS:
            read = args[:1] if name in _LEAVES_TORCH else [a for a in args if isinstance(a, list | tuple)]
            with _unwatched():
                for tensor in find(Tensor, read):
                    self.listener.escape(tensor)
        return func(*args, **(kwargs or {}))


@contextmanager
def _unwatched() -> Iterator[None]:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def call_as_one_operation(op: Any, compute: Callable[[], Tensor], tensor: Tensor) -> Tensor:
    """Run `compute` unseen. A recording holds it as `op(tensor)`."""
    mode = _get_current_dispatch_mode()
    with _unwatched():
        result = compute()
        if isinstance(mode, Watch):
            mode.adopt([result])
            if mode.listener is not None:
                mode.listener.opaque(op, tensor, result)
    return result
