"""After `torch.set_default_device`, the user's code gets that device, and invfold's own still gets the CPU.

Its generators are on the CPU, so that a seed means the same everywhere, and so is its bookkeeping.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

_callers: ContextVar[torch.device | None] = ContextVar("callers_device", default=None)


@contextmanager
def cpu_by_default() -> Iterator[None]:
    if (device := torch.get_default_device()).type == "cpu":
        yield
        return
    token = _callers.set(device)
    try:
        with torch.device("cpu"):
            yield
    finally:
        _callers.reset(token)


def callers_default() -> AbstractContextManager[Any]:
    """A context for the user's code, which can be entered again and again."""
    return _callers.get() or nullcontext()
