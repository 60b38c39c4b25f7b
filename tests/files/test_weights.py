from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import invfold
from invfold import InvfoldError, Projector, train_projector
from invfold.files import weights
from tests.projection.problems import DISC, image_projector, noisy_phantoms, own_critic, vector_projector

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("kind", ["images", "vectors"])
def test_version_1_always_loads_and_gives_the_same_result(kind):
    """Never regenerate these files: they stand for those that users hold."""
    example = np.load(FIXTURES / "projector-v1-examples.npz")
    result = invfold.load(FIXTURES / f"projector-v1-{kind}.safetensors")(example[f"{kind}_in"])
    assert result.numpy() == pytest.approx(example[f"{kind}_out"], abs=1e-4)
    assert np.abs(example[f"{kind}_out"] - example[f"{kind}_in"]).max() > 0.1


def test_a_round_trip_is_exact_and_overwrites_nothing(tmp_path):
    path, images = tmp_path / "é p.safetensors", noisy_phantoms(2)[1]
    image_projector().save(path)
    with pytest.raises(InvfoldError, match="exists"):
        vector_projector().save(path)
    state, loaded = torch.get_rng_state(), invfold.load(path)
    assert (
        torch.equal(loaded(images), image_projector()(images)) and loaded.record == image_projector().record
    )
    assert torch.equal(torch.get_rng_state(), state)


def test_your_own_critic_must_be_given_again(tmp_path):
    clean, estimates = DISC.sets(50, 0)
    projector = train_projector(clean, estimates, steps=60, stages=2, critic=own_critic())
    projector.save(tmp_path / "p")
    assert torch.equal(Projector.load(tmp_path / "p", own_critic())(estimates), projector(estimates))
    with pytest.raises(InvfoldError, match="critic="):
        invfold.load(tmp_path / "p")
    with pytest.raises(InvfoldError, match="do not fit"):
        Projector.load(tmp_path / "p", own_critic(3))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-100],
        lambda data: data[:-100] + bytes([data[-100] ^ 1]) + data[-99:],
        lambda data: data.replace(b'anchor\\": 0.1', b'anchor\\": 0.2'),
    ],
    ids=["empty", "cut short", "a flipped bit", "a changed header"],
)
def test_damage_is_noticed(tmp_path, damage):
    path = tmp_path / "p"
    vector_projector().save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InvfoldError, match="damaged"):
        Projector.load(path)


def test_other_files_are_named_for_what_they_are(tmp_path, monkeypatch):
    safetensors.torch.save_file({"weight": torch.ones(1)}, tmp_path / "other")
    torch.save({"weight": torch.ones(1)}, tmp_path / "pickle")
    with monkeypatch.context() as patch:
        patch.setattr(weights, "VERSION", 2)
        vector_projector().save(tmp_path / "newer")
    cases = {
        "other": "not those of a projector",
        "pickle": "not a saved",
        "newer": "Upgrade",
        "none": "Cannot read",
    }
    for name, message in cases.items():
        with pytest.raises(InvfoldError, match=message):
            Projector.load(tmp_path / name)
