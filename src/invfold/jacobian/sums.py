"""Weighted sums of tangents. Chains of element-wise operations stay symbolic until a tensor is needed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from invfold.jacobian.tape import Node, Value

aten = torch.ops.aten


class Term(NamedTuple):
    """scale * weight * source, where the weight is a fixed tensor or absent."""

    source: Value
    scale: complex = 1
    weight: Value | None = None

    @property
    def is_plain(self) -> bool:
        return self.scale == 1 and self.weight is None


def collect(terms: list[Term], add_weights: Callable[[Term, Term], Term | None]) -> list[Term]:
    """Merge the terms that share a source, where that saves a pass over memory."""
    merged: list[Term] = []
    for term in terms:
        for index, other in enumerate(merged):
            if other.source is term.source:
                alike = other.weight is term.weight
                both = term._replace(scale=term.scale + other.scale) if alike else add_weights(other, term)
                if both is not None:
                    merged[index] = both
                    break
        else:
            merged.append(term)
    return merged


def evaluate(terms: list[Term], nodes: list[Node]) -> Value:
    """Append the nodes that compute a sum, one for each term at most, and return its value."""

    def emit(op: Any, *args: Any, **kwargs: Any) -> Value:
        nodes.append(Node(op, args, kwargs, [result := Value.like(terms[0].source)]))
        return result

    # A plain term is a start that costs nothing.
    first, *others = sorted(
        terms, key=lambda term: (not term.is_plain, term.scale != 1 and bool(term.weight))
    )
    total = first.source
    if first.weight is not None:
        total = emit(aten.mul.Tensor, total, first.weight)
    if first.scale != 1:
        total = emit(aten.mul.Tensor, total, first.scale)
    for source, scale, weight in others:
        if weight is None:
            total = emit(aten.add.Tensor, total, source, **({} if scale == 1 else {"alpha": scale}))
        else:
            total = emit(
                aten.addcmul.default, total, source, weight, **({} if scale == 1 else {"value": scale})
            )
    return total
