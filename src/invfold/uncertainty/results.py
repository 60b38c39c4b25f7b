"""What `uncertainty_manifold` returns.

Where x is a tuple, list or dict of tensors, so are `x`, `points` and `directions`.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from invfold.jacobian.check import Check
from invfold.reportable import Reportable


@dataclass(frozen=True)
class Parameter:
    """One real entry of x, in a model with few of them.

    Attributes:
        name: Its key in a dict, or its index, such as "x[2]".
        estimate: Its value in x.
        low: Its least value over the manifold's points.
        high: Its greatest.
        linear_error: How far it can move within the radius, to first order, with every other entry free
            and not only along the manifold. Infinite if it is in a combination that cannot be identified.
    """

    name: str
    estimate: float
    low: float
    high: float
    linear_error: float


@dataclass(frozen=True, eq=False)
class UncertaintyManifold(Reportable):
    """Signals that the forward model Phi cannot tell from the estimate x.

    Distances, coordinates and singular values are in units of `scale`, if one was given.

    Attributes:
        finding: The result in a plain sentence or two.
        notes: Sentences on what a reader should know.
        x: The estimate.
        dim: The manifold's dimension D.
        radius: The largest misfit allowed.
        cap: The length at which a curve that has not ended is left.
        points: The signals, (n, *x.shape), with x among them. For `dim` 1, in order along the curve.
        misfits: |Phi(point) - Phi(x)| for each, from the user's own function, (n,). None exceeds the radius.
        coordinates: V^T (point - x), with V the directions, (n, dim).
        distances: The signed length of path to each point: along the curve through x, then along the
            curve that crosses it there, and so on, (n, dim).
        ends: For each point, "" or why a curve ends there: "radius", "cap", "closed" (it came back to
            its start) or "stalled" (Phi fails or jumps just beyond).
        values: The `dim` smallest singular values of Phi's Jacobian at x, ascending.
        directions: Their right singular vectors V, (dim, *x.shape).
        residuals: |J^T J v - sigma^2 v| over sigma^2, or over the largest sigma^2 for a value that counts
            as zero, (dim,).
        products: How many products with J^T J the singular vectors took.
        check: The evidence that J is right.
        parameters: Each entry's range, if x has at most 64 real entries; else empty.
        unidentifiable: For such models, the changes that leave Phi the same to first order, each as
            weights by name. {"a": 1, "b": -1.5} means: raise a by t, and lower b by 1.5 t.
    """

    finding: str
    notes: tuple[str, ...]
    x: Any = field(repr=False)
    dim: int
    radius: float
    cap: float
    points: Any = field(repr=False)
    misfits: Tensor = field(repr=False)
    coordinates: Tensor = field(repr=False)
    distances: Tensor = field(repr=False)
    ends: list[str] = field(repr=False)
    values: Tensor
    directions: Any = field(repr=False)
    residuals: Tensor = field(repr=False)
    products: int = field(repr=False)
    check: Check = field(repr=False)
    parameters: tuple[Parameter, ...] = field(repr=False)
    unidentifiable: list[dict[str, float]] = field(repr=False)
