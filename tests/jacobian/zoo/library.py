"""deepinv's models, optimisers, samplers and physics, unmodified."""

import torch
from deepinv import models, optim, physics, sampling

from tests.jacobian.zoo.parts import Zoo, complex_normal, convnet, filled, normal, picture, smear

ZOO = Zoo()
SHAPE = (1, 8, 8)


class Damped(models.Denoiser):
    """A contraction, so that iterations converge with untrained weights."""

    def __init__(self, channels=1):
        super().__init__()
        self.net = convnet(channels)

    def forward(self, x, sigma=None, **_):
        return 0.6 * x + 0.15 * self.net(x.to(torch.get_default_dtype()))


def solving(model, operator, x=None, **options):
    for part in (model, operator):  # deepinv builds on the CPU, whatever the default device.
        if isinstance(part, torch.nn.Module):
            part.to(torch.get_default_device())
    y = operator.A(picture() if x is None else x).detach()
    if isinstance(y, torch.Tensor):
        y = y + 0.01 * normal(*y.shape, seed=2)
    return (lambda y: model(y, operator, **options)), y


def denoising(model, channels=1, side=8):
    model.to(torch.get_default_device())
    return (lambda y: model(y, 0.1)), picture(channels, side)


def circular_blur():
    return physics.BlurFFT(SHAPE, smear())


def padded_blur():
    return physics.Blur(smear(), padding="replicate")


def holes():
    return physics.Inpainting(SHAPE, mask=(normal(1, *SHAPE) > -0.5) * 1.0)


def tomography(**options):
    return physics.Tomography(4, 8, normalize=False, dtype=torch.get_default_dtype(), **options)


def columns(side):
    return (torch.arange(side) % 3 != 1).expand(side, side) * 1.0


def single_coil():
    return physics.MRI(columns(6), (6, 6))


def multi_coil():
    maps = complex_normal(1, 2, 4, 4)
    return physics.MultiCoilMRI(columns(4), maps / maps.norm(dim=1, keepdim=True), (4, 4))


def drunet():
    return filled(models.DRUNet(1, 1, nc=(2, 2, 4, 4), nb=1, pretrained=None), 0.7)


def plug_and_play(method, operator, x=None, **options):
    settings = {"prior": optim.PnP(Damped(1 if x is None else x.shape[1])), "stepsize": 0.8, "max_iter": 3}
    return solving(method(data_fidelity=optim.L2(), sigma_denoiser=0.1, **settings | options), operator, x)


# Optimisers


@ZOO.add(slow=True)
def dpir():
    return solving(optim.DPIR(0.05, drunet()), circular_blur())


@ZOO.add
def hqs():
    return plug_and_play(optim.HQS, circular_blur())


@ZOO.add
def admm_super_resolution():
    return plug_and_play(optim.ADMM, physics.Downsampling(SHAPE, smear(), 2))


@ZOO.add
def douglas_rachford():
    return plug_and_play(optim.DRS, holes())


@ZOO.add
def fista():
    return plug_and_play(optim.FISTA, padded_blur())


@ZOO.add
def primal_dual():
    return plug_and_play(optim.PDCP, circular_blur())


@ZOO.add
def regularisation_by_denoising():
    return plug_and_play(optim.GD, holes(), prior=optim.RED(Damped()))


@ZOO.add
def early_stopping():
    return plug_and_play(optim.PGD, holes(), early_stop=True, thres_conv=3e-2, max_iter=40)


@ZOO.add
def anderson():
    return plug_and_play(optim.PGD, holes(), anderson_acceleration=True, max_iter=4)


@ZOO.add
def equilibrium():
    return plug_and_play(optim.PGD, holes(), DEQ=True, max_iter=10)


@ZOO.add
def learnt_unrolling():
    return plug_and_play(optim.HQS, holes(), unfold=True, trainable_params=["stepsize"])


@ZOO.add
def hqs_with_conjugate_gradients():
    return plug_and_play(optim.HQS, padded_blur(), max_iter=2)


@ZOO.add(stateful=True)
def warm_started_tv():
    return plug_and_play(optim.PGD, circular_blur(), prior=optim.TVPrior(n_it_max=4), lambda_reg=0.03)


@ZOO.add
def lasso_with_backtracking():
    options = {"prior": optim.L1Prior(), "lambda_reg": 0.2, "stepsize": 4.0, "backtracking": True}
    return plug_and_play(optim.PGD, circular_blur(), **options)


@ZOO.add
def richardson_lucy():
    return solving(optim.MLEM(max_iter=3), padded_blur())


@ZOO.add
def mirror_descent():
    options = {"data_fidelity": optim.PoissonLikelihood(), "stepsize": 0.1, "max_iter": 3}
    return solving(optim.MD(optim.BurgEntropy(), **options), padded_blur())


@ZOO.add
def sirt():
    return solving(optim.SIRT(max_iter=2), tomography())


