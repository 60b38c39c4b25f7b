"""What a device can do, and refusals of impossible arguments and jobs before any work is spent on them."""

import math
from contextlib import suppress
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any

import psutil
import torch

from invfold.errors import InvfoldError


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise InvfoldError(f"{name} is {value!r}. Give a whole number of at least {least}.")
    return int(value)


def finite_number(name: str, value: Any, positive: bool = False) -> float:
    with suppress(TypeError, ValueError, RuntimeError):
        if math.isfinite(number := float(value)) and (number > 0 or not positive):
            return number
    raise InvfoldError(f"{name} is {value!r}. Give one finite number{' above zero' if positive else ''}.")


@cache
def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    has_instructions = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and has_instructions


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    # Containers and Slurm jobs are killed at their control group's limit, whatever the machine has.
    with suppress(OSError, ValueError):
        group = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip())
        free = min(free, int((group / "memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free


def require_memory(needed: int, device: torch.device, what: str, remedy: str) -> None:
    if needed > 2**26 and needed > (free := free_memory(device)):
        raise InvfoldError(
            f"{what} needs about {needed / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB free. {remedy}"
        )
