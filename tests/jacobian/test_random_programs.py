"""Random straight-line programs of views, in-place writes, broadcasting and complex numbers."""

import random

import pytest
import torch

import invfold
from tests.jacobian.reference import dense_jacobian, flatten, gap, precision, product_errors
from tests.jacobian.zoo.parts import complex_normal, normal

# Every variable has one to three axes of length 1 or 4, so that any two broadcast.
VIEWS = [
    "a.transpose(0, -1)",
    "a[..., -1:]",
    "a[:1]",
    "a[-1] if a.ndim > 1 else a[None]",
    "a.diagonal() if a.shape == (4, 4) else a[...]",
    "a.detach()",
    "a.data",
    "a.conj()",
    "a.real",
    "a.imag if a.is_complex() else a",
    "a.unbind(-1)[0] if a.ndim > 1 else a",
    "a.reshape(a.shape[::-1])",
    "a.contiguous()",
    "torch.broadcast_tensors(a, b)[0]",
]
VALUES = [
    "a + b",
    "a - 0.5 * b",
    "torch.add(a, b, alpha=-0.3)",
    "1 - a",
    "-a",
    "a * b",
    "a * a",
    "a * constant",
    "a * (0.6 - 0.8j)",
    "a / (2 + b.abs().square())",
    "a / (4 + b / (1 + b.abs().square()))",
    "a.real.tanh()",
    "(a.real - 0.1234).relu()",
    "torch.where(a.real > 0.1234, a, b)",
    "torch.complex(*torch.broadcast_tensors(a.real, b.real))",
    "torch.fft.fft(a, norm='ortho')",
    "a.sum(-1, keepdim=True)",
    "a.cumsum(0).roll(1, -1)",
    "a.clone()",
    "torch.zeros_like(a)",
    "constant.clone()",
]
# `part` is a new tensor that fits `a`.
WRITES = [
    "a.add_(part)",
    "a.sub_(part, alpha=0.5)",
    "a.mul_(part)",
    "a.mul_(-0.7)",
    "a.div_(2 + part.abs().square())",
    "a.copy_(part)",
    "a.addcmul_(part, part, value=0.2)",
    "a.real.sub_(0.1234).relu_()",
    "a.real.sin_()",
    "a[..., ::2] = part[..., ::2]",
    "a[..., 1:3] *= 2",
    "a[..., :1].zero_()",
    "a[torch.tensor([0])] = part[-1:]",
    "a[part.real > 0.1234] = 0.5",
    "a.copy_(part.flip(0)[..., :1])",
    "torch.mul(part, 1.5, out=a)",
]


def fit(source, target):
    source = source.real if source.is_complex() and not target.is_complex() else source
    return (source + torch.zeros_like(target)).sum_to_size(target.shape) / 2


def random_program(seed, length=20):
    """A solver, its input, and its text."""
    choose, lines, count = random.Random(seed), [], 2
    for _ in range(length):
        a, b = (choose.randrange(max(0, count - 5), count) for _ in range(2))
        lines.append(f"a, b = v[{a}], v[{b}]")
        if choose.random() < 0.4:
            lines.append(f"if 0 not in a.stride(): part = fit(b, a); {choose.choice(WRITES)}")
        else:
            lines.append(f"v.append({choose.choice(choose.choice([VIEWS, VALUES]))})")
            count += 1
    text = "\n".join(lines)
    code = compile(text, "<program>", "exec")

    def solver(y):
        variables = list(y)
        exec(code, {"torch": torch, "fit": fit, "v": variables, "constant": normal(4, 1, seed=seed)})
        return variables

    return solver, (normal(4, 4, seed=seed), complex_normal(4, seed=seed + 1)), text


def check_program(seed, dtype, tolerance):
    with precision(torch.float64):
        solver, y, text = random_program(seed)
        matrix = dense_jacobian(solver, y)
    with precision(dtype):
        solver, y, _ = random_program(seed)
        jacobian = invfold.linearize(solver, y)
        assert gap(flatten(jacobian.output), flatten(solver([part.clone() for part in y]))) <= 1e-6, text
    assert jacobian.check.method == "record", (jacobian.check.notes, text)
    assert max(product_errors(jacobian, matrix, y)) <= tolerance, text


@pytest.mark.filterwarnings("ignore::invfold.StabilityWarning")
@pytest.mark.parametrize("seed", range(60))
def test_random_program_agrees_with_its_dense_jacobian(seed):
    check_program(seed, *((torch.float64, 1e-6) if seed % 2 else (torch.float32, 1e-4)))
