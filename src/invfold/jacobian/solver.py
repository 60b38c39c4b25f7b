"""The user's solver as a pure function: each call has the same state and noise, and leaves no trace."""

import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from invfold.default_device import callers_default
from invfold.errors import InvfoldError
from invfold.jacobian.dispatch import Watch
from invfold.jacobian.modes import callers_autocast, solver_modes
from invfold.jacobian.operations import default_generator
from invfold.jacobian.recorder import Recorder
from invfold.jacobian.space import Space, is_inexact, leaves, map_tensors
from invfold.jacobian.state import Snapshot, generator_state, same_generator_state
from invfold.jacobian.tape import Tape, building
from invfold.seeding import seeded

_DEPENDS_ON_MODE = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd, nn.RReLU)


class Recording(NamedTuple):
    outputs: list[Tensor]
    tape: Tape
    escapes: list[str]


class _Style(NamedTuple):
    numpy: bool
    grad: bool


class Solver:
    """Calls `function` on lists of tensors. Making one runs and records it at `y`.

    Attributes:
        first: That recording.
        domain: The space of y.
        codomain: The space of the output.
    """

    def __init__(self, function: Callable[[Any], Any], y: Any, seed: int) -> None:
        if not callable(function):
            raise InvfoldError(
                f"The solver is a {type(function).__name__}. Pass a callable from measurement to image."
            )
        self._function, self._y, self._seed = function, y, seed
        self._autocast, self._default_device = callers_autocast.get() or {}, callers_default()
        self._drew = self._python_drew = self._changed = self._needs_watch = False
        self._modules: list[nn.Module] = []
        self._structure: Any = None
        self.parts = _measurement(y)
        self.domain = Space(y)
        self.first = self._first_call()
        self.codomain = Space(self._structure)
        # Without guards the operations never vary, so one clean call vouches for the rest.
        self._needs_watch |= self.first.tape.has_guards

    def __call__(self, parts: Sequence[Tensor]) -> list[Tensor]:
        return self._checked(parts, record=False).outputs

    def record(self, parts: Sequence[Tensor]) -> Recording:
        return self._checked(parts, record=True)

    def stacked(self, width: int) -> "Solver":
        """The same function, on `width` copies of y along its first axis."""
        copies = iter(torch.cat([part] * width) for part in self.parts)
        return Solver(
            self._function, map_tensors(lambda _: next(copies), self._y, keep_types=True), self._seed
        )

    @property
    def notes(self) -> tuple[str, ...]:
        training = [module for module in self._modules if getattr(module, "training", False)]
        layers = sorted(
            {type(module).__name__ for module in training if isinstance(module, _DEPENDS_ON_MODE)}
        )
        drew = self._drew or (self._python_drew and self._depends_on_seed)
        may_drop_out = drew and any(module._parameters for module in training)
        notes = {
            f"The solver draws random numbers. Its noise was held fixed (seed {self._seed}), "
            "so the results describe one draw.": drew,
            "The solver keeps state between calls. Every call started from the state that it was in, "
            "and it was left so.": self._changed,
            f"The model is in train mode{' (' + ', '.join(layers) + ')' if layers else ''}, and was run so. "
            "Call model.eval() first if that is how it is deployed.": bool(layers) or may_drop_out,
        }
        return tuple(note for note, applies in notes.items() if applies)

    @cached_property
    def _depends_on_seed(self) -> bool:
        """Other threads draw from Python's generator too: a Dask worker's does on every heartbeat."""
        draws = (self._call(self.parts, record=False, reseed=shift).outputs for shift in range(1, 5))
        return not all(_agree(outputs, self.first.outputs) for outputs in draws)

    def _first_call(self) -> Recording:
        """Find how the solver wants to be called. Without a graph is cheapest, and only tensors record."""
        has_arrays = any(not isinstance(array, Tensor) for array in _arrays(self._y))
        found: dict[bool, tuple[_Style, Recording]] = {}
        errors = []
        for numpy in (True, False) if has_arrays else (False,):
            for grad in (False, True):
                self._style = _Style(numpy, grad)
                try:
                    found[numpy] = self._style, self._call(self.parts, record=True)
                    break
                except InvfoldError:
                    raise
                except Exception as error:
                    errors.append(error)
        if not found:
            raise _raised(errors[-1], "on the measurement", "Check that solver(y) runs.") from errors[-1]
        # y is what the solver takes, so tensors stand in for arrays only if they give the same result.
        as_given = found.get(True) or found[False]
        use_tensors = False in found and _agree(found[False][1].outputs, as_given[1].outputs)
        self._style, recording = found[False] if use_tensors else as_given
        if not all(output.isfinite().all() for output in recording.outputs):
            raise InvfoldError(
                "The solver's output holds NaN or infinity. Mend the solver or its input first."
            )
        return recording

    def _checked(self, parts: Sequence[Tensor], record: bool) -> Recording:
        try:
            recording = self._call(parts, record)
        except InvfoldError:
            raise
        except Exception as error:
            raise _raised(error, "on a perturbed measurement", "Make it accept inputs near y.") from error
        if [output.shape for output in recording.outputs] != self.codomain.shapes:
            raise InvfoldError(
                "The shape of the solver's output changes with the values in y. Return a fixed shape."
            )
        return recording

    def _call(self, parts: Sequence[Tensor], record: bool, reseed: int = 0) -> Recording:
        copies = [part.clone(memory_format=torch.contiguous_format) for part in parts]
        recorder = Recorder(copies) if record else None
        watch = Watch(recorder)
        watch.adopt(copies)
        argument = self._argument(copies, recorder)
        snapshot = Snapshot(self._function)
        _require_initialised(snapshot.modules)
        generators = (default_generator(self.domain.device), torch.default_generator, np.random, random)
        try:
            recurrent = any(isinstance(module, nn.RNNBase) for module in snapshot.modules)
            with seeded(self._seed + reseed), solver_modes(self.domain.device, self._autocast, recurrent):
                before = [generator_state(generator) for generator in generators]
                watching = watch.watching() if record or self._needs_watch else nullcontext()
                with (
                    torch.set_grad_enabled(self._style.grad),
                    building() if record else nullcontext(),
                    watching,
                    self._default_device,
                ):
                    result = self._function(argument)
                *same, python_same = map(same_generator_state, before, map(generator_state, generators))
                self._drew |= not all(same)
                self._python_drew |= not python_same
            outputs = _outputs(result)
            tape = recorder.tape(outputs) if recorder else Tape((), (), ())
            # Copied before the state is put back, since the output may be part of that state.
            outputs = [output.clone() for output in outputs]
            if self._structure is None:
                remaining = iter(outputs)
                self._structure = map_tensors(lambda _: next(remaining), result)
        finally:
            overwrote = watch.undo()
            changed, drew = snapshot.restore()
        self._needs_watch |= watch.was_needed
        self._changed |= changed or overwrote
        self._drew |= drew or watch.drew
        self._modules = snapshot.modules
        return Recording(outputs, tape, recorder.escapes if recorder else [])

    def _argument(self, parts: list[Tensor], recorder: Recorder | None) -> Any:
        remaining = iter(parts)

        def like(original: Any) -> Any:
            part = next(remaining)
            if isinstance(original, Tensor) or not self._style.numpy:
                return part
            if recorder is not None:
                recorder.escape(part, "its NumPy input")
            return part.numpy()

        return map_tensors(like, self._y, keep_types=True)


