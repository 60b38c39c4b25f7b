"""Write a file whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from invfold.errors import InvfoldError

PathLike = str | os.PathLike[str]


def refuse_existing(path: PathLike, overwrite: bool) -> None:
    """Call before long work, so that the refusal does not come after it."""
    if not overwrite and os.path.lexists(path):
        raise InvfoldError(
            f"{path} exists. Choose another path, or replace it with overwrite=True (--overwrite)."
        )


@contextmanager
def atomic_path(path: PathLike, overwrite: bool = False) -> Iterator[Path]:
    """Yield a hidden path beside `path`, with the same suffixes, that replaces it on success."""
    target = Path(path)
    refuse_existing(target, overwrite)
    draft = target.with_name(f".{uuid.uuid4().hex[:12]}-{target.name}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            with open(draft, "rb+") as written:
                os.fsync(written.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InvfoldError(
            f"Cannot write {target}: {error.strerror or error}. Choose a writable folder with free space."
        ) from error
