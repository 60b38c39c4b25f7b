"""Single steps that solvers are made of, each a function of a (6, 6) tensor with distinct entries."""

from functools import partial

import torch
from torch import fft, linalg
from torch.nn import functional as F

from tests.jacobian.zoo.parts import complex_normal, normal

ORDER = torch.tensor([4, 0, 0, 2, 5, 2])


def image(x):
    return x[None, None]


def channels(x):
    return x.reshape(1, 4, 3, 3)


def volume(x):
    return x.reshape(1, 1, 3, 3, 4)


def phasors(x):
    return torch.complex(x, x.T.sin())


def positive(x):
    return x @ x.mT.conj() + torch.eye(6)


def heads(x):
    return x.reshape(1, 2, 3, 6)


def sparse(seed=3):
    return normal(6, 6, seed=seed).relu()


def grid():
    return 0.6 * normal(1, 4, 4, 2)


def attend(x, **options):
    return F.scaled_dot_product_attention(heads(x), heads(x.T), heads(x.flip(0)), **options)


def rebuild(u, s, vh, function):
    return (u * function(s)) @ vh


def spectral(values, vectors):
    return (vectors * values.log()) @ vectors.mH


def masked_write(x):
    x[x < 0] *= 0.1
    x[x > 1] = 1.0
    return x


def indexed_write(x):
    out = torch.zeros(6, 6)
    out[ORDER[:2]] = x[2:4].sin()
    out[:, 3] += x[0]
    return out


def written_through_out(x):
    out = torch.empty(0)
    torch.mul(x, x.T, out=out)
    torch.add(out, x, alpha=2, out=out)
    torch.clamp(out, min=0, out=out)
    return out + torch.max(x, 0, out=(torch.empty(6), torch.empty(6, dtype=torch.long)))[0]


def written_parts(x):
    z = torch.zeros(6, 6, dtype=x.dtype.to_complex())
    z.real = x
    z.imag.add_(x.T**2)
    z.conj()[1:3].mul_(1 + 2j)
    return z


def foreach(x):
    rows = list(x.clone())
    torch._foreach_mul_(rows, 2.0)
    torch._foreach_addcmul_(rows, list(x.T), list(x), value=0.3)
    return torch.stack(torch._foreach_sin(rows)) / torch.stack(torch._foreach_norm(rows))


def repeated_warp(x, padding, aligned):
    """A warp and its adjoint, often enough to be made a matrix. Some points lie outside the image."""
    points = 0.8 * normal(1, 5, 7, 2, seed=3)
    warp = lambda z: F.grid_sample(z.view(1, 1, 4, 9), points, "bilinear", padding, aligned)
    _, adjoint = torch.func.vjp(warp, torch.zeros(6, 6))
    for _ in range(3):
        x = x + 0.3 * adjoint(warp(x).sin())[0]
    return x