def _require_initialised(modules: list[nn.Module]) -> None:
    """A lazy layer's first call changes its class, which could not be undone."""
    for module in modules:
        if isinstance(module, LazyModuleMixin) and module.has_uninitialized_params():
            raise InvfoldError(
                f"The solver's {type(module).__name__} has no weights yet. Call it once first."
            )


def _arrays(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_tensors(found.append, tree)
    return found


def _measurement(y: Any) -> list[Tensor]:
    try:
        parts = [part.clone() for part in leaves(y)]
    except TypeError as error:
        raise InvfoldError(f"y does not hold numbers ({error}). Pass a real or complex array.") from error
    if not parts or not all(part.numel() for part in parts):
        raise InvfoldError(
            f"y ({type(y).__name__}) holds no array, or an empty one. "
            "Pass a tensor or NumPy array, or a tuple, list or dict of them."
        )
    for part in parts:
        if not is_inexact(part.dtype):
            raise InvfoldError(
                f"y has the integer or boolean type {part.dtype}, which cannot hold a small perturbation. "
                "Pass y.float(), or y.astype('float32') for NumPy."
            )
        if not part.isfinite().all():
            raise InvfoldError(
                "y holds NaN or infinity. Replace those entries, and leave them out with mask=."
            )
    return parts


def _outputs(result: Any) -> list[Tensor]:
    outputs = leaves(result)
    if not any(output.numel() for output in outputs):
        raise InvfoldError(
            f"The solver returned {type(result).__name__}, which holds no tensor or an empty one. "
            "Return the reconstruction, or the quantity, as a tensor."
        )
    return outputs


def _agree(ones: list[Tensor], others: list[Tensor]) -> bool:
    return [one.shape for one in ones] == [other.shape for other in others] and all(
        torch.equal(one, other)
        or (is_inexact(one.dtype) and (one - other).abs().max() <= 1e-5 * other.abs().max())
        for one, other in zip(ones, others, strict=True)
    )


def _raised(error: Exception, where: str, remedy: str) -> InvfoldError:
    return InvfoldError(f"The solver raised {type(error).__name__} {where}: {error}. {remedy}")
