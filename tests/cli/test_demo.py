import re
from functools import partial

import pytest
from PIL import Image
from skimage import color, data, metrics, transform
from typer.testing import CliRunner

import invfold
from invfold import InvfoldError
from invfold.cli.app import app


def demo(*arguments):
    return CliRunner().invoke(app, ["demo", *map(str, arguments)], catch_exceptions=False)


def test_a_users_colour_photograph_is_restored_audited_and_reported(tmp_path, monkeypatch):
    # The real audit, with fewer runs of the solver.
    monkeypatch.setattr(
        invfold, "audit", partial(invfold.audit, k=3, count=8, starts=1, steps=3, grid=3), raising=False
    )
    Image.fromarray(data.astronaut()).save(tmp_path / "my photo.png")
    out = tmp_path / "new" / "demo"
    text = demo("--out", out, "--image", tmp_path / "my photo.png", "--size", 32, "--seed", 3).output

    audit = invfold.load(out / "audit.h5")
    truth = audit.truth.squeeze().numpy()
    assert abs(truth - transform.resize(color.rgb2gray(data.astronaut()), (32, 32))).mean() < 0.025
    assert (audit.seed, audit.settings["denoiser"], audit.settings["image"]) == (3, "bundled", "my photo.png")
    assert [level.snr_db for level in audit.levels] == [50, 70]
    wiener, blurred = map(float, re.search(r"Wiener.*: ([\d.]+) dB; of y: ([\d.]+) dB", text).groups())
    peer = metrics.peak_signal_noise_ratio(
        truth, audit.y.squeeze().numpy(), data_range=truth.max() - truth.min()
    )
    assert blurred == pytest.approx(peer, abs=0.06) and blurred < wiener < audit.psnr_db
    assert "my photo.png" in (out / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["--size", 3], "size is 3"),
        (["--denoiser", "pretrianed"], "no file pretrianed"),
        (["--image", "missing.png"], r"missing\.png"),
        (["--device", "abacus"], "cannot use the device"),
        (["ct"], "--out came before 'ct'"),
    ],
)
def test_bad_options_are_refused_and_nothing_is_written(tmp_path, arguments, cause):
    with pytest.raises(InvfoldError, match=cause):
        demo("--out", tmp_path / "demo", *arguments)
    assert not list(tmp_path.iterdir())


def test_existing_files_are_kept(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InvfoldError, match="exists"):
        demo("--out", tmp_path)
    with pytest.raises(InvfoldError, match="not a writable folder"):
        demo("--out", tmp_path / "report.html" / "inside")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
