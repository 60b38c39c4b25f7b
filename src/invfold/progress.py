"""Progress bars that stay out of logs and of quick calls."""

from typing import Any

from tqdm.auto import tqdm


def progress_bar(what: str, shown: bool, total: int | None = None) -> Any:
    """Appears only on a terminal or in a notebook, and only once the work has taken a second."""
    return tqdm(desc=what, total=total, disable=None if shown else True, leave=False, delay=1)