OPERATIONS = {
    # Attention and normalisation
    "attention": attend,
    "causal_attention": lambda x: attend(x, is_causal=True),
    "masked_attention": lambda x: attend(x, attn_mask=normal(3, 3)),
    "softmax": lambda x: x.softmax(0) + x.log_softmax(1) + x.logsumexp(0) + x.logcumsumexp(1),
    "layer_norm": lambda x: F.layer_norm(x, (6,), normal(6), normal(6, seed=1)),
    "modulated_layer_norm": lambda x: F.layer_norm(x, (6,), x[0], x[1]),
    "group_norm_after_convolution": lambda x: F.group_norm(
        F.conv2d(image(x), normal(6, 1, 3, 2)), 3, normal(6), normal(6, seed=1)
    ).transpose(2, 3),
    "plain_group_norm_of_a_batch": lambda x: F.group_norm(x.view(2, 2, 9), 1),
    "repeats_and_near_repeats": lambda x: x.sin() * x.sin() + x.roll(1) * x.roll(2) + x.flip(0) * x.flip(1),
    "group_norm": lambda x: F.group_norm(channels(x), 2, normal(4), normal(4, seed=1)),
    "instance_norm": lambda x: F.instance_norm(channels(x)),
    "rms_norm": lambda x: F.rms_norm(x, (6,), normal(6)),
    "batch_statistics": lambda x: F.batch_norm(x, torch.zeros(6), torch.ones(6), training=True),
    "frozen_batch_norm": lambda x: F.batch_norm(x, normal(6), normal(6).exp(), normal(6, seed=2)),
    "response_norm": lambda x: F.local_response_norm(channels(x), 2, alpha=1.0),
    "weight_norm": lambda x: torch._weight_norm(x, normal(6, 1), 0),
    "norms": lambda x: F.normalize(x) + x.norm(1) + x.norm(3, 0) + x.norm(float("inf")) + x.renorm(2, 0, 1),
    "moments": lambda x: x.std(0) + x.var(1) + sum(torch.var_mean(x)) + sum(torch.std_mean(x, 0)) + x.cov(),
    # Activations
    "smooth_activations": lambda x: F.gelu(x) + F.silu(x) + F.mish(x) + F.softplus(x) + F.logsigmoid(x),
    "kinked_activations": lambda x: F.leaky_relu(x) + F.hardtanh(x) + F.hardswish(x) + F.softshrink(x),
    "hardsigmoid": lambda x: F.hardsigmoid(3 * x),
    "activations_in_place": lambda x: F.silu(F.elu_(F.leaky_relu_(x, 0.2)), True).sigmoid_().tanh_(),
    "prelu_and_glu": lambda x: F.glu(F.prelu(x, normal(6))) + F.rrelu(x)[:, :3],
    "special": lambda x: x.erf() + x.abs().lgamma() + x.sinc() + torch.special.i0e(x) + x.atan2(x.T + 1),
    "powers": lambda x: x.abs() ** x.T + 2**x + x.hypot(x.T) + x.xlogy(x.T.abs()) + x.logaddexp(x.T),
    "remainders": lambda x: x % 0.7 + x.fmod(0.9) + x.frac() + x.copysign(x.T) + torch.ldexp(x, ORDER),
    "tensor_bounds": lambda x: x.clamp(x.flip(0) - 1, x.flip(1) + 0.3) + x.fmax(x.flip(0)),
    # Resampling
    "max_pool": lambda x: F.max_pool2d(image(x), 3, 2, 1) + F.adaptive_max_pool2d(image(x), 3),
    "max_pool_1d": lambda x: F.max_pool1d(x[None], 2),
    "max_pool_3d": lambda x: F.max_pool3d(volume(x), 2, 1),
    "max_unpool": lambda x: F.max_unpool2d(*F.max_pool2d(image(x), 2, return_indices=True), 2),
    "mean_pool": lambda x: F.avg_pool2d(image(x), 3, 1) + F.adaptive_avg_pool2d(image(x), 4),
    "mean_pool_3d": lambda x: F.avg_pool3d(volume(x), 2, 1) + F.adaptive_avg_pool3d(volume(x), (2, 2, 3)),
    "interpolation": lambda x: sum(
        F.interpolate(image(x), 9, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
    ),
    "antialiasing": lambda x: F.interpolate(image(x), 4, mode="bicubic", antialias=True),
    "trilinear": lambda x: F.interpolate(volume(x), scale_factor=1.5, mode="trilinear"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(channels(x), 2) * F.pixel_unshuffle(image(x), 2).sum(),
    "channel_shuffle": lambda x: F.channel_shuffle(channels(x), 2),
    "padding": lambda x: sum(F.pad(image(x), (1, 2, 2, 1), m) for m in ("reflect", "replicate", "circular")),
    "padding_with_a_value": lambda x: F.pad(x, (1, -1, 2, 0), value=3.0).sin(),
    "patches": lambda x: F.fold(F.unfold(image(x), 3).tanh(), 6, 3) + x.unfold(0, 3, 1).square().sum(),
    "fixed_warp": lambda x: F.grid_sample(image(x), grid(), "bicubic", align_corners=False),
    **{
        f"repeated_warp_{padding}_{aligned}": partial(repeated_warp, padding=padding, aligned=aligned)
        for padding in ("zeros", "border", "reflection")
        for aligned in (False, True)
    },
    "learnt_warp": lambda x: F.grid_sample(image(x), 0.4 * x.reshape(1, 3, 6, 2), align_corners=True),
    "learnt_affine_warp": lambda x: F.grid_sample(
        image(x), F.affine_grid(0.3 * x[None, :2, :3], [1, 1, 4, 4], False), align_corners=False
    ),
    # Convolutions
    "dilated_convolution": lambda x: F.conv2d(image(x), normal(2, 1, 2, 3), normal(2), (2, 1), (3, 1), 2),
    "same_convolution": lambda x: F.conv2d(image(x), normal(2, 1, 3, 3), padding="same"),
    "grouped_transposed": lambda x: F.conv_transpose2d(channels(x), normal(4, 3, 3, 2), None, 2, 1, 1, 2),
    "convolution_1d": lambda x: F.conv_transpose1d(F.conv1d(x, normal(2, 6, 3), stride=2), normal(2, 1, 3)),
    "wide_convolutions_3d": lambda x: F.conv3d(
        F.conv3d(volume(x), normal(4, 1, 3, 3, 3), normal(4), padding=1).tanh(),
        normal(2, 2, 1, 2, 2),
        groups=2,
    ),
    "convolution_3d": lambda x: F.conv3d(volume(x), normal(2, 1, 2, 3, 2), padding=1, stride=2),
    "predicted_kernel": lambda x: F.conv2d(image(x), image(x[:3, :3]), x[5, :1], padding=1),
    "kernel_only": lambda x: F.conv2d(normal(1, 1, 8, 8), image(x)),
    "complex_convolution": lambda x: F.conv2d(image(phasors(x)), complex_normal(2, 1, 3, 3)),
    # Linear algebra
    "singular_value_shrinkage": lambda x: rebuild(*linalg.svd(x), lambda s: (s - 1.5).relu()),
    "complex_thin_svd": lambda x: rebuild(*linalg.svd(phasors(x)[:4], full_matrices=False), torch.sqrt),
    "matrix_norms": lambda x: x / linalg.matrix_norm(x, 2) + linalg.matrix_norm(x, "nuc") + linalg.svdvals(x),
    "eigh": lambda x: spectral(*linalg.eigh(positive(x))) + linalg.eigvalsh(x + x.T),
    "complex_eigh": lambda x: spectral(*linalg.eigh(positive(phasors(x)))),
    "eigvals": lambda x: linalg.eigvals(x).abs().square().sum(),
    "solve": lambda x: linalg.solve(positive(x), x[0]) + linalg.inv(positive(x)),
    "fixed_solve": lambda x: linalg.solve(positive(normal(6, 6)), x),
    "cholesky": lambda x: torch.cholesky_solve(x, linalg.cholesky(positive(x))),
    "triangular": lambda x: linalg.solve_triangular(positive(x).triu(), x, upper=True),
    "lu": lambda x: linalg.lu_solve(*linalg.lu_factor(positive(x)), x),
    "qr": lambda x: linalg.qr(x[:, :4])[0],
    "least_squares": lambda x: linalg.lstsq(x[:, :3], x[:, 3:]).solution + linalg.pinv(x[:, :3])[:, :3],
    "fixed_least_squares": lambda x: linalg.lstsq(normal(6, 3, seed=4), x).solution,
    "complex_pseudo_inverse": lambda x: linalg.pinv(phasors(x)[:3]),
    "fixed_complex_pseudo_inverse": lambda x: linalg.pinv(complex_normal(6, 3)) @ phasors(x),
    "determinants": lambda x: linalg.det(x) + linalg.slogdet(positive(x))[1] + x.trace(),
    "matrix_functions": lambda x: linalg.matrix_exp(x / 3) + linalg.matrix_power(x / 3, 3),
    "products": lambda x: (
        torch.einsum("ij,jk,k->ik", x, x, x[0]) + x.addmm(x, x, beta=2) + x.addr(x[0], x[1])
    ),
    "batched_products": lambda x: torch.baddbmm(x[:3, :3], heads(x)[0], heads(x)[0].mT) + x[0].dot(x[1]),
    "bilinear": lambda x: F.bilinear(x, x.T, normal(2, 6, 6)) + linalg.cross(x[:, :3], x[:, 3:])[:, :2],
    "distances": lambda x: (-torch.cdist(x, x.T + 1)).exp() + F.cosine_similarity(x, x.T),
    "distances_to_itself": lambda x: (-torch.cdist(x, x).square()).softmax(1) @ x,
    "pdist": F.pdist,
    "losses": lambda x: x * F.mse_loss(x, x.T) + F.smooth_l1_loss(x, 2 * x.T) + F.cross_entropy(x, ORDER),
    # Order statistics and indexing
    "sorting": lambda x: x.sort(1)[0] + x.topk(2, 0)[0].sum(0) + x.kthvalue(2)[0],
    "medians": lambda x: x.median() + x.median(0)[0] + x.nanmedian() + x.quantile(0.3) + x.mode()[0],
    "extremes": lambda x: (x - x.min()) / (x.amax() - x.amin()) + x.max(1)[0] + x.cummax(0)[0],
    "aminmax": lambda x: x / (x.aminmax()[1] - x.aminmax()[0]),
    "running": lambda x: x.cumsum(0) + x.cumprod(1) + x.prod(0) + x.nansum(0) + torch.trapezoid(x),
    "gathering": lambda x: x[ORDER] * x.gather(1, x.argsort(1)) + x.take(ORDER) + x.index_select(1, ORDER),
    "scattering": lambda x: x.scatter_add(0, ORDER.expand(6, 6), x.T) + x.index_add(0, ORDER, x.sin()),
    "scatter_reduce": lambda x: x.scatter_reduce(0, ORDER.expand(6, 6), x.T + 0.1, "amax"),
    "index_put": lambda x: x.index_put((ORDER, ORDER.flip(0)), x[0].exp(), accumulate=True),
    "masks": lambda x: x.masked_fill(x < 0, 2.0) + x.masked_scatter(x > 0, x.T) + x[x > 0].sum(),
    "masked_write": masked_write,
    "indexed_write": indexed_write,
    "lookup_table": lambda x: x * normal(8)[torch.bucketize(x, torch.linspace(-2, 2, 7))],
    "linspace_between_entries": lambda x: torch.linspace(x[0, 0], x[1, 1], 4),
    "embedding": lambda x: F.embedding(ORDER, x),
    "weighted_bincount": lambda x: torch.bincount(ORDER.repeat(6), x.flatten()),
    "rearranging": lambda x: x.roll(2, 0).rot90().tril() + x[0].diag() + x[:3, :2].repeat(2, 3),
    "repeat_interleave": lambda x: x.repeat_interleave(ORDER, 0),
    "joined_with_constants": lambda x: torch.cat([x, torch.ones(1, 6), torch.empty(0)]).split([2, 5])[1],
    "guarded_root": lambda x: torch.where(x > 0, x.sqrt(), 0.1 * x),
    "guarded_division": lambda x: torch.nan_to_num(x.T / x.relu(), 0.0, 0.0, 0.0),
    "guarded_logarithm": lambda x: torch.where(x > 0, x * x.log(), x),
    "norms_of_zero_rows": lambda x: (x.relu() * (x[:, :1] > 0)).norm(dim=1),
    "minus_infinity": lambda x: x.masked_fill(x < -0.5, -torch.inf).softmax(1) @ x,
    "straight_through": lambda x: x + (x.sin() - x).detach(),
    # Complex numbers
    "fft": lambda x: fft.ifftshift(fft.ifft2(fft.fft2(x).square())) + fft.fft(x, 8)[:, :6],
    "real_fft": lambda x: fft.irfft2(fft.rfft2(x, (7, 9)) * complex_normal(7, 5), (6, 6)) + fft.hfft(x, 6),
    "magnitude_and_phase": lambda x: torch.polar(phasors(x).abs().sqrt(), 2 * phasors(x).angle()),
    "complex_shrinkage": lambda x: phasors(x).sgn() * (phasors(x).abs() - 0.8).relu(),
    "complex_functions": lambda x: phasors(x).exp() / (phasors(x).conj() + 3) + phasors(x).sqrt() ** 1.5,
    "complex_products": lambda x: phasors(x).mH @ phasors(x.T) + torch.vdot(*phasors(x)[:2]),
    "complex_moments": lambda x: phasors(x) / phasors(x).norm() + phasors(x).std() + 1j * x,
    "complex_views": lambda x: torch.view_as_real(torch.view_as_complex(x.view(6, 3, 2)) * 1j).flip(-1),
    "real_or_complex": lambda x: torch.where(x > 0, x, phasors(x)),
    "conjugate_imaginary": lambda x: phasors(x).conj().imag * phasors(x).mH.real,
    "written_parts": written_parts,
    "stft": lambda x: torch.istft(
        torch.stft(x.flatten(), 8, window=torch.hann_window(8), return_complex=True).tanh(),
        8,
        window=torch.hann_window(8),
    ),
    # Mutation and layouts
    "written_through_out": written_through_out,
    "foreach": foreach,
    "overlapping_strides": lambda x: x.sin().as_strided((4, 5), (3, 2), 2),
    "reshaped_in_place": lambda x: x.sin().t_().unsqueeze_(0).mul_(normal(6)).squeeze_(0),
    "shrunk_in_place": lambda x: x.sin().resize_(2, 5) * 2,
    "filled_in_place": lambda x: x.sin().fill_diagonal_(1.0) * torch.empty(6).fill_(x.mean()),
    "rebound_in_place": lambda x: torch.empty(0).set_(x.sin()) * x,
    "mixed_precision": lambda x: (x.double().sin() * normal(6)).to(x.dtype) + x.sum(dtype=torch.float64),
    "coo_matrix": lambda x: torch.sparse.mm(sparse().to_sparse(), x) + sparse().to_sparse().t() @ x,
    "csr_matrix": lambda x: sparse().to_sparse_csr() @ x + sparse().to_sparse_csr() @ x[0],
    "csc_matrix_on_the_right": lambda x: x @ sparse().to_sparse_csc(),
    "complex_sparse_matrix": lambda x: (sparse() + 1j * sparse(4)).to_sparse_csr() @ phasors(x),
    "block_sparse_matrix": lambda x: sparse().to_sparse_bsr((2, 2)) @ x,
    "sparse_sum": lambda x: x.sin() + sparse().to_sparse(),
    # Transforms
    "func_grad": lambda x: torch.func.grad(lambda z: (z @ z).sin().sum())(x),
    "func_vjp": lambda x: torch.func.vjp(lambda z: z.cumsum(0).tanh(), x)[1](x)[0],
    "func_jvp": lambda x: torch.func.jvp(lambda z: z.cumsum(0).tanh(), (x,), (x.T,))[1],
    "func_vmap": lambda x: torch.vmap(lambda row: row.outer(row).softmax(0) @ row)(x),
    "func_hessian": lambda x: torch.func.hessian(lambda z: z.cumsum(0).cos().sum())(x[0]) @ x,
    "functional_jacobian": lambda x: torch.autograd.functional.jacobian(lambda z: z.softmax(0), x[0]) @ x,
    "forward_mode": lambda x: torch.func.jacfwd(lambda z: z.softmax(0))(x[0]),
    "sparse_in_inference_mode": torch.inference_mode()(
        lambda x: sparse().to_sparse() @ (sparse().to_sparse_csr() @ x)
    ),
    # Degenerate
    "identity": lambda x: x,
    "constant": lambda x: torch.ones(3),
    "one_number": lambda x: x.square().sum(),
    "expanded_output": lambda x: x.mean(0).expand(4, 6),
    "same_output_twice": lambda x: [x.sin()] * 2,
}

# The record cannot follow these, so a small solver with one of them gets finite differences.
UNRECORDED = {
    "sparse_weights_from_y": lambda x: (
        torch.sparse_coo_tensor(torch.stack([ORDER, torch.arange(6)]), x[0].exp(), (6, 6)) @ x
    ),
    "sparse_round_trip": lambda x: x.to_sparse().to_dense() * x,
    "embedding_bag": lambda x: F.embedding_bag(ORDER.view(2, 3), x),
}
