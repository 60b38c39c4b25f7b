"""Turn `grid_sample` on a fixed grid, the Radon transform of deepinv and others, into a sparse matrix."""

from collections import Counter
from itertools import product
from typing import Any

import torch
from torch import Tensor

from invfold.jacobian.operations import by_rows
from invfold.jacobian.tape import Node, Tape, Value

aten = torch.ops.aten

_FORWARD, _BACKWARD = aten.grid_sampler_2d.default, aten.grid_sampler_2d_backward.default
# Building the matrix pays only for a grid that is used again and again, and it takes 64 bytes a point.
_FEWEST_USES, _MOST_POINTS = 3, 2**23
# Up to here, float32 tells one coordinate from the next.
_LONGEST_SIDE = 2**16

Resampling = tuple[Value, torch.Size, int, bool]


def with_sparse_resampling(tape: Tape) -> Tape:
    needed = {value for node in tape.nodes for value in node.inputs} | set(tape.outputs)
    kinds = {node: _kind(node) for node in tape.nodes if node.op in (_FORWARD, _BACKWARD)}
    kinds = {node: kind for node, kind in kinds.items() if needed.isdisjoint(node.outputs[1:])}
    uses = Counter(kinds.values())
    matrices = {kind: _matrices(*kind) for kind, count in uses.items() if kind and count >= _FEWEST_USES}
    nodes = []
    for node in tape.nodes:
        if (kind := kinds.get(node)) is None or kind not in matrices:
            nodes.append(node)
            continue
        matrix, source, result = matrices[kind][node.op is _BACKWARD], node.args[0], node.outputs[0]
        image, column = (Value(torch.Size([size]), result.dtype) for size in matrix.shape)
        nodes += [
            Node(torch.reshape, [source, list(column.shape)], {}, [column]),
            Node(aten.mv.default, [matrix, column], {}, [image]),
            Node(torch.reshape, [image, list(result.shape)], {}, [result]),
        ]
    return Tape(tape.inputs, nodes, tape.outputs)


def _kind(node: Node) -> Resampling | None:
    """The grid, image shape, padding and alignment, for bilinear sampling of one image on the CPU."""
    image, grid, interpolation, padding, aligned = node.args[node.op is _BACKWARD :][:5]
    if grid.constant is None or not grid.constant.is_cpu or grid.dtype not in (torch.float32, torch.float64):
        return None
    is_small = grid.shape.numel() <= 2 * _MOST_POINTS and max(image.shape) <= _LONGEST_SIDE
    fits = is_small and interpolation == 0 and image.shape[:2] == (1, 1)
    return (grid, image.shape, padding, aligned) if fits else None


def _matrices(grid: Any, shape: torch.Size, padding: int, aligned: bool) -> tuple[Value, Value]:
    """The matrix and its transpose, read off torch's own operation.

    A point's four pixels differ in the parity of their row and column. So sampling the pixels of one
    parity gives that pixel's weight, and sampling their coordinates tells which pixel it is.
    """
    points, (height, width) = grid.constant, shape[2:]
    coordinates = torch.arange(height)[:, None], torch.arange(width)

    def sampled(image: Tensor) -> Tensor:
        return _FORWARD(image, points, 0, padding, aligned).flatten()

    places, weights = [], []
    for row, column in product((0, 1), repeat=2):
        chosen = points.new_zeros(shape)
        chosen[..., row::2, column::2] = 1
        weight = sampled(chosen)
        [hit] = weight.nonzero(as_tuple=True)
        down, across = ((sampled(chosen * axis)[hit] / weight[hit]).round().long() for axis in coordinates)
        places.append(torch.stack([hit, down * width + across]))
        weights.append(weight[hit])
    size = (points.numel() // 2, shape.numel())
    matrix = torch.sparse_coo_tensor(torch.cat(places, 1), torch.cat(weights), size, check_invariants=True)
    return Value.of(by_rows(matrix)), Value.of(by_rows(matrix.T))
