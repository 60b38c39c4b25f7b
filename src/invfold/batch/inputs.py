"""From what a file or a data set holds to what a solver takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from invfold.errors import InvfoldError

NONZERO = "nonzero"
_PRECISIONS = {"float32": (torch.float32, torch.complex64), "float64": (torch.float64, torch.complex128)}


@dataclass(frozen=True)
class Layout:
    """How a solver wants y: how many axes, which precision, which device. None leaves it as it is."""

    ndim: int | None = None
    dtype: str | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None and self.dtype not in _PRECISIONS:
            raise InvfoldError(f"The dtype is {self.dtype!r}. Give 'float32' or 'float64'.")
        if self.ndim is not None and not 1 <= self.ndim <= 16:
            raise InvfoldError(f"ndim is {self.ndim}. Give the number of axes of y, such as 4.")

    def check_device(self) -> None:
        try:
            torch.ones(1, device=self.device or "cpu").item()
        except Exception as error:  # The type depends on the backend.
            raise InvfoldError(
                f"torch cannot use the device '{self.device}' here. Try --device cpu."
            ) from error

    def arguments(self, y: Any, settings: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments of `audit`."""
        y = tree_map_only((Tensor, np.ndarray), self._measurement, y)
        given = dict(settings)
        if isinstance(given.get("mask"), str) and given["mask"] == NONZERO:
            given["mask"] = tree_map_only((Tensor, np.ndarray), lambda part: part != 0, y)
        return tree_map_only(Tensor, lambda part: part.to(self.device), given) | {"y": y}

    def hint(self, y: Any) -> str:
        """What to try when a solver raises on y."""
        if not isinstance(y, Tensor):
            return ""
        tips = []
        if y.ndim < 4 and self.ndim is None:
            tips.append(
                f"ndim=4 (--ndim 4) makes that {(1,) * (4 - y.ndim) + tuple(y.shape)}, as deepinv expects"
            )
        if y.dtype in _PRECISIONS["float64"] and self.dtype is None:
            tips.append("dtype='float32' (--dtype float32) lowers its precision")
        return f" y is {y.dtype} of shape {tuple(y.shape)}; {', and '.join(tips)}." if tips else ""

    def _measurement(self, part: Any) -> Any:
        if self == Layout():
            return part
        part = torch.as_tensor(part)
        if self.ndim is not None:
            extra = part.ndim - self.ndim
            if any(n != 1 for n in part.shape[: max(extra, 0)]):
                raise InvfoldError(
                    f"y has shape {tuple(part.shape)}, which is more than {self.ndim} axes. "
                    "Raise ndim, or split a stack into items with axis=0 (--axis 0)."
                )
            part = part.reshape((1,) * -extra + part.shape[max(extra, 0) :])
        return part.to(self.device, _PRECISIONS[self.dtype][part.is_complex()] if self.dtype else part.dtype)
