import torch
from deepinv.physics import Denoising
from skimage.restoration import denoise_tv_chambolle

from invfold.imaging import FBP, TV, ParallelBeam, ellipses


def test_fbp_recovers_a_smooth_image_from_many_views():
    grid = torch.linspace(-1, 1, 64)
    x = torch.exp(-20 * ((grid - 0.3) ** 2 + 2 * grid[:, None] ** 2))[None, None]
    physics = ParallelBeam(64, 90)
    assert (FBP()(physics(x), physics) - x).norm() < 0.03 * x.norm()


def test_with_the_identity_tv_is_scikit_images_denoiser():
    y = 1 + ellipses(1, 24).double() + 0.1 * torch.randn(24, 24, generator=torch.Generator().manual_seed(0))
    expected = denoise_tv_chambolle(y[0, 0].numpy(), weight=0.1, eps=1e-12, max_num_iter=10000)
    result = TV(0.1, 4000)(y, Denoising())[0, 0].numpy()
    assert abs(result - expected).mean() < 0.02 * abs(y.numpy() - expected).mean()


def test_the_default_iterations_converge_and_beat_fbp():
    physics, x = ParallelBeam(64, 30), ellipses(2, 64)
    y = physics.measure(x)
    result = TV(2e-3)(y, physics)
    assert (result - TV(2e-3, 600)(y, physics)).norm() < 0.1 * (result - x).norm()
    assert (result - x).norm() < (FBP(1.0)(y, physics) - x).norm() < (FBP()(y, physics) - x).norm()
    torch.testing.assert_close(result[:1], TV(2e-3)(y[:1], physics), rtol=0, atol=1e-4)
