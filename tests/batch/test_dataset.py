import csv
import gc
import io
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import invfold
from invfold import Audit, InvfoldError, audit_dataset, write_array
from tests.batch.solvers import CHEAP, GAINS, harsh, measurements, mild, noisy, table

Y = measurements(4)


@pytest.fixture(autouse=True)
def no_pages(monkeypatch):
    """Drawing takes longer than these audits. test_page.py covers it."""
    monkeypatch.setattr("invfold.Comparison.report", lambda *_, **__: None)


def run(solvers, data, out, **options):
    return audit_dataset(solvers, data, out, **CHEAP | options)


def save_each(folder, arrays, name="{}.npy"):
    for index, array in enumerate(arrays):
        write_array(folder / name.format(index), array, overwrite=True)
    return folder


def test_the_table_holds_the_closed_form_answers(tmp_path):
    comparison = run([harsh, mild], Y, tmp_path, truth=Y * GAINS + 0.1)
    rows = list(csv.DictReader(io.StringIO(table(tmp_path))))
    assert [(row["item"], row["solver"]) for row in rows[:3]] == [
        ("0", "harsh"),
        ("0", "mild"),
        ("1", "harsh"),
    ]
    for row, y in zip(rows[::2], Y, strict=True):
        x = y * GAINS
        assert float(row["sigma_1"]) == pytest.approx(10, rel=1e-3)
        assert float(row["amplification_db"]) == pytest.approx(
            20 * math.log10(10 * y.norm() / x.norm()), abs=0.01
        )
        assert float(row["psnr_db"]) == pytest.approx(20 * math.log10((x.max() - x.min()) / 0.1), abs=0.01)
    assert [(s.solver, s.wins) for s in comparison.standings] == [("mild", 4), ("harsh", 0)]
    assert "mild is the least unstable" in comparison.finding and "from harsh" in comparison.finding


def test_an_item_s_seed_is_its_own_and_repeats_its_audit(tmp_path):
    folder, state = save_each(tmp_path / "y", Y), torch.get_rng_state()
    records = run(noisy, folder, tmp_path / "all").records
    assert len({record.seed for record in records}) == 4 and torch.equal(state, torch.get_rng_state())
    (folder / "0.npy").unlink()
    assert run(noisy, folder, tmp_path / "fewer").records == records[1:]
    alone = invfold.audit(noisy, Y[2], 40, k=3, count=2, starts=1, steps=2, grid=3, seed=records[2].seed)
    assert alone.levels[0].attack.output_snr_db == records[2].levels[0]["attack_snr_db"]


def test_a_rerun_does_only_the_new_work(tmp_path):
    folder = save_each(tmp_path / "y", Y[:3])
    run(harsh, folder, tmp_path / "out")
    written = {path: path.stat().st_ino for path in tmp_path.glob("out/records/*/*")}
    resumed = run([harsh, noisy], save_each(folder, Y), tmp_path / "out", tol=1e-3)
    assert len(written) == 3 and written == {path: path.stat().st_ino for path in written}
    assert resumed.records == run([harsh, noisy], folder, tmp_path / "fresh").records


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"snr_db": 30}, r"snr_db was \[40.0\] and is now \[30.0\]"),
        ({"solvers": {"another": harsh}}, "other items or solvers"),
        ({"seed": 1}, "seed was 0"),
        ({"mask": GAINS > 1}, "mask was None"),
        ({"data": Y[:2].flip(0)}, "item '0' has changed"),
        ({"truth": Y[:2]}, "item '0' has changed"),
        ({"solvers": {"s": lambda y: 1.005 * harsh(y)}}, "no longer gives"),
        # The same output at the measurement, but not the same stability.
        ({"solvers": {"s": lambda y: harsh(y) + 50 * (y - Y[0])}}, "no longer gives"),
    ],
)
def test_a_rerun_refuses_to_mix(tmp_path, change, message):
    arguments = {"solvers": {"s": harsh}, "data": Y[:2], "out": tmp_path}
    run(**arguments)
    before = table(tmp_path)
    with pytest.raises(InvfoldError, match=message):
        run(**arguments | change)
    assert table(tmp_path) == before
    run(**arguments | change, overwrite=True)
    assert table(tmp_path) != before


def test_failures_are_recorded_left_out_of_medians_and_retried(tmp_path):
    folder, broken = save_each(tmp_path / "y", Y), [True]
    (folder / "1.npy").write_bytes(b"")

    def picky(y):
        if broken and torch.equal(y, Y[2]):
            raise ValueError("not this one")
        return mild(y)

    with pytest.warns(UserWarning, match="3 of 8 audits failed"):
        comparison = run([harsh, picky], folder, tmp_path / "out")
    assert [record.item for record in comparison.failures] == ["1.npy", "1.npy", "2.npy"]
    assert "not this one" in table(tmp_path / "out") and "3 of 8 audits failed" in comparison.finding
    assert [record.item for record in comparison.shared["harsh"]] == ["0.npy", "3.npy"]
    broken.clear()
    assert not run([harsh, picky], save_each(folder, Y), tmp_path / "out").failures


def test_settings_that_never_worked_can_be_mended(tmp_path):
    with pytest.warns(UserWarning, match="count is 0"):
        assert "No item is left" in str(run(harsh, Y, tmp_path, count=0))
    assert not run(harsh, Y, tmp_path).failures


