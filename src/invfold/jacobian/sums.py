"""Weighted sums of tangents. Chains of element-wise operations stay symbolic until a tensor is needed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from invfold.jacobian.operations import AddInto
from invfold.jacobian.tape import Node, Value

aten = torch.ops.aten


# Scalar factors ride along instead of costing a pass, until they threaten float32's range.
_LARGEST_SCALE = 1e4


class Term(NamedTuple):
    """scale * weight * source, where the weight is a fixed tensor or absent.

    With a `place`, the term is zero but for that part of the sum.
    """

    source: Value
    scale: complex = 1
    weight: Value | None = None
    place: AddInto | None = None

    @property
    def is_moderate(self) -> bool:
        return 1 / _LARGEST_SCALE < abs(self.scale) < _LARGEST_SCALE


def collect(terms: list[Term], add_weights: Callable[[Term, Term], Term | None]) -> list[Term]:
    """Merge the terms that share a source, where that saves a pass over memory."""
    merged: list[Term] = []
    for term in terms:
        for index, other in enumerate(merged):
            if other.source is term.source and other.place is term.place is None:
                alike = other.weight is term.weight
                both = term._replace(scale=term.scale + other.scale) if alike else add_weights(other, term)
                if both is not None:
                    merged[index] = both
                    break
        else:
            merged.append(term)
    return merged


def evaluate(terms: list[Term], nodes: list[Node], exact: bool) -> Term:
    """Append the nodes that compute a sum, about one for each term. One term must have no place.

    Returns the sum as a real multiple of one value; if `exact`, as that value itself.
    """

    def emit(op: Any, *args: Any, **kwargs: Any) -> Value:
        nodes.append(Node(op, args, kwargs, [result := Value.like(first.source)]))
        return result

    # A term without a weight is a start that costs nothing.
    first, *others = sorted(
        terms, key=lambda t: (bool(t.place), not t.is_moderate, bool(t.weight), t.scale != 1)
    )
    common = first.scale if first.is_moderate and not (exact or isinstance(first.scale, complex)) else 1
    total = first.source if first.weight is None else emit(aten.mul.Tensor, first.source, first.weight)
    if first.scale != common:
        total = emit(aten.mul.Tensor, total, first.scale)
    for source, scale, weight, place in others:
        scale = scale / common
        if place is not None:
            total = emit(place, total, source, scale)
        elif weight is None:
            total = emit(aten.add.Tensor, total, source, **({} if scale == 1 else {"alpha": scale}))
        else:
            total = emit(
                aten.addcmul.default, total, source, weight, **({} if scale == 1 else {"value": scale})
            )
    return Term(total, common)
