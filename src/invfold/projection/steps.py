"""Steps 1 and 2 of the paper's training. Step 3, the update itself, is `Stage.forward`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from invfold.errors import ConvergenceError
from invfold.projection.budget import Budget
from invfold.projection.critics import ImageCritic, VectorCritic, gradients, values
from invfold.projection.objectives import PairedStep, Wasserstein, between, ideal_step
from invfold.projection.pools import Pool
from invfold.projection.stage import Stage, chunks, per_signal, root_size
from invfold.projection.team import Team

_WARM_UP = 20
_DIVERGED = 1e8  # Signals are standardised, so no healthy loss or slope comes near this.


def fit_critic(
    critic: nn.Module, pool: Pool, anchor: float, budget: Budget, team: Team, report: Callable[[float], None]
) -> None:
    """Step 1: train the critic to stand for the distance to the clean set."""
    objective: nn.Module = Wasserstein(critic)
    if pool.paired:
        reach = team.agree(float((pool.current - pool.clean).square().mean().sqrt()))
        objective = PairedStep(critic, anchor, reach or 1.0)
    # A user's critic may have parameters, such as a last bias, that have no effect on its gradient.
    objective = team.share_gradients(objective.train(), isinstance(critic, ImageCritic | VectorCritic))
    optimisers = _optimisers(critic, pool.paired)
    rates = [(group, group["lr"]) for optimiser in optimisers for group in optimiser.param_groups]
    for count, fraction in enumerate(map(team.agree, budget.fractions()), 1):
        if fraction >= 1:
            break
        for group, rate in rates:
            group["lr"] = rate * min(count / _WARM_UP, 1, 1.5 * (1 - fraction))
        loss = objective(*pool.batch())
        loss.backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
        if count % 10 == 1:  # Looking at the loss makes a GPU wait.
            _refuse_divergence(team.agree(loss.item()), "loss")
            report(fraction)
    critic.eval()


@torch.no_grad()
def choose_step(critic: nn.Module, pool: Pool, anchor: float, mix: float, fraction: float) -> Stage:
    """Step 2: make the critic 1-Lipschitz, and step by a fraction of the distance that it measures.

    `mix` is the weight of a signal's own distance against the mean distance.
    """
    stage = Stage(critic).to(pool.clean.device)
    count, root = min(len(pool.clean), len(pool.current)), root_size(pool.clean)
    probes = torch.cat([pool.current, pool.clean, between(pool.clean[:count], pool.current[:count])])
    steepest = _each(lambda u: gradients(critic, u).flatten(1).norm(dim=1), probes).max()
    _refuse_divergence(float(steepest), "slope")
    if steepest == 0:
        return stage
    stage.lipschitz.copy_(steepest)
    stage.level.copy_(_each(lambda u: values(critic, u), pool.clean).mean() / steepest / root)

    heights = _each(stage.height, pool.current)
    distance = heights.mean().relu()
    if pool.paired:
        # Pairs show the best length outright, by least squares. They are pairs that the critic has not seen.
        distance = heights.abs().mean()
        sizes = per_signal((1 - mix) * distance + mix * heights.relu(), pool.current)
        step = sizes * _each(stage.gradient, pool.current)
        overlap = (step * ideal_step(pool.clean, pool.start, pool.current, anchor)).sum()
        fraction *= float((overlap / step.square().sum()).nan_to_num(0).relu())
    stage.mean_step.copy_(fraction * (1 - mix) * distance / root)
    stage.sample_step.fill_(fraction * mix)
    return stage


@torch.no_grad()
def errors(stage: Stage, pool: Pool, anchor: float) -> tuple[float, float]:
    """The mean squared error of pairs before and after this stage."""
    moved = [
        stage(u, start, anchor) for u, start in zip(chunks(pool.current), chunks(pool.start), strict=True)
    ]
    before, after = ((each - pool.clean).square().mean() for each in (pool.current, torch.cat(moved)))
    return float(before), float(after)


def _each(function: Callable[[Tensor], Tensor], signals: Tensor) -> Tensor:
    return torch.cat([function(chunk) for chunk in chunks(signals)])


def _optimisers(critic: nn.Module, paired: bool) -> list[torch.optim.Optimizer]:
    parameters = [each for each in critic.parameters() if each.requires_grad]
    if not isinstance(critic, ImageCritic):
        return [torch.optim.Adam(parameters, 3e-3, betas=(0.9, 0.99), fused=True)]
    matrices, vectors = ([each for each in parameters if each.ndim == rank] for rank in (2, 1))
    pace = 1.0 if paired else 0.4
    return [
        torch.optim.Muon(matrices, 0.012 * pace, weight_decay=0.02, momentum=0.9, ns_steps=4),
        torch.optim.Adam(vectors, 2e-3 * pace, fused=True),
    ]


def _refuse_divergence(value: float, name: str) -> None:
    if not abs(value) < _DIVERGED:
        raise ConvergenceError(f"The critic diverged: its {name} reached {value:.3g}.")
