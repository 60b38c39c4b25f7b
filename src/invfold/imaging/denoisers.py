"""Grey DRUNet denoisers: the narrow one that ships with invfold, the pretrained one, or the user's."""

import re
from pathlib import Path
from typing import Any

import torch
from deepinv.models import DRUNet
from deepinv.models.utils import get_weights_url, load_state_dict_from_url
from safetensors import safe_open

from invfold.atomic import PathLike
from invfold.errors import InvfoldError
from invfold.seeding import seeded

__all__ = ["load_drunet"]

DATA = Path(__file__).parent / "data"
FORMAT = {"format": "invfold-drunet", "version": "1"}
HUB_FILE = "drunet_deepinv_gray_finetune_26k.pth"
MAX_BYTES = 2**30  # Eight times the pretrained DRUNet.


def load_drunet(weights: PathLike = "bundled") -> DRUNet:
    """A grey DRUNet in evaluation mode, called as `denoiser(x, sigma)` on (batch, 1, height, width).

    Args:
        weights: "bundled" for the narrow network that ships with invfold; "pretrained" for deepinv's
            full one, which is downloaded once; or the path of a state dict, as .safetensors or as saved
            by `torch.save`. Its widths and depth are read from the file; its activation must be ReLU.

    Raises:
        InvfoldError: These weights cannot be had. No others are ever used in their place.
    """
    if weights == "bundled":
        state = _read(DATA / "drunet_narrow.safetensors")
    elif weights == "pretrained":
        state = _download()
    else:
        state = _read(Path(weights))
    try:
        network = _build(state)
    except (KeyError, IndexError, TypeError, AttributeError, RuntimeError) as error:
        raise InvfoldError(
            f"{weights} does not hold the weights of a grey DRUNet. "
            "Save the state_dict() of a deepinv DRUNet with one input and one output channel."
        ) from error
    # Channels-last convolutions are about twice as quick on a CPU.
    return network.eval().requires_grad_(False).to(memory_format=torch.channels_last)


def _build(state: Any) -> DRUNet:
    blocks = sum(bool(re.fullmatch(r"m_down1\.\d+\.res\.0\.weight", name)) for name in state)
    widths = [state[f"m_up{scale}.0.weight"].shape[1] for scale in (1, 2, 3)]
    widths.append(state["m_up3.0.weight"].shape[0])
    with seeded(0):  # Building draws initial weights from the global generator.
        network = DRUNet(1, 1, nc=tuple(widths), nb=blocks, pretrained=None)
    network.load_state_dict(state)
    return network


def _download() -> Any:
    url = get_weights_url("drunet", HUB_FILE)
    try:
        return load_state_dict_from_url(url, map_location="cpu", file_name=HUB_FILE, weights_only=True)
    except Exception as error:
        raise InvfoldError(
            f"Cannot get the pretrained DRUNet from {url} ({error.__cause__ or type(error).__name__}). "
            "Download it elsewhere and give its path, or choose the 'bundled' denoiser."
        ) from error


def _read(path: Path) -> Any:
    if not path.is_file():
        raise InvfoldError(f"There is no file {path}. Give 'bundled', 'pretrained' or a file of weights.")
    if path.stat().st_size > MAX_BYTES:
        raise InvfoldError(f"{path} is over 1 GiB. Save the DRUNet's state_dict() alone.")
    try:
        if path.suffix.lower() != ".safetensors":
            return torch.load(path, map_location="cpu", weights_only=True)
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except Exception as error:  # Each library has several errors for a damaged file.
        raise InvfoldError(
            f"{path} is damaged, or holds Python objects, which invfold never unpickles. "
            "Save the DRUNet's state_dict() alone, with safetensors or torch.save."
        ) from error
    if metadata.get("format") == FORMAT["format"] and metadata.get("version") != FORMAT["version"]:
        raise InvfoldError(
            f"{path} has format version {metadata.get('version')}. Upgrade invfold to read it."
        )
    return state
