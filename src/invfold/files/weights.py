"""Projectors as versioned safetensors: tensors, and a JSON description in the header. No code, no pickle."""

import copy
import hashlib
import json
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from invfold import __version__
from invfold.atomic import PathLike, atomic_path
from invfold.default_device import cpu_by_default
from invfold.errors import InvfoldError
from invfold.projection.critics import ImageCritic, VectorCritic, default_critic
from invfold.projection.projector import Projector
from invfold.projection.stage import Stage
from invfold.seeding import seeded

FORMAT, VERSION = "invfold-projector", 1


def save_projector(projector: Projector, path: PathLike, overwrite: bool = False) -> None:
    """Write a projector, whole or not at all."""
    tensors = {
        name: each.detach().cpu().contiguous().clone() for name, each in projector.state_dict().items()
    }
    kinds = {type(stage.critic) for stage in projector.stages}
    own = kinds - {ImageCritic, VectorCritic}
    description = json.dumps(
        {
            "shape": projector.shape,
            "stages": len(projector.stages),
            "anchor": projector.anchor,
            "relaxation": projector.relaxation,
            "own_critic": own.pop().__name__ if own else None,
            "record": projector.record,
            "invfold": __version__,
        }
    )
    header = {
        "format": FORMAT,
        "version": str(VERSION),
        "description": description,
        "sha256": _digest(description, tensors),
    }
    with atomic_path(path, overwrite) as draft:
        draft.write_bytes(safetensors.torch.save(tensors, header))


@cpu_by_default()
def load_projector(path: PathLike, critic: nn.Module | None = None) -> Projector:
    """Read a projector onto the CPU.

    Args:
        path: A file that `Projector.save` wrote.
        critic: If it was trained with your own critic, a module of that kind. It is copied for each stage.
    """
    description, tensors = _read(path)
    if description["own_critic"] and critic is None:
        raise InvfoldError(
            f"{path} was trained with your own critic, {description['own_critic']}, and files hold no code. "
            "Load it with invfold.Projector.load(path, critic=...)."
        )
    shape = tuple(description["shape"])
    projector = Projector(shape, tensors["centre"], tensors["scale"], description["anchor"])
    projector.relaxation, projector.record = description["relaxation"], description["record"]
    with seeded(0):  # Making a network draws random weights.
        for _ in range(description["stages"]):
            projector.stages.append(Stage(default_critic(shape) if critic is None else copy.deepcopy(critic)))
    try:
        projector.cpu().to(tensors["scale"].dtype).load_state_dict(tensors)
    except RuntimeError as error:
        raise InvfoldError(
            f"The weights in {path} do not fit this critic. Give one like that with which it was trained."
        ) from error
    return projector.requires_grad_(False).eval()


def _read(path: PathLike) -> tuple[dict[str, Any], dict[str, Tensor]]:
    remedy = "Give a file that Projector.save wrote, restore it from a copy, or train again."
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT:
                raise InvfoldError(f"{path} holds weights, but not those of a projector. {remedy}")
            if header.get("version") != str(VERSION):
                raise InvfoldError(
                    f"{path} has format version {header.get('version')}, and this invfold reads {VERSION}. "
                    "Upgrade invfold."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise InvfoldError(f"Cannot read {path}: {error}. Check the path.") from error
    except safetensors.SafetensorError as error:
        raise InvfoldError(f"{path} is damaged, or is not a saved projector ({error}). {remedy}") from error
    if header.get("sha256") != _digest(header.get("description", ""), tensors):
        raise InvfoldError(f"{path} is damaged: its checksum does not match. {remedy}")
    return json.loads(header["description"]), tensors


def _digest(description: str, tensors: dict[str, Tensor]) -> str:
    """Safetensors has no checksum, and a flipped bit in a weight would otherwise pass unseen."""
    digest = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
