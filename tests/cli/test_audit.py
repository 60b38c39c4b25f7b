import h5py
import numpy as np
import pydicom
import pytest
import torch
from typer.testing import CliRunner

import invfold
from invfold import InvfoldError, write_array
from invfold.cli.app import app
from tests.batch.solvers import FILE, GAINS, OPTIONS, measurements, table
from tests.files.samples import SLICES, dicom, make_series, same

USER_CODE = """
import torch
from neighbour_of_user_code import GAIN

model = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1, bias=False), torch.nn.BatchNorm2d(1, eps=1e-9)).eval()
torch.nn.init.constant_(model[0].weight, GAIN)
pairs = [{"y": torch.ones(1, 3, 3), "x": torch.eye(3)}] * 2
number = 3
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "unused")  # So that sys.path is restored.
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code" / "user.py").write_text(USER_CODE)
    (tmp_path / "my code" / "neighbour_of_user_code.py").write_text("GAIN = 4.0")
    (tmp_path / "script.py").write_text("raise SystemExit('usage: script')")
    write_array("y.npy", measurements(1)[0])


@pytest.fixture
def no_pages(monkeypatch):
    monkeypatch.setattr("invfold.Audit.report", lambda *_, **__: None)
    monkeypatch.setattr("invfold.Comparison.report", lambda *_, **__: None)


def audit(*arguments):
    arguments = ["audit", *map(str, arguments), "--out", "out", *OPTIONS]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).output


def test_a_model_on_a_dicom_slice_leaks_no_patient_tag(tmp_path):
    source = dicom("MR_small.dcm")
    with pytest.raises(InvfoldError, match=r"--ndim 4\) makes that \(1, 1, 64, 64\)"):
        audit("my code/user.py:model", source)
    printed = audit("my code/user.py:model", source, "--ndim", 4, "--truth", source, "--seed", 5)
    result = invfold.load("out/audit.h5")
    assert result.spectrum.values.tolist() == pytest.approx([4] * 3, rel=1e-3) and result.seed == 5
    assert "Top singular values: 4, 4, 4" in printed and "PSNR" in printed
    written = b"".join((tmp_path / "out" / name).read_bytes() for name in ("audit.h5", "report.html"))
    tags = pydicom.dcmread(source)
    assert not any(str(tag).encode() in written for tag in (tags.PatientName, tags.StudyInstanceUID))


def test_an_existing_output_is_refused_before_the_solver_is_imported(tmp_path, no_pages):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "report.html").write_text("mine")
    with pytest.raises(InvfoldError, match=r"report\.html exists"):
        audit("script.py:solver", "y.npy")
    audit("torch:tanh", "y.npy", "--overwrite")
    assert torch.equal(invfold.load("out/audit.h5").output, measurements(1)[0].tanh())


def test_keys_mask_noise_region_and_precision_reach_the_audit(no_pages):
    y = measurements(1)[0].double().numpy()
    with h5py.File("scan.h5", "w") as file:
        file.update(y=y, x=y, seen=np.arange(6) > 0)
    write_array("region.npy", np.arange(6) != 1)
    options = "--key y --truth-key x --mask-key seen --region region.npy --noise-std 0.5 --dtype float32"
    audit(f"{FILE}:harsh", "scan.h5", *options.split())
    result = invfold.load("out/audit.h5")
    assert result.spectrum.values[0].item() == pytest.approx(0.5 * GAINS[2].item(), rel=1e-3)
    assert result.y.dtype == torch.float32 and result.psnr_db is not None


def test_one_file_can_hold_every_question_and_the_quantity_is_named_like_a_solver(no_pages):
    np.savez("scan.npz", y=measurements(1)[0], std=np.arange(1, 7), lesion=np.arange(6) > 0)
    options = "--key y --noise-std-key std --region-key lesion --quantity torch:neg --dim 1 --tol 1e-4"
    audit(f"{FILE}:harsh", "scan.npz", *options.split())
    result = invfold.load("out/audit.h5")
    assert result.spectrum.values.tolist() == pytest.approx([6, 6, 6], rel=1e-3)
    assert torch.equal(result.output, -GAINS * result.y) and result.levels[0].manifold.dim == 1


def test_items_get_their_own_questions_from_a_key_a_folder_or_a_stack(no_pages):
    np.savez("scan.npz", y=measurements(2), seen=[GAINS > 0, GAINS < 10])
    write_array("std.npy", np.outer([1, 5], np.ones(6)))
    write_array("lesions/1.npy", (GAINS != 2)[None])
    write_array("lesions/2.npy", (GAINS != 3)[None])
    options = "--key y --axis 0 --mask-key seen --noise-std std.npy --per-item noise-std --region lesions"
    audit(f"{FILE}:harsh", "scan.npz", *options.split(), "--quantity", "torch:neg")
    found = [record.singular_values for record in invfold.Comparison.load("out").records]
    np.testing.assert_allclose(found, [[10, 3, 1], [10, 5, 5]], rtol=1e-3)


def test_a_dicom_series_as_one_volume(tmp_path, no_pages):
    audit("torch:neg", make_series(tmp_path / "series", SLICES), "--series")
    same(invfold.load("out/audit.h5").y, SLICES)


def test_a_failing_item_ends_in_an_error_after_the_rest_are_done(no_pages):
    stack = measurements(3)
    stack[0, 0] = torch.inf
    write_array("stack.h5", stack)
    with pytest.raises(InvfoldError, match=r"2 of 6 audits failed.*mild on stack\.h5\[0\]: y holds NaN"):
        audit(f"{FILE}:mild", f"{FILE}:harsh", "stack.h5", "--axis", 0)
    assert table("out").count("finished") == 4


def test_a_dataset_by_name_and_two_solvers_on_one_file(no_pages):
    printed = audit("my code/user.py:model", "my code/user.py:pairs", "--key=y", "--truth-key=x", "--ndim=4")
    assert "On 2 items" in printed and "median PSNR" in printed
    assert "mild is the least unstable" in audit(f"{FILE}:mild", f"{FILE}:harsh", "y.npy", "--overwrite")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["my code/user.py", "y.npy"], "file.py:name"),
        (["gone.py:solver", "y.npy"], "no file gone.py"),
        (["not_a_module_anywhere:solver", "y.npy"], "ModuleNotFoundError"),
        (["script.py:solver", "y.npy"], "SystemExit: usage"),
        (["my code/user.py:solver", "y.npy"], "its names: model"),
        (["my code/user.py:number", "y.npy"], "of type int"),
        (["torch:tanh", "gone.npy"], "No such file"),
        (["torch:tanh", "y.npy", "--device", "abacus"], "abacus"),
        (["torch:tanh", "y.npy", "--sbatch", "time=5"], "without --slurm"),
        (["torch:tanh", "y.npy", "--radius", 1], "radius"),
        (["torch:tanh", "y.npy", "--axis", 0, "--per-item", "mask"], "--per-item needs"),
        (["torch:tanh", "y.npy", "--axis", 0, "--series"], "one volume"),
        (["torch:tanh", dicom("emri_small.dcm"), "--ndim", 2], "--axis 0"),
    ],
)
def test_mistakes_get_a_message_and_leave_nothing(tmp_path, arguments, message):
    with pytest.raises(InvfoldError, match=message):
        audit(*arguments)
    assert not (tmp_path / "out").exists()
