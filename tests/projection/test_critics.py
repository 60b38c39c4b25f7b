import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from invfold import InvfoldError
from invfold.projection.critics import ImageCritic, VectorCritic, default_critic
from invfold.seeding import seeded


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 3), st.integers(1, 21), st.integers(1, 21))
def test_the_written_out_gradient_is_autograds(channels, height, width):
    with seeded(0):
        critic = ImageCritic(channels).double().eval()
        for layer in critic.layers:
            layer.head.data.normal_()
        images = torch.randn(2, channels, height, width, dtype=torch.float64, requires_grad=True)
    (expected,) = torch.autograd.grad(critic(images).sum(), images)
    torch.testing.assert_close(critic.gradient(images), expected)


@pytest.mark.parametrize(
    "shape, kind",
    [((5,), VectorCritic), ((2, 300), VectorCritic), ((20, 33), ImageCritic), ((3, 16, 16), ImageCritic)],
)
def test_the_default_follows_the_shape(shape, kind):
    critic = default_critic(shape)
    assert isinstance(critic, kind) and critic(torch.zeros(4, *shape)).shape == (4,)


@pytest.mark.parametrize("shape, remedy", [((64, 64, 3), "channels last"), ((1, 64, 64, 64), "slices")])
def test_shapes_without_a_default_are_refused(shape, remedy):
    with pytest.raises(InvfoldError, match=remedy):
        default_critic(shape)
