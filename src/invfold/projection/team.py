"""The processes that train one projector together under `torchrun`; otherwise, just this one."""

import atexit
import os
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

Value = TypeVar("Value")


class Team:
    """Joins the process group if there is one. Each member draws its own data; the first one decides."""

    def __init__(self, device: torch.device) -> None:
        launched = dist.is_available() and dist.is_torchelastic_launched()
        if launched and device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        if launched and not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(_leave)
        self.device = device
        self.together = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if self.together else 0

    def agree(self, value: Value) -> Value:
        """The first member's value."""
        box = [value]
        if self.together:
            dist.broadcast_object_list(box)
        return box[0]

    def share_gradients(self, module: nn.Module, all_used: bool) -> nn.Module:
        if not self.together:
            return module
        return nn.parallel.DistributedDataParallel(module, find_unused_parameters=not all_used)

    def share_buffers(self, module: nn.Module) -> None:
        if self.together:
            for buffer in module.buffers():
                dist.broadcast(buffer, 0)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
