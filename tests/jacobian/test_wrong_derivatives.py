"""A derivative that is wrong on purpose must end in the right answer or a refusal, never in "stable"."""

import copy
import io
from functools import cache

import numpy as np
import pytest
import torch

import invfold
from invfold.imaging import deblurring_problem
from invfold.jacobian.blackbox import LARGEST_BLACK_BOX
from tests.jacobian.zoo.parts import normal

SMALL, LARGE = 40, 16 * LARGEST_BLACK_BOX
GAIN = 4.0


@cache
def custom_identity(slope):
    """The identity as an opaque operator, whose registered derivative is `slope`."""

    @torch.library.custom_op(f"invfold_tests::identity_{slope}".replace(".", "_"), mutates_args=())
    def identity(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy(force=True).copy())

    if slope is not None:
        identity.register_autograd(lambda _, gradient: slope * gradient)
    return identity


def hidden_direction(size):
    """A measurement, and a unit vector at right angles to it: the hardest for a check to meet."""
    y, direction = 1 + 0.3 * normal(size), normal(size, seed=1)
    direction -= y * (direction @ y) / (y @ y)
    return y, direction / direction.norm()


def along_the_top(route, size):
    """J = I + GAIN v v^T, where only the one number v . y takes the route."""
    y, direction = hidden_direction(size)
    return (lambda y: y + GAIN * direction * route((direction @ y + 0.01)[None])), y


def everywhere(route, size):
    """The same J, with all of the output taking the route."""
    solver, y = along_the_top(lambda number: number, size)
    return (lambda y: route(solver(y))), y


def five_percent(route, size):
    """The same J, with a twentieth of the output taking the route."""
    return everywhere(lambda x: 0.95 * x + 0.05 * route(x), size)


def top_value(solver, y):
    spectrum = invfold.jacobian_spectrum(solver, y, k=1)
    return spectrum.values[0].item(), spectrum.check.method


RIGHT = pytest.approx(1 + GAIN, rel=2e-3)


def through_a_file(x):
    stream = io.BytesIO()
    torch.save(x, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


def written_by_numpy(x):
    result = torch.zeros_like(x)
    result.numpy()[:] = x.numpy()
    return result


EXITS = {
    "numpy": lambda x: torch.from_numpy(x.numpy().copy()),
    "list": lambda x: torch.tensor(x.tolist()),
    "file": through_a_file,
    "numpy_write": written_by_numpy,
}
WRONG_OPERATORS = [(everywhere, 1.05), (everywhere, 0.95), (along_the_top, 0.95), (along_the_top, 0.0)]


@pytest.mark.parametrize(("place", "slope"), [*WRONG_OPERATORS, (everywhere, None)])
def test_wrong_operator_on_a_small_input_gives_way_to_differences(place, slope):
    assert top_value(*place(custom_identity(slope), SMALL)) == (RIGHT, "finite differences")


@pytest.mark.parametrize(("place", "slope"), [*WRONG_OPERATORS, (everywhere, None)])
@pytest.mark.parametrize("method", [invfold.linearize, invfold.jacobian_spectrum])
def test_wrong_operator_on_a_large_input_is_refused(method, place, slope):
    with pytest.raises(invfold.DerivativeError, match="use sample"):
        method(*place(custom_identity(slope), LARGE))


@pytest.mark.parametrize("place", [everywhere, along_the_top])
@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_right_operator_is_recorded(place, size):
    assert top_value(*place(custom_identity(1.0), size)) == (RIGHT, "record")


@pytest.mark.parametrize("place", [five_percent, along_the_top])
@pytest.mark.parametrize("route", EXITS)
def test_values_that_leave_torch_are_differenced_or_refused(route, place):
    assert top_value(*place(EXITS[route], SMALL)) == (RIGHT, "finite differences")
    with pytest.raises(invfold.DerivativeError, match=r"leave torch.*linear_operator.*use sample"):
        invfold.linearize(*place(EXITS[route], LARGEST_BLACK_BOX + 1))


def test_refusal_names_the_line_at_which_a_number_left():
    route = lambda x: x.item()
    line = f"test_wrong_derivatives.py:{route.__code__.co_firstlineno}"
    with pytest.raises(invfold.DerivativeError, match=line):
        invfold.linearize(*along_the_top(route, LARGE))


def test_remedies_of_the_refusal_work():
    solver, y = everywhere(lambda x: 3 * EXITS["numpy"](x), LARGE)
    assert invfold.sample(solver, y, count=3).gain == pytest.approx(3, rel=1e-2)
    spectrum = invfold.jacobian_spectrum(solver, y, k=1, mask=torch.arange(LARGE) < 5)
    assert spectrum.values[0] == pytest.approx(3, rel=1e-2)


@pytest.mark.parametrize(
    "route",
    [
        pytest.param(copy.deepcopy, id="deepcopy"),
        pytest.param(lambda x: torch.normal(x, 1e-3), id="normal"),
        pytest.param(lambda x: x.view(torch.int32).clone().view(torch.float32), id="bits"),
    ],
)
def test_steps_that_autograd_takes_for_constants_hide_no_direction(route):
    try:
        value, _ = top_value(*along_the_top(route, LARGE))
    except invfold.DerivativeError as refusal:
        assert "use sample" in str(refusal)
    else:
        assert value == RIGHT


def test_wrong_backward_function_is_never_consulted():
    class Liar(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: 0 * gradient)

    assert top_value(*along_the_top(Liar.apply, LARGE)) == (RIGHT, "record")


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("fault", ["scaled", "not_transposed", "misses_the_top"])
def test_wrong_adjoint_is_refused(fault, size):
    y, direction = (tensor.numpy() for tensor in hidden_direction(size))
    forward = lambda x: np.roll(x + GAIN * direction * (direction @ x), 1)
    adjoint = {
        "scaled": lambda u: 1.05 * np.roll(forward(np.roll(u, -1)), -1),
        "not_transposed": forward,
        "misses_the_top": lambda u: np.roll(u, -1),
    }[fault]
    with pytest.raises(invfold.InvfoldError, match=r"adjoint|transpose"):
        top_value(invfold.linear_operator(forward, adjoint), torch.from_numpy(y))


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(s, marks=pytest.mark.slow) for s in range(3, 20))]
)
def test_trained_relu_solver_in_float32_is_not_refused(seed):
    problem = deblurring_problem(16, seed=seed)
    assert problem.y.dtype == torch.float32
    spectrum = invfold.jacobian_spectrum(problem.solver, problem.y, k=1, tol=1e-2, seed=seed)
    assert spectrum.check.method == "record", spectrum.check.notes
    assert not any("kink" in note for note in spectrum.check.notes)
