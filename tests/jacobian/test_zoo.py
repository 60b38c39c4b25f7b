"""Every solver of the zoo, in both precisions, against dense central differences in float64."""

from functools import cache

import pytest
import torch

import invfold
from tests.jacobian.reference import flatten, gap, precision, product_errors
from tests.jacobian.zoo import library, plain
from tests.jacobian.zoo.operations import OPERATIONS, UNRECORDED
from tests.jacobian.zoo.parts import Case, normal

# A random step in these may well cross a jump, and torch warns of its own beta features.
pytestmark = pytest.mark.filterwarnings("ignore")

SOLVERS = plain.ZOO | library.ZOO
STEPS = {
    name: Case(lambda step=step: (step, normal(6, 6, seed=11)), **traits)
    for steps, traits in ((OPERATIONS, {}), (UNRECORDED, plain.DIFFERENCES))
    for name, step in steps.items()
}


def runs(cases):
    return [
        pytest.param(case, dtype, tolerance, id=f"{name}-{label}", marks=[pytest.mark.slow] * case.slow)
        for name, case in cases.items()
        for label, dtype, tolerance in (
            ("double", torch.float64, case.double),
            ("single", torch.float32, case.single),
        )
        if tolerance is not None
    ]


reference = cache(Case.reference)


@pytest.mark.parametrize(("case", "dtype", "tolerance"), runs(SOLVERS))
def test_spectrum_is_that_of_the_dense_jacobian(case, dtype, tolerance):
    matrix = reference(case)
    with precision(dtype):
        spectrum = invfold.jacobian_spectrum(*case.build(), k=3, tol=tolerance)
    assert spectrum.check.method == case.method, spectrum.check.notes
    values = torch.linalg.svdvals(matrix)[:3]
    assert values[0] > 0
    assert gap(spectrum.values, values) <= tolerance
    right, left = (
        flatten(top(vectors)) for vectors in (spectrum.input_directions, spectrum.output_directions)
    )
    assert gap(values[0] * left, matrix @ right) <= 3 * tolerance
    assert gap(values[0] * right, left @ matrix) <= 3 * tolerance


def top(directions):
    if isinstance(directions, torch.Tensor):
        return directions[0]
    return [top(part) for part in (directions.values() if isinstance(directions, dict) else directions)]


@pytest.mark.parametrize(("case", "dtype", "tolerance"), runs(STEPS))
def test_products_are_those_of_the_dense_jacobian(case, dtype, tolerance):
    with precision(dtype):
        solver, y = case.build()
        jacobian = invfold.linearize(solver, y)
        assert gap(flatten(jacobian.output), flatten(solver(y.clone()))) <= 1e-6
    assert jacobian.check.method == case.method, jacobian.check.notes
    assert max(product_errors(jacobian, reference(case), y)) <= tolerance
