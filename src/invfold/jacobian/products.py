"""J z and J^T u in a problem's flat coordinates, from a record or from a dense matrix."""

from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from invfold.jacobian.problem import Problem
from invfold.jacobian.program import Linear
from invfold.krylov.basis import Operator


class Products(Protocol):
    """`rough` allows about 1% of error in return for speed."""

    dtype: torch.dtype

    def forward(self, z: Tensor, rough: bool = False) -> Tensor: ...
    def backward(self, u: Tensor, rough: bool = False) -> Tensor: ...


class RecordProducts:
    def __init__(self, problem: Problem, linear: Linear, dtype: torch.dtype) -> None:
        self._problem, self._linear, self.dtype = problem, linear, dtype

    @property
    def has_rough(self) -> bool:
        return self._linear.has_rough

    def forward(self, z: Tensor, rough: bool = False) -> Tensor:
        problem = self._problem
        images = self._linear.jvp(problem.domain.split(problem.perturbation(z)), rough)
        return problem.observed(problem.codomain.flatten(images)).to(problem.device, self.dtype)

    def backward(self, u: Tensor, rough: bool = False) -> Tensor:
        problem = self._problem
        cotangents = problem.codomain.split(problem.embedded(u.to(problem.codomain.device)))
        return problem.gradient(problem.domain.flatten(self._linear.vjp(cotangents, rough))).to(self.dtype)


class DenseProducts:
    dtype = torch.float64

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix

    def forward(self, z: Tensor, rough: bool = False) -> Tensor:
        return self.matrix @ z.to(self.matrix)

    def backward(self, u: Tensor, rough: bool = False) -> Tensor:
        return u.to(self.matrix) @ self.matrix


def as_operator(problem: Problem, products: Products) -> Operator:
    traits = (problem.output_size, problem.size, products.dtype, problem.device)
    rough = Operator(partial(products.forward, rough=True), partial(products.backward, rough=True), *traits)
    is_quicker = isinstance(products, RecordProducts) and products.has_rough
    return Operator(products.forward, products.backward, *traits, rough if is_quicker else None)
