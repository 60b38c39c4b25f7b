import math
import shutil
from dataclasses import fields, is_dataclass, replace
from functools import cache
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import invfold
from invfold import InvfoldError

VERSION_1 = Path(__file__).parent / "fixtures"


@cache
def small_audit():
    y = torch.linspace(0.1, 1, 12).view(3, 4)
    return invfold.audit(torch.tanh, y, (30, 40), truth=y, k=3, count=4, starts=1, steps=2, grid=3)


def assert_same(one, other):
    assert type(one) is type(other)
    if is_dataclass(one):
        saved = [field.name for field in fields(one) if not field.name.startswith("_")]
        assert_same(*([getattr(each, name) for name in saved] for each in (one, other)))
    elif isinstance(one, dict):
        assert_same(list(one.items()), list(other.items()))
    elif isinstance(one, tuple | list):
        for pair in zip(one, other, strict=True):
            assert_same(*pair)
    elif isinstance(one, torch.Tensor | np.ndarray):
        assert (one.dtype, one.shape, one.tolist()) == (other.dtype, other.shape, other.tolist())
    else:
        assert one == other


def test_an_audit_returns_whole_and_shared_parts_are_stored_once(tmp_path):
    small_audit().save(tmp_path / "é a.h5")
    loaded = invfold.load(tmp_path / "é a.h5")
    assert_same(loaded, small_audit())
    assert loaded.levels[1].manifold.spectrum is loaded.spectrum
    with pytest.raises(InvfoldError, match="no solver"):
        loaded.levels[0].manifold([0, 0])
    with pytest.raises(InvfoldError, match="exists"):
        loaded.save(tmp_path / "é a.h5")


def test_every_kind_of_value_survives(tmp_path):
    base = torch.tensor([[1.5, -2], [3, 1e-3]])
    waves = torch.complex(base, base.T)
    y = {
        "a/b": (base.half(), [base.bfloat16(), None]),
        3: [waves, waves.conj(), base, base.T],
        "_type": base[0, 0],
    }
    odd = replace(
        small_audit(),
        y=y,
        output=(base.numpy(), base > 0, base[:0], base[:0].long(), *(base + i for i in range(11))),
        psnr_db=-math.inf,
        notes=("é\0\udce9", ""),
        settings={"pair": (1, 2.0), "deep": {"list": [None, True]}, "long": "x" * 100_000},
    )
    odd.save(tmp_path / "a.h5")
    assert_same(invfold.load(tmp_path / "a.h5"), odd)
    with pytest.raises(InvfoldError, match="Cannot save the set"):
        replace(odd, y={1}).save(tmp_path / "b.h5")
    assert [path.name for path in tmp_path.iterdir()] == ["a.h5"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.attrs.update(format_version=2), "version 2"),
        (lambda file: file.attrs.pop("format"), "read_array"),
        (lambda file: file.attrs.update(_type="os.system"), "does not know"),
        (lambda file: file.attrs.update(_type="InvfoldError"), "does not know"),
        (lambda file: file.pop("spectrum"), "spectrum"),
        (lambda file: file.update(more=h5py.ExternalLink("other.h5", "/")), "points elsewhere"),
    ],
)
def test_altered_files_are_refused(tmp_path, change, message):
    small_audit().save(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        change(file)
    with pytest.raises(InvfoldError, match=message):
        invfold.load(tmp_path / "a.h5")


def test_damage_is_noticed(tmp_path):
    path = tmp_path / "a.h5"
    small_audit().save(path)
    whole, values = path.read_bytes(), small_audit().spectrum.values
    flipped = whole.replace(values.numpy().tobytes(), (values / 2).numpy().tobytes())
    for content in (flipped, whole[: len(whole) // 2], b"", b"text"):
        path.write_bytes(content)
        with pytest.raises(InvfoldError, match=r"a\.h5"):
            invfold.load(path)


# Users keep files like these. Never write them again: a new format version adds its own.
def test_a_version_1_audit_still_loads_and_reports(tmp_path):
    """The audit of y -> gains * y at 40 dB, with a truth that lies 0.1 above the output."""
    gains, y = torch.tensor([[10.0, 3, 2], [1, 1, 1]]), torch.arange(1.0, 7).view(2, 3)
    audit = invfold.load(VERSION_1 / "audit-v1.h5")
    (level,) = audit.levels
    assert torch.equal(audit.y, y) and torch.equal(audit.output, gains * y)
    assert audit.spectrum.values.tolist() == pytest.approx([10, 3, 2], rel=1e-3)
    assert level.radius == pytest.approx(y.norm().item() / 100)
    assert level.attack.gain == pytest.approx(10, rel=1e-3) and audit.psnr_db == pytest.approx(
        35.56, abs=0.01
    )
    torch.testing.assert_close(level.manifold.linear([level.radius, 0]), level.manifold.grid_outputs[2, 1])
    audit.report(tmp_path / "report.html")
    assert "35.6 dB" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_version_1_run_still_loads_and_reports(tmp_path):
    """Solvers with top gains of 10 and its square root, on one measurement and on one that holds NaN."""
    comparison = invfold.Comparison.load(shutil.copytree(VERSION_1 / "run-v1", tmp_path / "run"))
    top = {solver: record.singular_values[0] for solver, (record,) in comparison.finished.items()}
    assert top == pytest.approx({"harsh": 10, "mild": 10**0.5}, rel=1e-3)
    assert [(record.item, "NaN" in record.error) for record in comparison.failures] == [("1", True)] * 2
    comparison.report(tmp_path / "report.html")
    assert "mild is the least unstable" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_an_array_is_not_taken_for_a_damaged_projector(tmp_path):
    invfold.write_array(tmp_path / "y.npy", torch.ones(3))
    with pytest.raises(invfold.InvfoldError, match="read_array"):
        invfold.load(tmp_path / "y.npy")