def test_only_the_least_stable_audits_stay_on_disk_and_none_in_memory(tmp_path):
    data, alive = measurements(8), []

    class Watched:
        __len__ = data.__len__

        def __getitem__(self, index):
            if index == 7:
                gc.collect()
                alive.append(count_audits())
            return data[index]

    count_audits = lambda: sum(type(thing) is Audit for thing in gc.get_objects())
    gc.collect()
    before = count_audits()
    run(harsh, Watched(), tmp_path, keep=2)
    worst = (data.norm(dim=1) / (data * GAINS).norm(dim=1)).topk(2).indices
    kept = [invfold.load(path).y.tolist() for path in tmp_path.glob("audits/*/*")]
    assert sorted(kept) == sorted(data[worst].tolist()) and alive == [before]


def test_a_dataset_of_pairs_needs_keys_and_may_draw_noise(tmp_path):
    class Pairs(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            y = torch.rand(6) + 1
            return harsh(y), y

    with pytest.raises(InvfoldError, match="these are 1 and 0"):
        run(harsh, Pairs(), tmp_path)
    with pytest.raises(InvfoldError, match="no part 'y'"):
        run(harsh, Pairs(), tmp_path, key="y")
    records = run(harsh, Pairs(), tmp_path, key=1, truth_key=0).records
    assert [record.psnr_db for record in records] == [math.inf] * 2
    assert run(harsh, Pairs(), tmp_path, key=1, truth_key=0).records == records


def test_truths_are_paired_by_name(tmp_path):
    folder = save_each(tmp_path / "y", Y, "noisy_{:03}.npy")
    truths = save_each(tmp_path / "x", Y * GAINS, "{}-clean.h5")
    assert {record.psnr_db for record in run(harsh, folder, tmp_path / "a", truth=truths).records} == {
        math.inf
    }
    (truths / "1-clean.h5").rename(truths / "7-clean.h5")
    with pytest.raises(InvfoldError, match=r"noisy_001\.npy would be paired with .*2-clean"):
        run(harsh, folder, tmp_path / "b", truth=truths)
    with pytest.raises(InvfoldError, match="4 measurements and 3 truths"):
        run(harsh, folder, tmp_path / "b", truth=Y[:3])


def test_each_item_can_have_its_own_measured_entries(tmp_path):
    data = (Y[:2] * torch.tensor([[0], [1]]).where(GAINS == 10, 1)).numpy()
    records = run(lambda y: y * GAINS, data, tmp_path, mask="nonzero", ndim=2).records
    assert [record.singular_values[0] for record in records] == pytest.approx([3, 10], rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"solvers": [lambda y: y, lambda y: -y]}, "different names"),
        ({"solvers": torch.nn.Identity}, "a class"),
        ({"data": []}, "0 items"),
        ({"data": iter(Y)}, "has a length"),
        ({"data": np.float32(1)}, "Cannot take items"),
        ({"snr": 3}, "no setting 'snr'"),
        ({"per_item": {"k": [1] * 4}}, "cannot differ"),
        ({"per_item": {"mask": Y}, "mask": GAINS}, "both for all items and for each"),
        ({"per_item": {"region": Y[:3]}}, "4 measurements and 3 regions"),
        ({"quantity": "torch:no_such_function"}, "has no 'no_such_function'"),
        ({"executor": 4}, "no submit"),
        ({"device": "abacus"}, "abacus"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, arguments, message):
    with pytest.raises(InvfoldError, match=message):
        run(**{"solvers": harsh, "data": Y, "out": tmp_path / "out"} | arguments)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["results.csv", "report.html", "run.json", "audits/mine.h5"])
def test_other_files_in_the_folder_are_never_replaced(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InvfoldError, match="another"):
        run(harsh, Y, tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_each_item_can_have_its_own_noise_level_and_region(tmp_path):
    regions = torch.stack([GAINS < 10, GAINS < 3])
    items = [{"y": y, "lesion": region} for y, region in zip(Y, regions, strict=False)]
    options = {"key": "y", "per_item_keys": {"region": "lesion"}}
    with ThreadPoolExecutor(1) as thread:
        found = run(harsh, items, tmp_path, per_item={"noise_std": [0.5, 4.0]}, executor=thread, **options)
    assert [record.singular_values[0] for record in found.records] == pytest.approx([1.5, 8], rel=1e-3)
    with pytest.raises(InvfoldError, match="item '1' has changed"):
        run(harsh, items, tmp_path, per_item={"noise_std": [0.5, 2.0]}, **options)


def test_a_run_loads_from_its_folder_even_if_unfinished(tmp_path):
    comparison = run([mild, harsh], Y[:2], tmp_path)
    loaded = invfold.Comparison.load(tmp_path)
    assert (loaded.records, loaded.settings) == (comparison.records, comparison.settings)
    next(tmp_path.glob("records/harsh*/1*")).unlink()
    (missing,) = invfold.Comparison.load(tmp_path).failures
    assert (missing.solver, missing.item, missing.seed) == ("harsh", "1", comparison.records[3].seed)
    with pytest.raises(InvfoldError, match="holds no run"):
        invfold.Comparison.load(tmp_path / "records")
    with pytest.raises(InvfoldError, match=r"Comparison\.load"):
        invfold.load(tmp_path)


def test_a_data_file_among_the_solvers_is_explained(tmp_path):
    """An unquoted pattern puts it there."""
    invfold.write_array(tmp_path / "0.npy", torch.ones(3))
    with pytest.raises(invfold.InvfoldError, match="quoted pattern"):
        invfold.audit_dataset([str(tmp_path / "0.npy")], [torch.ones(3)], tmp_path / "run")
