"""Train a projector, stage by stage."""

import copy
import math
import os
import warnings
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from invfold.atomic import PathLike
from invfold.default_device import cpu_by_default
from invfold.errors import ConvergenceError, InvfoldError
from invfold.limits import finite_number, whole_number
from invfold.projection.budget import Budget
from invfold.projection.critics import ImageCritic, default_critic, is_image
from invfold.projection.matching import match_surrogate
from invfold.projection.pools import Supply, clean_statistics
from invfold.projection.projector import Projector
from invfold.projection.samples import SampleSet
from invfold.projection.steps import choose_step, errors, fit_critic
from invfold.projection.surrogate import Surrogate
from invfold.projection.team import Team
from invfold.seeding import seeded

Rule = Literal["mean", "sample", "mixed"]
_MIX = {"mean": 0.0, "mixed": 0.5, "sample": 1.0}
_MATCHING = 0.3  # The largest share of the time that fitting the surrogate may take.
_UNEXPLAINED = (
    "blur, noise and smoothing do not explain how the estimates differ from the clean images, so any move "
    "could do harm. Give larger sets that show the same kind of subject, or simulate with estimate=."
)


@cpu_by_default()
def train_projector(
    clean: Any,
    estimates: Any = None,
    *,
    estimate: Callable[[Tensor], Any] | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    stages: int | None = None,
    rule: Rule | None = None,
    step_fraction: float | None = None,
    anchor: float = 0.1,
    surrogate: bool = True,
    critic: nn.Module | None = None,
    checkpoint: PathLike | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Projector:
    """Learn to move estimates towards the set of clean signals (Heaton, Wu Fung, Lin, Osher and Yin).

    Each stage fits a critic, chooses its step size, and moves the estimates by a Halpern update.
    Under `torchrun`, every process must make this call, and all get the same projector.

    Args:
        clean: Clean signals: an array (n, ...), or a map-style `Dataset`, which may be larger than memory.
            Images are (height, width) or (channels, height, width), 16 pixels a side or more; any other
            shape is treated as a vector.
        estimates: Reconstructions of the same shape, of any number, and unrelated to the clean signals.
        estimate: In place of `estimates`, a function from a batch of clean signals to simulated
            reconstructions of them. It should draw new noise on each call, from the global generators.
        minutes: The budget in time; 10 if neither budget is given.
        steps: The budget in optimiser steps, over all stages. The result is then reproducible from `seed`.
        stages: How many critics to train. By default 8 with the paper's objective, and 1 to 4 with pairs.
        rule: The step's length follows the "mean" distance, each "sample"'s own, or an even "mixed" of
            the two. By default "sample" for unpaired vectors, and otherwise "mean".
        step_fraction: The paper's alpha, the share of the distance to step. By default 0.5 for the
            paper's objective on images, and otherwise 1.
        anchor: Update k pulls back towards the start with weight `anchor` / k.
        surrogate: For unpaired images, fit a model of the damage to the two sets and train on its
            imitations. False uses the paper's objective, which matches distributions and can lower PSNR.
        critic: Your own network, from a batch of standardised signals to one number each. It is copied.
        checkpoint: A file that gets the projector after each stage. If it exists, training resumes from it.
        device: Where to train; by default where `clean` is.
        seed: The seed of everything random.
        progress: Whether to show a progress bar, on a terminal or in a notebook.

    Raises:
        InvfoldError: For sets that cannot be used, or a checkpoint of other settings or data.
        ConvergenceError: If a critic diverges. Its `partial` is the projector of the finished stages.
    """
    budget = Budget.of(minutes, steps)
    if (estimates is None) == (estimate is None) or (estimate is not None and not callable(estimate)):
        raise InvfoldError("Give either a set of `estimates`, or a function as `estimate=`, and not both.")
    clean_set = SampleSet(clean, "clean")
    source = estimate or _matching_set(estimates, clean_set)
    images = is_image(clean_set.shape)
    mode = "simulated" if estimate else "surrogate" if images and surrogate else "wasserstein"
    settings = _settings(mode, images, budget, stages, rule, step_fraction, anchor, seed)
    anchor, seed = settings["anchor"], settings["seed"]
    settings["data"] = [each.fingerprint() for each in (clean_set, source) if isinstance(each, SampleSet)]

    team = Team(torch.device(device or clean_set.device))
    with torch.inference_mode(False), torch.enable_grad():
        with seeded(seed):
            first = default_critic(clean_set.shape) if critic is None else _trainable_copy(critic)
        settings["critic"] = type(first).__name__
        projector = _resumed(checkpoint, settings, critic)
        if projector is None:
            projector = Projector(clean_set.shape, *clean_statistics(clean_set), anchor)
            projector.record = {"settings": settings, "finished": 0, "seconds": 0.0, "gains_db": []}
        projector.to(team.device)
        supply = Supply(projector, clean_set, source, isinstance(first, ImageCritic), seed)
        run = _Run(projector, supply, budget.resumed(projector.record["seconds"]), team, checkpoint)
        run.train(first.to(team.device), progress)
    if not projector.stages:
        cause = (
            _UNEXPLAINED if projector.relaxation == 0 else "no stage helped. Give more time or more samples."
        )
        warnings.warn(f"This projector changes nothing, because {cause}", stacklevel=2)
    return projector.eval()


class _Run:
    """The stages that are still to do. Each depends only on the seed and the stages before it."""

    def __init__(
        self, projector: Projector, supply: Supply, budget: Budget, team: Team, checkpoint: PathLike | None
    ) -> None:
        self.projector, self.supply, self.budget, self.team = projector, supply, budget, team
        self.checkpoint, self.record = checkpoint, projector.record
        self.settings = self.record["settings"]

    def train(self, first: nn.Module, progress: bool) -> None:
        done, stages = self.record["finished"], self.settings["stages"]
        shape = "Training {percentage:3.0f}% |{bar}| {elapsed}{postfix}"
        with tqdm(
            total=stages, bar_format=shape, disable=None if progress and self.team.rank == 0 else True
        ) as bar:
            if self.settings["mode"] == "surrogate" and done < stages:
                bar.set_postfix_str("matching the two sets")
                with seeded(self._seed(0)):
                    self._use_surrogate()
                if self.projector.relaxation == 0:
                    return
            for k in range(done + 1, stages + 1):
                bar.set_postfix_str(f"stage {k} of {stages}")
                previous = self.projector.stages[-1].critic if self.projector.stages else first
                with seeded(self._seed(k)):
                    self._stage(
                        k, _trainable_copy(previous), lambda part, k=k: bar.update(k - 1 + part - bar.n)
                    )
                bar.update(k - bar.n)

    def _stage(self, k: int, critic: nn.Module, report: Callable[..., Any]) -> None:
        settings, budget = self.settings, self.budget.for_stage(k, self.settings["stages"])
        anchor = settings["anchor"] / (len(self.projector.stages) + 1)
        pool, unseen = self.supply.draw(budget)
        try:
            fit_critic(critic, pool, anchor, budget, self.team, report)
            stage = choose_step(critic, unseen, anchor, _MIX[settings["rule"]], settings["step_fraction"])
        except ConvergenceError as error:
            kept = f"in {self.checkpoint}" if self.checkpoint and k > 1 else "as this error's `partial`"
            raise ConvergenceError(
                f"{error} This was in stage {k}; the {k - 1} before it are kept {kept}. "
                "Look for outliers in the data, or use a smoother critic.",
                self.projector,
            ) from None
        self.team.share_buffers(stage)
        helps = bool(stage.mean_step + stage.sample_step > 0)
        if helps and unseen.paired:
            before, after = self.team.agree(errors(stage, unseen, anchor))
            helps = after < before
            if helps:
                self.record["gains_db"].append(10 * math.log10(before / max(after, 1e-12 * before)))
        if helps:
            self.projector.stages.append(stage.requires_grad_(False).eval())
        self.record.update(finished=k, seconds=self.budget.elapsed)
        if self.checkpoint is not None and self.team.rank == 0:
            self.projector.save(self.checkpoint, overwrite=True)

    @torch.no_grad()
    def _use_surrogate(self) -> None:
        supply = self.supply
        if "surrogate" not in self.record:
            assert isinstance(supply.estimates, SampleSet)
            count = min(1024, max(32, self.budget.expected_steps // 8))
            clean, estimates = (
                supply.patches(supply.clean, count),
                supply.patches(supply.estimates, 4 * count),
            )
            match = self.team.agree(match_surrogate(clean, estimates, lambda: self.budget.within(_MATCHING)))
            self.record.update(surrogate=match.surrogate._asdict(), mismatch=[match.before, match.after])
            self.projector.relaxation = match.trust
        supply.estimates = Surrogate(**self.record["surrogate"])

    def _seed(self, k: int) -> int:
        return int(np.random.SeedSequence([self.settings["seed"], k, self.team.rank]).generate_state(1)[0])


def _settings(
    mode: str,
    images: bool,
    budget: Budget,
    stages: int | None,
    rule: str | None,
    step_fraction: float | None,
    anchor: float,
    seed: int,
) -> dict[str, Any]:
    """The arguments with their defaults filled in, checked."""
    paired = mode != "wasserstein"
    if stages is None:
        stages = min(4, 1 + budget.expected_steps // 1500) if paired else min(8, budget.expected_steps)
    if rule is None:
        rule = "mean" if paired or images else "sample"
    if step_fraction is None:
        step_fraction = 0.5 if images and not paired else 1.0
    stages, seed = whole_number("stages", stages, 1), whole_number("seed", seed, 0)
    step_fraction, anchor = finite_number("step_fraction", step_fraction), finite_number("anchor", anchor)
    for name, value, right, remedy in (
        ("stages", stages, stages <= min(budget.steps or 1000, 1000), "at most 1000, and at most the steps"),
        ("rule", rule, rule in _MIX, "'mean', 'sample' or 'mixed'"),
        ("step_fraction", step_fraction, 0 < step_fraction <= 1, "a number above 0 and at most 1"),
        ("anchor", anchor, 0 <= anchor < 1, "0 or more, and under 1, where the first update does nothing"),
    ):
        if not right:
            raise InvfoldError(f"Got {name}={value!r}. Give {remedy}.")
    return {
        "mode": mode,
        "budget": f"{budget.steps} steps" if budget.steps else f"{budget.seconds / 60:g} minutes",
        "stages": stages,
        "rule": rule,
        "step_fraction": step_fraction,
        "anchor": anchor,
        "seed": seed,
    }


def _matching_set(estimates: Any, clean: SampleSet) -> SampleSet:
    if callable(estimates) and not hasattr(estimates, "__len__"):
        raise InvfoldError("`estimates` is a function. Pass it as estimate=, without the s.")
    signals = SampleSet(estimates, "estimates")
    if signals.shape != clean.shape:
        raise InvfoldError(
            f"The clean signals have shape {clean.shape}, but the estimates have {signals.shape}. "
            "Give reconstructions, not measurements, cropped or resized to one shape."
        )
    return signals


def _trainable_copy(critic: Any) -> nn.Module:
    if not isinstance(critic, nn.Module) or next(critic.parameters(), None) is None:
        raise InvfoldError("The critic has no parameters to train. Give an instance of torch.nn.Module.")
    return copy.deepcopy(critic).float().requires_grad_()


def _resumed(
    checkpoint: PathLike | None, settings: dict[str, Any], critic: nn.Module | None
) -> Projector | None:
    if checkpoint is None or not os.path.lexists(checkpoint):
        return None
    projector = Projector.load(checkpoint, critic)
    saved = projector.record.get("settings", {})
    changed = [name for name in settings if saved.get(name) != settings[name]]
    if changed:
        raise InvfoldError(
            f"{checkpoint} comes from training with other settings ({', '.join(changed)}). "
            "Repeat those to resume it, or choose another file."
        )
    return projector
