"""Launch all of a tape's kernels at once. On images of ordinary size, launches cost a GPU more than work."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

import torch
from torch import Tensor

from invfold.jacobian.operations import SameDraw, is_foreign, name_of
from invfold.jacobian.tape import Node, Tape, find
from invfold.limits import free_memory

# A step on tensors of this many bytes outweighs the cost of starting it.
BUSY_BYTES = {"cpu": 2**19, "cuda": 2**25}
# A capture costs about as much as this many plain calls.
_PLAIN_CALLS = 3


class Repeated:
    """`run`, which evaluates `tape`. Once it has been called a few times, a CUDA graph takes its place."""

    def __init__(self, run: Callable[[Sequence[Tensor]], list[Tensor]], tape: Tape) -> None:
        self._run, self._tape, self._calls = run, tape, 0
        self._graph: torch.cuda.CUDAGraph | None = None

    @property
    def is_graph(self) -> bool:
        return self._graph is not None

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = self.borrowed(inputs)
        return [output.clone() for output in outputs] if self.is_graph else outputs

    def borrowed(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, until the next call. A graph returns the same list each time, overwritten."""
        self._calls += 1
        if self._calls == _PLAIN_CALLS + 1 and _suits_a_graph(self._tape, inputs):
            self._capture(inputs)
        if self._graph is None:
            return self._run(inputs)
        for fixed, given in zip(self._inputs, inputs, strict=True):
            fixed.copy_(given.detach())
        self._graph.replay()
        return self._outputs

    def _capture(self, inputs: Sequence[Tensor]) -> None:
        fixed = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in inputs]
        with _on_side_stream(fixed[0].device), suppress(RuntimeError):
            # A capture that fails can leave torch's generator unusable, so a rehearsal fails in its place.
            with _no_waiting():
                self._run(fixed)
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._outputs = self._run(fixed)
            finally:
                graph.capture_end()
            self._graph, self._inputs = graph, fixed


def _suits_a_graph(tape: Tape, inputs: Sequence[Tensor]) -> bool:
    device = inputs[0].device
    if device.type != "cuda" or not tape.nodes or any(tensor.device != device for tensor in inputs):
        return False
    total = sum(value.nbytes for value in tape.values())
    pays = total < BUSY_BYTES["cuda"] * len(tape.nodes) and 4 * total < free_memory(device)
    return pays and not tape.has_guards and all(_stays_on(device, node) for node in tape.nodes)


def _stays_on(device: torch.device, node: Node) -> bool:
    """A graph repeats only what was launched on its own stream, and would silently leave out the rest."""
    op = node.op
    if isinstance(op, SameDraw) or is_foreign(op) or any(word in name_of(op) for word in ("linalg", "chol")):
        return False
    constants = [value.constant for value in node.inputs if value.constant is not None]
    places = find(torch.device, [*node.args, *node.kwargs.values()]) + [c.device for c in constants if c.ndim]
    return all(place.type == "cuda" and place.index in (None, device.index) for place in places)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since torch keeps a workspace and freed memory for each stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield
    main.wait_stream(side)


@contextmanager
def _no_waiting() -> Iterator[None]:
    """Make torch raise where the host would wait for the GPU."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # Torch calls the mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
