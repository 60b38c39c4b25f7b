import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import invfold
from invfold import ConvergenceError, InvfoldError, train_projector
from invfold.imaging.phantoms import ellipses
from invfold.projection import pools
from invfold.projection.toys import TOYS
from tests.projection.problems import DISC, gain_db, image_projector, noisy, noisy_phantoms, own_critic

CLEAN, ESTIMATES = DISC.sets(300, 0)
UNSEEN = DISC.sets(300, 1)[1]


def left(projector):
    return DISC.distance_left(UNSEEN, projector(UNSEEN))


@pytest.mark.parametrize("name", TOYS)
def test_unseen_points_end_near_their_exact_projection(name):
    toy = TOYS[name]
    clean, estimates = toy.sets(2000, 0)
    unseen = toy.sets(500, 1)[1]
    assert toy.distance_left(unseen, train_projector(clean[:1500], estimates, steps=1200)(unseen)) < 0.2


@pytest.mark.parametrize("rule, mix", [("mean", 0), ("mixed", 0.5), ("sample", 1)])
def test_the_step_follows_its_rule(rule, mix):
    projector = train_projector(CLEAN, ESTIMATES, steps=100, stages=1, rule=rule, step_fraction=0.5, anchor=0)
    stage, clean, estimates = projector.stages[0], *map(projector.standardise, (CLEAN, ESTIMATES))
    critic = lambda u: stage.critic(u) / stage.lipschitz
    heights = critic(estimates) - critic(clean).mean()
    expected = 0.5 * ((1 - mix) * heights.mean() + mix * heights.relu())[:, None] * stage.gradient(estimates)
    torch.testing.assert_close(ESTIMATES - projector(ESTIMATES), projector.scale * expected)
    assert left(projector) < 0.75


def test_simulated_estimates_teach_it_to_denoise():
    assert gain_db(image_projector(), *noisy_phantoms(16)) > 4


def test_simulated_vectors_reach_the_conditional_mean():
    """For a unit Gaussian under unit noise, that is half the estimate."""
    clean = torch.randn(4000, 2, generator=torch.Generator().manual_seed(0))
    projector = train_projector(clean, estimate=lambda x: x + torch.randn_like(x), steps=300)
    assert (projector(clean) - clean / 2).norm() < 0.15 * (clean / 2).norm()


def test_unpaired_colour_images_improve():
    colour = lambda images: images.reshape(-1, 2, 24, 24)
    truth, estimates = map(colour, noisy_phantoms(96, 24))
    projector = train_projector(colour(ellipses(128, 24)), estimates[8:], steps=80)
    assert gain_db(projector, truth[:8], estimates[:8]) > 1  # Seeds give 1.5 to 2 dB.


def test_estimates_that_are_already_clean_are_left_alone():
    with pytest.warns(UserWarning, match="changes nothing"):
        projector = train_projector(ellipses(64, 24, 0), ellipses(64, 24, 1), steps=20)
    unseen = ellipses(4, 24, 2)
    assert torch.equal(projector(unseen), unseen)


def test_the_result_follows_the_datas_scale():
    ordinary = train_projector(CLEAN, ESTIMATES, steps=40, stages=2)(UNSEEN)
    for scale in (2.0**-34, 2.0**14):
        scaled = train_projector(scale * CLEAN, scale * ESTIMATES, steps=40, stages=2)
        torch.testing.assert_close(scaled(scale * UNSEEN) / scale, ordinary)


def test_a_seed_fixes_the_result_whatever_holds_the_data_and_nothing_else_changes():
    state, critic = torch.get_rng_state(), own_critic()
    run = lambda *sets, seed=0: train_projector(*sets, steps=16, critic=critic, seed=seed)(UNSEEN)
    expected = run(CLEAN, ESTIMATES)
    with torch.no_grad():
        assert torch.equal(run(CLEAN.numpy(), ESTIMATES.tolist()), expected)
    assert torch.equal(run(TensorDataset(CLEAN), TensorDataset(ESTIMATES, torch.arange(300))), expected)
    assert not torch.equal(run(CLEAN, ESTIMATES, seed=1), expected)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(critic.state_dict(), own_critic().state_dict(), rtol=0, atol=0)


def test_your_own_critic_trains():
    assert left(train_projector(CLEAN, ESTIMATES, steps=600, stages=3, critic=own_critic())) < 0.4


