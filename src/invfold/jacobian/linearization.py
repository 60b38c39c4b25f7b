"""`linearize`: the Jacobian of an unmodified solver."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from invfold.errors import InvfoldError
from invfold.jacobian.jumps import warn_of_jumps
from invfold.jacobian.modes import entry_point
from invfold.jacobian.problem import Problem
from invfold.jacobian.replay import Replay
from invfold.jacobian.space import Space, leaves
from invfold.jacobian.verified import Verified, with_jacobian


class Jacobian:
    """A solver's Jacobian J at one measurement. A complex entry counts as two real ones.

    Attributes:
        output: S(y).
        check: The evidence that J is right.
    """

    def __init__(self, verified: Verified) -> None:
        self._problem, self._products = verified.problem, verified.products
        self.output = self._problem.codomain.assemble(self._problem.solver.first.outputs)
        self.check = verified.check

    def jvp(self, v: Any) -> Any:
        """J v, shaped like the output, for v shaped like y."""
        return _apply(self._products.forward, v, self._problem.domain, self._problem.codomain)

    def vjp(self, u: Any) -> Any:
        """J^T u, shaped like y, for u shaped like the output."""
        return _apply(self._products.backward, u, self._problem.codomain, self._problem.domain)


@entry_point
def _apply(product: Callable[[Tensor], Tensor], vector: Any, source: Space, target: Space) -> Any:
    parts = leaves(vector)
    fits = [part.shape for part in parts] == source.shapes
    if not fits or any(
        p.is_complex() > dtype.is_complex for p, dtype in zip(parts, source.dtypes, strict=True)
    ):
        wanted = ", ".join(f"{tuple(s)} {d}" for s, d in zip(source.shapes, source.dtypes, strict=True))
        got = ", ".join(f"{tuple(part.shape)} {part.dtype}" for part in parts) or type(vector).__name__
        raise InvfoldError(f"The vector is {got}. Give one like {wanted}.")
    parts = [p.to(torch.promote_types(p.dtype, dtype)) for p, dtype in zip(parts, source.dtypes, strict=True)]
    return target.unflatten(product(source.flatten(parts)).to(target.device, target.dtype, copy=True))


@entry_point
def linearize(solver: Callable[[Any], Any], y: Any, *, seed: int = 0) -> Jacobian:
    """Record `solver` at `y` once, for exact J v and J^T u at about one forward pass each.

    The record lies below autograd, so `no_grad`, `detach` and custom backward functions inside the
    solver do not matter. The products are checked against finite differences before they are returned.

    Args:
        solver: Any callable from measurement to reconstruction. It is left as it was found.
        y: What the solver takes: a tensor or NumPy array, or a tuple, list or dict of them.
        seed: Seeds the checks, and any noise that the solver draws.

    Raises:
        DerivativeError: No Jacobian passed the checks.
    """
    jacobian = with_jacobian(Replay(Problem(solver, y, seed=seed)), Jacobian)
    warn_of_jumps(jacobian.check)
    return jacobian
