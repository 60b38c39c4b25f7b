"""What the stability methods return.

A field typed `Tensors` has the structure of the solver's input or output: one tensor, or a tuple,
list or dict of them. Leading axes, where a field has them, are on every tensor.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from invfold.errors import InvfoldError
from invfold.jacobian.check import Check
from invfold.reportable import Reportable

Tensors = Any


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The top singular triplets of a solver's Jacobian J.

    Attributes:
        values: Singular values sigma, descending, (k,). The paper's lambda is sigma^2.
        input_directions: Unit perturbations v of the measurement, (k, *y.shape).
        output_directions: The unit changes J v / sigma that they cause, (k, *x.shape).
        residuals: |J^T J v - sigma^2 v| / sigma^2 for each value, (k,).
        products: How many products with J^T J it took.
        check: The evidence that J is right.
    """

    values: Tensor
    input_directions: Tensors = field(repr=False)
    output_directions: Tensors = field(repr=False)
    residuals: Tensor
    products: int
    check: Check


@dataclass(frozen=True, eq=False)
class Perturbation:
    """One perturbation b of the measurement, and what the solver made of it.

    Attributes:
        delta: b, shaped like y.
        output: S(y + b).
        radius: |b|.
        change: |S(y + b) - S(y)|.
        input_snr_db: 20 log10(|y| / |b|).
        output_snr_db: 20 log10(|S(y)| / |S(y + b) - S(y)|). Lower is worse; infinite if nothing changed.
        notes: Sentences on what a reader should know: noise held fixed, state reset, train mode.
    """

    delta: Tensors = field(repr=False)
    output: Tensors = field(repr=False)
    radius: float
    change: float
    input_snr_db: float
    output_snr_db: float
    notes: tuple[str, ...]

    @property
    def gain(self) -> float:
        """|S(y + b) - S(y)| / |b|: the largest singular value is its limit for small b."""
        return self.change / self.radius


@dataclass(frozen=True, eq=False)
class Samples(Perturbation):
    """The worst of many random perturbations, and statistics of them all.

    Attributes:
        changes: |S(y + b) - S(y)| for each sample, (count,).
        mean: The mean output.
        deviation: The standard deviation of each output entry (real).
        components: Unit principal components of the outputs, (c, *x.shape).
        component_deviations: The standard deviation along each, (c,).
    """

    changes: Tensor = field(repr=False)
    mean: Tensors = field(repr=False)
    deviation: Tensors = field(repr=False)
    components: Tensors = field(repr=False)
    component_deviations: Tensor = field(repr=False)


@dataclass(frozen=True, eq=False)
class Manifold:
    """The instability manifold g -> S(y + V g), with V the top `dim` input directions.

    Attributes:
        spectrum: At least `dim` + 1 triplets, where the Jacobian has that many.
        dim: The paper's D.
        radius: The paper's epsilon.
        output: S(y).
        axis: The grid's coordinates on each axis, from -radius to radius, (n,).
        snr_map: Output SNR in dB at g = (axis[i], axis[j], 0, ...), (n, n); (n,) if `dim` is 1.
        grid_outputs: The outputs there, (n, n, *x.shape) or (n, *x.shape); None if over 256 MB.
        worst: The point of the manifold within the radius that changes the output most.
        worst_coordinates: Its g, (dim,).
        error_bound: sigma_{D+1}. For small radii, the manifold misses no output by more than
            this times the radius (Proposition 1).
        pixel_map: The largest change of each output entry over the linearised manifold (real).
        linear_radius: The largest radius, of those tried, up to which the change along the top
            direction stays within 10% of the linear prediction; 0 if it never does.
    """

    spectrum: Spectrum
    dim: int
    radius: float
    output: Tensors = field(repr=False)
    axis: Tensor = field(repr=False)
    snr_map: Tensor = field(repr=False)
    grid_outputs: Tensors | None = field(repr=False)
    worst: Perturbation
    worst_coordinates: Tensor
    error_bound: float
    pixel_map: Tensors = field(repr=False)
    linear_radius: float
    # Fields with a leading underscore are never saved.
    _evaluate: Callable[[Tensor], Tensors] | None = field(default=None, repr=False)

    def __call__(self, coordinates: Any) -> Tensors:
        """S(y + V g) for g of shape (dim,), or one output for each row of (n, dim)."""
        if self._evaluate is None:
            raise InvfoldError(
                "A loaded or copied manifold has no solver. Use its grid_outputs or linear(), "
                "or run instability_manifold again."
            )
        return self._evaluate(self._coordinates(coordinates))

    def __getstate__(self) -> dict[str, Any]:
        """Like a saved manifold, a pickled or copied one leaves the solver behind."""
        return vars(self) | {"_evaluate": None}

    def linear(self, coordinates: Any) -> Tensors:
        """The linearisation S(y) + J V g, for the same shapes of g."""
        from invfold.jacobian.space import map_tensors

        weights = self._coordinates(coordinates) * self.spectrum.values[: self.dim]
        return map_tensors(
            lambda x, u: x + torch.tensordot(weights.to(u), u[: self.dim], dims=1),
            self.output,
            self.spectrum.output_directions,
        )

    def _coordinates(self, coordinates: Any) -> Tensor:
        values = self.spectrum.values
        g = torch.atleast_1d(torch.as_tensor(coordinates, dtype=values.dtype, device=values.device))
        if g.ndim > 2 or g.shape[-1] != self.dim or not g.isfinite().all():
            raise InvfoldError(
                f"Got coordinates of shape {tuple(g.shape)}. "
                f"Give finite numbers of shape ({self.dim},) or (n, {self.dim})."
            )
        return g


@dataclass(frozen=True, eq=False)
class Level:
    """The three methods at one input SNR.

    Attributes:
        snr_db: The input SNR.
        radius: The size of perturbation that it stands for.
        linear_snr_db: The worst output SNR that the Jacobian predicts.
        samples: Random sampling.
        manifold: The instability manifold.
        attack: The adversarial attack, never weaker than the other two.
        attacked_psnr_db: PSNR of the attacked output, if the truth was given.
    """

    snr_db: float
    radius: float
    linear_snr_db: float
    samples: Samples
    manifold: Manifold
    attack: Perturbation
    attacked_psnr_db: float | None


@dataclass(frozen=True, eq=False)
class Audit(Reportable):
    """Everything that `audit` found.

    Attributes:
        finding: The result in a plain sentence or two.
        jumps: Whether finite changes far exceed the linear prediction, so that the spectrum says little.
        notes: Sentences on what a reader should know: noise held fixed, state reset, train mode.
        y: The measurement.
        output: S(y).
        truth: The true image, shaped like the output, if given.
        psnr_db: PSNR of the output, with the truth's max - min as range, if the truth was given.
        spectrum: The top singular triplets.
        levels: One for each input SNR, in the order given.
        seed: The seed of everything random.
        settings: The other arguments, as JSON values.
        versions: Versions of invfold, torch and the other libraries.
    """

    finding: str
    jumps: bool
    notes: tuple[str, ...]
    y: Tensors = field(repr=False)
    output: Tensors = field(repr=False)
    truth: Tensors | None = field(repr=False)
    psnr_db: float | None
    spectrum: Spectrum = field(repr=False)
    levels: tuple[Level, ...] = field(repr=False)
    seed: int
    settings: dict[str, Any] = field(repr=False)
    versions: dict[str, str] = field(repr=False)