def test_a_budget_in_minutes_ends_with_all_stages_done():
    assert train_projector(CLEAN, ESTIMATES, minutes=0.01).record["finished"] == 8


def test_a_dataset_larger_than_memory_is_only_sampled(monkeypatch):
    class Endless(Dataset):
        reads = 0

        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            self.reads += 1
            return torch.full((1, 256, 256), index / 1e6)

    monkeypatch.setattr(pools, "_ENTRIES", 2**17)
    data = Endless()
    assert train_projector(data, estimate=noisy, steps=30).stages
    assert data.reads < 200


def test_a_killed_run_resumes_to_the_same_result(tmp_path):
    path, calls = tmp_path / "run.safetensors", []

    def interrupted(batch):
        if path.exists() and not calls:
            calls.append(invfold.load(path).record["finished"])
            raise KeyboardInterrupt
        return noisy(batch)

    run = lambda estimate, **more: train_projector(
        ellipses(16, 16), estimate=estimate, steps=20, stages=2, **more
    )
    with pytest.raises(KeyboardInterrupt):
        run(interrupted, checkpoint=path)
    assert calls == [1]
    torch.testing.assert_close(
        run(noisy, checkpoint=path).state_dict(), run(noisy).state_dict(), rtol=0, atol=0
    )


def test_a_checkpoint_of_other_settings_or_data_is_refused_and_kept(tmp_path):
    path = tmp_path / "run.safetensors"
    train_projector(CLEAN, ESTIMATES, steps=8, checkpoint=path)
    saved = path.read_bytes()
    with pytest.raises(InvfoldError, match=r"\(seed\)"):
        train_projector(CLEAN, ESTIMATES, steps=8, seed=1, checkpoint=path)
    with pytest.raises(InvfoldError, match=r"\(data\)"):
        train_projector(CLEAN, UNSEEN, steps=8, checkpoint=path)
    assert path.read_bytes() == saved


def test_a_diverging_critic_leaves_the_finished_stages(tmp_path):
    path = tmp_path / "run.safetensors"

    class Fragile(nn.Sequential):
        def forward(self, points):
            return super().forward(points) * (math.nan if path.exists() else 1)

    critic = Fragile(*own_critic())
    with pytest.raises(ConvergenceError, match=r"diverged.*stage 2") as caught:
        train_projector(CLEAN, ESTIMATES, steps=200, stages=2, critic=critic, checkpoint=path)
    assert len(caught.value.partial.stages) == len(invfold.Projector.load(path, critic).stages) == 1


def with_nan():
    points = ESTIMATES.clone()
    points[17, 1] = math.nan
    return points


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"estimates": torch.zeros(50, 3)}, r"\(2,\).*\(3,\)"),
        ({"estimates": with_nan()}, "Sample 17 of the estimates set holds NaN"),
        ({"estimates": TensorDataset(with_nan())}, "Sample 17 of the estimates set holds NaN"),
        ({"estimates": [*ESTIMATES, torch.zeros(3)]}, "Sample 300 .* one shape"),
        ({"estimates": TensorDataset(CLEAN, CLEAN)}, "several arrays"),
        ({"estimates": ESTIMATES[:3]}, "too few"),
        ({"estimates": ESTIMATES * 1j}, "complex"),
        ({"estimates": "a/folder/of/images"}, "not an array"),
        ({"estimates": noisy}, "estimate="),
        ({"estimates": None}, "either"),
        ({"estimate": noisy}, "not both"),
        ({"estimates": None, "estimate": lambda x: x[:, :1]}, "not measurements"),
        ({"estimates": None, "estimate": lambda x: x / 0}, "NaN"),
        ({"clean": np.ones((20, 2))}, "do not vary"),
        ({"minutes": 1}, "one budget"),
        ({"rule": "median"}, "rule"),
        ({"anchor": 1}, "anchor"),
        ({"stages": 0}, "stages"),
        ({"stages": 2.5}, "stages"),
        ({"steps": None, "minutes": "ten"}, "minutes"),
        ({"seed": None}, "seed"),
        ({"critic": nn.Linear(2, 2)}, "one number"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(InvfoldError, match=message):
        train_projector(**{"clean": CLEAN, "estimates": ESTIMATES, "steps": 8} | arguments)
