"""The paper's CT experiment: FBP, TV, the adversarial regulariser and adversarial projections."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, product
from typing import Any, TypeVar

import torch
from deepinv.loss.metric import PSNR, SSIM
from torch import Tensor

from invfold.imaging.ct_data import CTData
from invfold.imaging.ct_solvers import FBP, TV
from invfold.imaging.parallel_beam import ParallelBeam
from invfold.projection import AdversarialRegularizer, projected_gradient, train_projector

AUTHORS_WEIGHT = 1e-3
HEADER = (
    "| Method | Setting | PSNR (dB) | Gain (dB) | Images improved | SSIM | ms an image | Training (s) |\n"
    "|---|---|---|---|---|---|---|---|"
)
_DESCENT = 40  # The most iterations that the regulariser's tuning tries.
Setting = TypeVar("Setting")


@dataclass(frozen=True)
class Row:
    """One method on the test images. PSNR and SSIM take the range to be 1.

    Attributes:
        method: Its name.
        setting: What was tuned, or on what it was trained.
        images: Its reconstructions.
        psnr: The PSNR of each.
        ssim: The mean SSIM.
        gains: Each PSNR less that of the TV reconstruction from which the method starts, if it does.
        seconds: The processor time to reconstruct one image, its start included.
        training_seconds: The wall-clock time of training, if there was any.
    """

    method: str
    setting: str
    images: Tensor = field(repr=False)
    psnr: Tensor = field(repr=False)
    ssim: float
    gains: Tensor | None = field(repr=False)
    seconds: float
    training_seconds: float | None

    @property
    def caption(self) -> str:
        return f"{self.method}, {self.setting.split()[0]}" if self.method == "+ projection" else self.method

    def __str__(self) -> str:
        """A line of the Markdown table under `HEADER`. The gain comes with its standard error."""
        gain = improved = ""
        if self.gains is not None:
            gain = f"{self.gains.mean():+.2f} ± {self.gains.std() / len(self.gains) ** 0.5:.2f}"
            improved = f"{int((self.gains > 0).sum())} of {len(self.gains)}"
        training = "" if self.training_seconds is None else f"{self.training_seconds:.0f}"
        cells = self.method, self.setting, f"{self.psnr.mean():.2f}", gain, improved, f"{self.ssim:.3f}"
        return "| " + " | ".join([*cells, f"{1000 * self.seconds:.1f}", training]) + " |"


def compare_ct(data: CTData, minutes: float, authors_weight: bool = True, views: int = 30) -> Iterator[Row]:
    """Yield the table's rows as they are finished, for 2.5% noise.

    Args:
        data: The images.
        minutes: The budget of each training: three of them, or five with `authors_weight`.
        authors_weight: Whether to start from TV at the paper's weight too, besides tuned TV.
        views: How many views the scanner takes.
    """
    trial = _Trial(data, ParallelBeam(data.clean.shape[-1], views), minutes)
    physics = trial.physics
    cutoff = trial.best((0.3, 0.4, 0.5, 0.7, 1.0, 1.5, 2.0, 4.0), lambda c: FBP(c)(trial.tuning_y, physics))
    yield trial.row("FBP", f"Hann window, cutoff {cutoff:g}", lambda: FBP(cutoff)(trial.y, physics))

    weights = [float(f"{AUTHORS_WEIGHT * 2 ** (n / 2):.2g}") for n in range(-8, 7)]
    rough = trial.best(weights, lambda w: trial.tv(w, trial.tuning_y))
    tuned = trial.best(
        [float(f"{rough * f:.2g}") for f in (0.85, 1, 1.15)], lambda w: trial.tv(w, trial.tuning_y)
    )
    if authors_weight:
        yield from trial.from_tv("TV, authors' weight", AUTHORS_WEIGHT, simulate=False)
    yield from trial.from_tv("TV, tuned", tuned, simulate=True)


class _Trial:
    def __init__(self, data: CTData, physics: ParallelBeam, minutes: float) -> None:
        self.data, self.physics, self.minutes = data, physics, minutes
        self.scans, self.tuning_y, self.y = (
            physics.measure(images, seed=seed)
            for seed, images in enumerate((data.scanned, data.validation, data.test), 1)
        )

    def from_tv(self, name: str, weight: float, simulate: bool) -> Iterator[Row]:
        clean, physics = self.data.clean, self.physics
        start = self.row(name, f"weight {weight:g}", lambda: self.tv(weight, self.y))
        yield start
        estimates, tuning_start = self.tv(weight, self.scans), self.tv(weight, self.tuning_y)

        regularizer, spent = self.train(AdversarialRegularizer, clean, estimates)
        tuned = self.tune_regularizer(regularizer, tuning_start)
        setting = "weight {weight:g}, {iterations} steps of {step:g}".format(**tuned)
        descend = partial(regularizer, self.y, physics, start.images, **tuned)
        yield self.row("+ adversarial regulariser", setting, descend, start, spent)

        unpaired, spent = self.train(train_projector, clean, estimates)
        yield self.row("+ projection", "unpaired", partial(unpaired, start.images), start, spent)
        loop = partial(projected_gradient, unpaired, self.y, physics, start.images)
        yield self.row("+ projected gradient", "unpaired, 10 iterations", loop, start, spent)

        if simulate:
            estimate = lambda x: self.tv(weight, physics.measure(x, seed=None))
            simulated, spent = self.train(train_projector, clean, estimate=estimate)
            yield self.row(
                "+ projection", "simulated estimates", partial(simulated, start.images), start, spent
            )

    def tv(self, weight: float, y: Tensor) -> Tensor:
        return torch.cat([TV(weight)(batch, self.physics) for batch in y.split(32)])

    def train(self, trainer: Callable[..., Any], *sets: Tensor, **options: Any) -> tuple[Any, float]:
        began = time.monotonic()
        return trainer(*sets, minutes=self.minutes, **options), time.monotonic() - began

    @torch.no_grad()
    def tune_regularizer(self, regularizer: AdversarialRegularizer, start: Tensor) -> dict[str, Any]:
        """Search its weight, its step and when to stop. A run ends once it has passed its peak."""
        scores = {}
        for weight, step in product((0.01, 0.03, 0.1, 0.3, 1.0, 3.0), (0.1, 1.0)):
            run: list[float] = []
            for each in islice(
                regularizer.iterates(self.tuning_y, self.physics, start, weight, step), _DESCENT
            ):
                run.append(self.score(each))
                scores[weight, len(run), step] = run[-1]
                if max(run[-3:]) < max(run):
                    break
        return dict(zip(("weight", "iterations", "step"), max(scores, key=scores.__getitem__), strict=True))

    def best(self, settings: Iterable[Setting], reconstruct: Callable[[Setting], Tensor]) -> Setting:
        return max(settings, key=lambda setting: self.score(reconstruct(setting)))

    def score(self, reconstructions: Tensor) -> float:
        return float(PSNR()(reconstructions, self.data.validation).mean())

    @torch.no_grad()
    def row(
        self,
        method: str,
        setting: str,
        run: Callable[[], Tensor],
        start: Row | None = None,
        spent: float | None = None,
    ) -> Row:
        began = time.process_time()
        images = run()
        seconds = (time.process_time() - began) / len(images) + (start.seconds if start else 0)
        psnr, ssim = PSNR()(images, self.data.test), float(SSIM()(images, self.data.test).mean())
        return Row(method, setting, images, psnr, ssim, psnr - start.psnr if start else None, seconds, spent)
