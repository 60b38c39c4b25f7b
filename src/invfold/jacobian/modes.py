"""Torch's modes: the caller's apply to the solver, and never to invfold's own arithmetic."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from invfold.default_device import cpu_by_default

P = ParamSpec("P")
T = TypeVar("T")

Autocast = dict[str, torch.dtype]
callers_autocast: ContextVar[Autocast | None] = ContextVar("callers_autocast", default=None)


def entry_point(function: Callable[P, T]) -> Callable[P, T]:
    """Leave inference mode, autocast and the default device for the length of a public function."""

    @functools.wraps(function)
    def shielded(*args: P.args, **kwargs: P.kwargs) -> T:
        casts = {
            kind: torch.get_autocast_dtype(kind)
            for kind in ("cpu", "cuda")
            if torch.is_autocast_enabled(kind)
        }
        with ExitStack() as stack:
            stack.callback(callers_autocast.reset, callers_autocast.set(casts))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(cpu_by_default())
            for kind in casts:
                stack.enter_context(torch.autocast(kind, enabled=False))
            return function(*args, **kwargs)

    return shielded


@contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off TF32, whose rounding would drown both finite differences and residuals."""
    with ExitStack() as stack:
        if device.type == "cuda":
            for backend in (torch.backends.cuda.matmul, getattr(torch.backends.cudnn, "conv")):  # noqa: B009
                stack.enter_context(_setting(backend, "fp32_precision", "ieee"))
        yield


@contextmanager
def solver_modes(device: torch.device, autocast: Autocast, recurrent: bool) -> Iterator[None]:
    """The caller's autocast, and no compiled or fused kernels, which would hide their operations."""
    with ExitStack() as stack:
        stack.enter_context(full_precision(device))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(torch.jit.optimized_execution(False))
        if "torch._dynamo" in sys.modules:  # Nothing is compiled otherwise, and it is slow to import.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for backend in (torch.backends.mkldnn, torch.backends.cudnn) if recurrent else ():
            stack.enter_context(_setting(backend, "enabled", False))
        for kind, dtype in autocast.items():
            stack.enter_context(torch.autocast(kind, dtype))
        yield