# Physics


def least_squares(method):
    operator = physics.Blur(smear(), padding="reflect", solver=method, max_iter=4)
    return solving(lambda y, p: p.prox_l2(torch.zeros_like(y), y, 5.0, solver=method), operator)


@ZOO.add
def lsqr():
    return least_squares("lsqr")


@ZOO.add
def bicgstab():
    return least_squares("BiCGStab")


@ZOO.add
def minres():
    return least_squares("minres")


@ZOO.add(single=1e-2)
def pseudo_inverse():
    return solving(lambda y, p: p.A_dagger(y), physics.Blur(smear(), padding="valid", max_iter=6))


@ZOO.add
def filtered_back_projection():
    return solving(lambda y, p: p.fbp(y), tomography())


@ZOO.add
def approximate_adjoint():
    return plug_and_play(optim.PGD, tomography(adjoint_via_backprop=False), stepsize=0.02, max_iter=2)


@ZOO.add
def single_pixel_camera():
    camera = physics.SinglePixelCamera(20, SHAPE, dtype=torch.get_default_dtype())
    return plug_and_play(optim.HQS, camera)


@ZOO.add
def demosaicing():
    return plug_and_play(optim.HQS, physics.Demosaicing((3, 4, 4)), picture(3, 4))


@ZOO.add
def stacked_measurements():
    """y is a TensorList."""
    return plug_and_play(optim.PGD, physics.stack(holes(), physics.Blur(smear())), stepsize=0.4, max_iter=2)


@ZOO.add
def unrolled_mri():
    return solving(models.MoDL(Damped(2), 2), single_coil(), picture(2, 6))


@ZOO.add
def unrolled_multi_coil_mri():
    return solving(models.MoDL(Damped(2), 1), multi_coil(), picture(2, 4))


@ZOO.add
def variational_network():
    return solving(models.VarNet(Damped(2), num_cascades=2, mode="e2e-varnet"), multi_coil(), picture(2, 4))


# Networks and denoisers


def unet():
    return filled(models.UNet(scales=2, channels_per_scale=(2, 4)))


@ZOO.add
def unet_after_adjoint():
    return solving(models.ArtifactRemoval(unet()).eval(), circular_blur())


@ZOO.add
def unet_in_train_mode():
    return solving(models.ArtifactRemoval(unet()).train(), circular_blur())


@ZOO.add
def dncnn():
    return denoising(filled(models.DnCNN(1, 1, depth=3, nf=4, pretrained=None)))


@ZOO.add
def ffdnet():
    return denoising(filled(models.FFDNet(3, 4, orthogonal_init=False, pretrained=None)))


@ZOO.add(slow=True)
def restormer():
    blocks = {"num_blocks": (1, 0, 0, 1), "num_refinement_blocks": 0, "heads": (1, 1, 1, 1)}
    return denoising(filled(models.Restormer(1, 1, 4, pretrained=None, **blocks)))


@ZOO.add
def input_convex_gradient():
    return filled(models.ICNN(1, 3, 3, 2)).grad, picture()


@ZOO.add(stateful=True)
def tv_denoiser():
    return denoising(models.TVDenoiser(n_it_max=8))


@ZOO.add(stateful=True)
def tgv_denoiser():
    return denoising(models.TGVDenoiser(n_it_max=4), side=6)


@ZOO.add
def median_filter():
    return denoising(models.MedianFilter(3))


@ZOO.add
def bilateral_filter():
    return (lambda y: models.BilateralFilter()(y, sigma_d=1.0, sigma_r=0.2, window_size=3)), picture()


@ZOO.add(noisy=True, single=None, stateful=True)
def randomly_rotated_denoiser():
    return denoising(models.EquivariantDenoiser(Damped()))


# Samplers. They draw other noise in another precision.


@ZOO.add(noisy=True, single=None)
def ddrm():
    operator = holes()
    operator.noise_model = physics.GaussianNoise(0.05)
    return solving(sampling.DDRM(Damped(), sigmas=[1.0, 0.5, 0.2, 0.0]), operator)


@ZOO.add(noisy=True, single=None)
def diffpir():
    return solving(sampling.DiffPIR(Damped(), optim.L2(), max_iter=3), circular_blur())


@ZOO.add(noisy=True, single=None)
def langevin():
    chain = {"step_size": 1e-3, "max_iter": 4, "thinning": 1, "burnin_ratio": 0.2, "sigma": 0.2}
    return solving(sampling.ULA(optim.ScorePrior(Damped()), optim.L2(0.1), **chain), holes())


@ZOO.add(noisy=True, single=None, stateful=True, step=1e-3, double=1e-2)
def posterior_sampling():
    """It casts to float32 inside, so the reference needs a long step."""
    model = sampling.DPS(Damped(), num_steps=3, dtype=torch.float64, rng=torch.Generator())
    return solving(model, holes(), seed=1)
