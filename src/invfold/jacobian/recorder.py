"""Turn the operations of one call into a tape. What does not depend on the input becomes a constant."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from invfold.jacobian import operations
from invfold.jacobian.aliasing import Memory
from invfold.jacobian.dispatch import Watch, running_statistics, traits, written_tensors
from invfold.jacobian.operations import Guard, OutOfPlace, SameDraw
from invfold.jacobian.tape import Node, Tape, Value, find, substitute

aten = torch.ops.aten

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_READS_ONLY_THE_SHAPE = _UNINITIALISED | {
    *("zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("new_zeros", "new_ones", "new_full", "is_same_size", "is_pinned", "_has_same_storage_numel"),
}
# Their results share memory with the argument, and Memory works out what they show.
_SAME_MEMORY = {"detach", "alias", "lift_fresh", "as_strided", "_reshape_alias"}
# Replacements that put no condition on the layout, which a replay may change.
_LAYOUT_FREE = {
    aten.view.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
    aten.view.dtype: operations.reinterpret,
    aten.view_as_complex.default: operations.as_complex,
    aten.view_as_real.default: operations.as_real,
    aten._conj.default: torch.conj_physical,
    aten._neg_view.default: aten.neg.default,
}
# The in-place operations that have a hand-written derivative rule under their pure name.
_PURE_TWINS = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.sub_.Tensor: aten.sub.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.div_.Tensor: aten.div.Tensor,
    aten.relu_.default: aten.relu.default,
}
_PLUMBING = tuple(str(Path(file).parent) for file in (__file__, torch.__file__, np.__file__))


class Recorder:
    """Listens to a `Watch`.

    Attributes:
        escapes: The source lines at which real numbers that depend on the input left torch.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.escapes: list[str] = []
        self._memory = Memory()
        self._inputs = [Value.like(tensor) for tensor in inputs]
        for tensor, value in zip(inputs, self._inputs, strict=True):
            self._memory.define(tensor, value)

    def tape(self, outputs: Sequence[Tensor]) -> Tape:
        values = [self._memory.read(output) for output in outputs]
        return Tape(self._inputs, self._memory.nodes, values).pruned()

    def operation(self, op: Any, args: Any, kwargs: Any, outlives: Callable[[Tensor], bool]) -> Any:
        memory, kind = self._memory, traits(op)
        written, statistics = written_tensors(op, args, kwargs), running_statistics(op, args)
        active = any(map(memory.is_active, find(Tensor, (*args, *kwargs.values()))))
        if not active or kind.only_relays or kind.name in _SAME_MEMORY or kind.name in _READS_ONLY_THE_SHAPE:
            for tensor in written + statistics:
                memory.before_write(tensor)
            result = op(*args, **kwargs)
            # Leftovers in fresh memory would make two records of one solver differ.
            return (
                result.zero_() if kind.name in _UNINITIALISED and result.layout == torch.strided else result
            )

        def read(tensor: Tensor) -> Value | None:
            if any(tensor is statistic for statistic in statistics):
                return None
            # Convolution weights can be large, and a replay makes its own packed copy.
            return memory.read(tensor, borrow=op is aten.convolution.default and outlives(tensor))

        keywords = {name: item for name, item in kwargs.items() if name not in kind.out_names}
        # The old contents of a copy's target are not read, so they must not be copied onto the tape.
        read_args = substitute(Tensor, read, args[1:2] if op is aten.copy_.default else args)
        read_kwargs = dict(zip(keywords, substitute(Tensor, read, keywords.values()), strict=True))
        for tensor in written + statistics:
            memory.before_write(tensor)

        pure = self._pure(op, args)
        if kind.random:
            device = find(Tensor, args)[0].device
            generator = kwargs.get("generator") or operations.default_generator(device)
            state = generator.get_state()
        result = op(*args, **kwargs)
        if kind.random and not torch.equal(state, generator.get_state()):
            pure = SameDraw(pure, device, state)

        if op is aten.copy_.default:
            memory.write(args[0], self._fit(read_args[0], args[0], args[1].device))
        else:
            call = Node(pure, read_args, read_kwargs, [])
            self._store(call, result, written, kind.dynamic_shape and _sized_by_input(call))
        return result

    def opaque(self, op: Any, tensor: Tensor, result: Tensor) -> None:
        if self._memory.is_active(tensor):
            self._store(Node(op, [self._memory.read(tensor)], {}, []), result, [], False)

    def escape(self, tensor: Tensor, where: str | None = None) -> None:
        if torch._C._has_storage(tensor) and self._memory.is_active(tensor):
            self._leave(operations.has_left_torch, [], {}, True, where)

    def _store(self, call: Node, result: Any, written: list[Tensor], dynamic_shape: bool) -> None:
        """Put `call` on the tape, and note which tensors hold its results."""
        memory = self._memory
        made = [tensor for tensor in find(Tensor, [result]) if not any(tensor is w for w in written)]
        if any(tensor.layout != torch.strided or tensor.is_quantized for tensor in made):
            self._leave(
                operations.has_left_torch, [], {}, True, f"{_users_line()}, as a sparse or packed tensor"
            )
            return
        if not written and not made:
            if result is not None:
                inexact = isinstance(result, float | complex)
                self._leave(Guard(call.op, result), call.args, call.kwargs, inexact)
            return
        call.outputs = [Value.like(tensor) for tensor in written + made]
        memory.nodes.append(call)
        for tensor, value in zip(written + made, call.outputs, strict=True):
            if any(tensor is target for target in written):
                is_out_variant = isinstance(call.op, torch._ops.OpOverloadPacket)
                memory.write(tensor, self._fit(value, tensor, None) if is_out_variant else value)
            else:
                memory.define(tensor, value)
            if dynamic_shape:
                memory.nodes.append(Node(Guard(Tensor.size, tensor.shape), [value], {}, []))

    def _fit(self, value: Value, target: Tensor, device: torch.device | None) -> Value:
        if (value.shape, value.dtype, device) == (target.shape, target.dtype, target.device):
            return value
        arguments = [value, list(target.shape), target.dtype, target.device]
        return self._memory.emit(operations.broadcast, arguments, Value.like(target))

    def _leave(self, guard: Any, args: Any, kwargs: Any, inexact: bool, where: str | None = None) -> None:
        self._memory.nodes.append(Node(guard, args, kwargs, []))
        if inexact and (line := where or _users_line()) not in self.escapes:
            self.escapes.append(line)

    @staticmethod
    def _pure(op: Any, args: Any) -> Any:
        kind = traits(op)
        if kind.out_names:
            return op.overloadpacket
        if not kind.written:
            return _LAYOUT_FREE.get(op, op)
        if op in _PURE_TWINS and torch.result_type(args[0], args[:2][-1]) == args[0].dtype:
            return _PURE_TWINS[op]
        return OutOfPlace(op, kind.written)


def _sized_by_input(call: Node) -> bool:
    """Of the operations whose result's shape depends on values, indexing does so only through masks."""
    masks = (value for value in call.inputs if value.dtype in (torch.bool, torch.uint8))
    return call.op is not aten.index.Tensor or any(mask.constant is None for mask in masks)


def _users_line() -> str:
    frame: Any = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def trace(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Tape:
    """The tape of one of invfold's own functions, on inputs that share no memory."""
    recorder = Recorder(inputs)
    with Watch(recorder).watching():
        outputs = function(*inputs)
    return recorder.tape(outputs)
