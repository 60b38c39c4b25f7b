from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    """The evidence that a Jacobian is right.

    Attributes:
        method: Where products come from: "record", or "finite differences" for a black box.
        error: Relative difference between J v and a finite difference, in the worst direction tried.
        step: The step of that finite difference, relative to |y|.
        adjoint_error: Relative mismatch between <J v, u> and <v, J^T u>.
        notes: Sentences on what a reader should know: noise held fixed, state reset, train mode.
    """

    method: str
    error: float
    step: float
    adjoint_error: float
    notes: tuple[str, ...] = ()
