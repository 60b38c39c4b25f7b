"""Refusals that belong before a command's long work, and not after it."""

import os
from pathlib import Path

from invfold.errors import InvfoldError


def refuse_unwritable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InvfoldError(f"{nearest} is not a writable folder. Choose another with --out.")


def refuse_unusable(device: str) -> None:
    from invfold.batch.inputs import Layout

    Layout(device=device).check_device()
