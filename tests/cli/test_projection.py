import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import invfold
from invfold import InvfoldError
from invfold.cli.app import app
from tests.projection.problems import DISC, image_projector, noisy_phantoms


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_train_then_project_a_stack_of_vectors(tmp_path):
    clean, estimates = DISC.sets(300, 0)
    np.savez("sets.npz", clean=clean, rough=estimates)
    np.save("new.npy", estimates[:50].double())
    train = (
        "train sets.npz sets.npz --key clean --estimates-key rough --steps 200 --stages 2 --out p.safetensors"
    )
    run(train)
    run("project p.safetensors new.npy --out better")
    result = torch.from_numpy(np.load("better/new.npy"))
    assert result.dtype == torch.float64 and DISC.distance_left(estimates[:50], result) < 0.4
    assert not list(tmp_path.glob("*.partial"))
    for again in (train, "project p.safetensors new.npy --out ."):
        with pytest.raises(InvfoldError, match="exists"):
            run(again)


def test_train_on_a_folder_with_simulated_estimates(tmp_path):
    (tmp_path / "clean").mkdir()
    for index, image in enumerate(noisy_phantoms(10, 16)[0]):
        Image.fromarray((255 * image[0]).byte().numpy()).save(f"clean/{index}.png")
    (tmp_path / "solver.py").write_text("import torch\nnoisy = lambda x: x + 0.2 * torch.randn_like(x)\n")
    run("train clean --estimate solver.py:noisy --steps 20 --out p")
    assert invfold.load("p").record["gains_db"][0] > 0


SOLVER_THAT_DIES = """
import os, pathlib, torch

def noisy(x):
    if pathlib.Path("p.partial").exists() and pathlib.Path("fuse").exists():
        os._exit(9)
    return x + torch.randn_like(x)
"""


@pytest.mark.slow
def test_the_same_command_resumes_after_its_process_dies(tmp_path):
    np.save("clean.npy", DISC.sets(100, 0)[0])
    (tmp_path / "dying.py").write_text(SOLVER_THAT_DIES)
    (tmp_path / "fuse").touch()
    train = "train clean.npy --estimate dying.py:noisy --steps 60 --stages 3 --out"
    assert subprocess.run([sys.executable, "-m", "invfold", *train.split(), "p"]).returncode == 9
    assert invfold.load("p.partial").record["finished"] == 1
    (tmp_path / "fuse").unlink()
    run(f"{train} p")
    run(f"{train} unbroken")
    resumed, unbroken = (invfold.load(name).state_dict() for name in ("p", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_images_of_any_size_keep_their_format_and_units(tmp_path):
    image_projector().save("p")
    (tmp_path / "in").mkdir()
    for size in (20, 33):
        image = noisy_phantoms(1, size)[1][0, 0].clamp(0, 1)
        Image.fromarray((65535 * image).numpy().astype(np.uint16)).save(f"in/{size}.png")
    np.save("one.npy", image)
    run("project p in --out out")
    run("project p one.npy --out out")
    expected = image_projector()(image[None])[0].numpy()
    assert np.load("out/one.npy") == pytest.approx(expected)
    assert np.asarray(Image.open("out/33.png")) / 65535 == pytest.approx(expected.clip(0, 1), abs=1e-3)
    assert Image.open("out/20.png").size == (20, 20)


@pytest.mark.parametrize(
    "array, message", [(np.full((20, 20), np.nan), "NaN"), (np.ones((2, 3, 20, 20)), "shape")]
)
def test_signals_that_do_not_fit_are_named(tmp_path, array, message):
    image_projector().save("p")
    np.save("bad.npy", array)
    with pytest.raises(InvfoldError, match=f"bad.npy.*{message}"):
        run("project p bad.npy --out out")
    assert not (tmp_path / "out" / "bad.npy").exists()


def test_the_toy_demo_makes_an_animation():
    assert "left" in run("demo toy --steps 80 --out demo")
    assert Image.open("demo/toy.gif").n_frames > 8


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This projector changes nothing")
def test_the_ct_demo_prints_every_method(tmp_path):
    output = run("demo ct --size 32 --count 16 --minutes 0.02 --out demo")
    rows = [line.split("|") for line in output.splitlines() if line.startswith("| ")][1:]
    assert len(rows) == 6 and float(rows[1][3]) > float(rows[0][3])
    assert "adversarial regulariser" in (tmp_path / "demo/ct.md").read_text(encoding="utf-8")
    assert Image.open("demo/ct.png").width == 1000
