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
# What the regulariser's tuning tries.
_WEIGHTS, _STEPS, _ITERATIONS = (0.01, 0.03, 0.1, 0.2, 0.4, 1.0, 3.0), (0.1, 0.3, 1.0), 60
_BOUNDS = 0.0, 1.0
Setting = TypeVar("Setting")
Trained = tuple[Any, float]  # A model, and the seconds that its training took.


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
        return f"{self.method}, {self.setting}" if self.method == "+ projection" else self.method

    def __str__(self) -> str:
        """A line of the Markdown table under `HEADER`. The gain comes with its standard error."""
        gain = improved = ""
        if self.gains is not None:
            gain = f"{self.gains.mean():+.2f} ± {self.gains.std() / len(self.gains) ** 0.5:.2f}"
            improved = f"{int((self.gains > 0).sum())} of {len(self.gains)}"
        training = "" if self.training_seconds is None else f"{self.training_seconds:.0f}"
        cells = self.method, self.setting, f"{self.psnr.mean():.2f}", gain, improved, f"{self.ssim:.3f}"
        return "| " + " | ".join([*cells, f"{1000 * self.seconds:.1f}", training]) + " |"


def compare_ct(data: CTData, minutes: float, full: bool = True, views: int = 30) -> Iterator[Row]:
    """Yield the table's rows as they are finished, for 2.5% noise.

    Args:
        data: The images.
        minutes: The budget of each training: four of them, or eight if `full`.
        full: Whether to add a start from TV at the paper's weight, and projectors with the paper's objective.
        views: How many views the scanner takes.
    """
    trial = _Trial(data, ParallelBeam(data.clean.shape[-1], views), minutes, full)
    physics = trial.physics
    cutoff = trial.best((0.3, 0.4, 0.5, 0.7, 1.0, 1.5, 2.0, 4.0), lambda c: FBP(c)(trial.tuning_y, physics))
    yield trial.row("FBP", f"Hann window, cutoff {cutoff:g}", lambda: FBP(cutoff)(trial.y, physics))

    weights = [float(f"{AUTHORS_WEIGHT * 2 ** (n / 2):.2g}") for n in range(-8, 7)]
    rough = trial.best(weights, lambda w: trial.tv(w, trial.tuning_y))
    tuned = trial.best(
        [float(f"{rough * f:.2g}") for f in (0.85, 1, 1.15)], lambda w: trial.tv(w, trial.tuning_y)
    )
    on_fbp = trial.train(AdversarialRegularizer, data.clean, FBP(cutoff)(trial.scans, physics))
    if full:
        yield from trial.from_tv("TV, authors' weight", AUTHORS_WEIGHT, on_fbp, simulate=False)
    yield from trial.from_tv("TV, tuned", tuned, on_fbp, simulate=True)


class _Trial:
    def __init__(self, data: CTData, physics: ParallelBeam, minutes: float, full: bool) -> None:
        self.data, self.physics, self.minutes, self.full = data, physics, minutes, full
        self.scans, self.tuning_y, self.y = (
            physics.measure(images, seed=seed)
            for seed, images in enumerate((data.scanned, data.validation, data.test), 1)
        )

    def from_tv(self, name: str, weight: float, on_fbp: Trained, simulate: bool) -> Iterator[Row]:
        clean, physics = self.data.clean, self.physics
        start = self.row(name, f"weight {weight:g}", lambda: self.tv(weight, self.y))
        yield start
        estimates = self.tv(weight, self.scans)

        # Its inventors train the critic on FBP, and the projection paper on TV: the baseline gets the better.
        critics = {"FBP": on_fbp, "TV": self.train(AdversarialRegularizer, clean, estimates)}
        yield self.regularizer_row(critics, start, self.tv(weight, self.tuning_y))

        if self.full:
            literal, spent = self.train(train_projector, clean, estimates, surrogate=False)
            yield self.row("+ projection", "paper's objective", partial(literal, start.images), start, spent)
        unpaired, spent = self.train(train_projector, clean, estimates)
        yield self.row("+ projection", "unpaired", partial(unpaired, start.images), start, spent)
        loop = partial(projected_gradient, unpaired, self.y, physics, start.images)
        yield self.row("+ projected gradient", "unpaired, 10 iterations", loop, start, spent)

        if simulate:
            estimate = lambda x: self.tv(weight, physics.measure(x, seed=None))
            simulated, spent = self.train(train_projector, clean, estimate=estimate)
            yield self.row("+ projection", "simulated", partial(simulated, start.images), start, spent)

    def tv(self, weight: float, y: Tensor) -> Tensor:
        return torch.cat([TV(weight)(batch, self.physics) for batch in y.split(32)])

    def train(self, trainer: Callable[..., Any], *sets: Tensor, **options: Any) -> Trained:
        began = time.monotonic()
        return trainer(*sets, minutes=self.minutes, **options), time.monotonic() - began

    def regularizer_row(self, critics: dict[str, Trained], start: Row, tuning_start: Tensor) -> Row:
        """Tune the critic, its weight, the step and when to stop."""
        scores = {}
        for name, weight, step in product(critics, _WEIGHTS, _STEPS):
            descent = critics[name][0].iterates(
                self.tuning_y, self.physics, tuning_start, weight, step, _BOUNDS
            )
            for iterations, score in enumerate(self.scores_to_peak(descent), 1):
                scores[name, weight, iterations, step] = score
        name, weight, iterations, step = max(scores, key=scores.__getitem__)
        regularizer, spent = critics[name]
        descend = partial(regularizer, self.y, self.physics, start.images, weight, iterations, step, _BOUNDS)
        setting = f"{name} critic, weight {weight:g}, {iterations} x step {step:g}"
        return self.row("+ adversarial regulariser", setting, descend, start, spent)

    @torch.no_grad()
    def scores_to_peak(self, descent: Iterator[Tensor]) -> list[float]:
        scores = []
        for each in islice(descent, _ITERATIONS):
            scores.append(self.score(each))
            if max(scores[-3:]) < max(scores):
                break
        return scores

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
