"""Every way in which invfold refuses. A message names the cause, then a remedy."""

from typing import Any


class InvfoldError(Exception):
    """Base of every refusal."""


class DerivativeError(InvfoldError):
    """The solver has no Jacobian that invfold can vouch for."""


class ConvergenceError(InvfoldError):
    """An iteration ran out of budget. `partial` holds what it had reached."""

    def __init__(self, message: str, partial: Any = None) -> None:
        super().__init__(message)
        self.partial = partial


class StabilityWarning(UserWarning):
    """The Jacobian is right, but finite perturbations do far more than it predicts."""
