import os
from itertools import combinations

import h5py
import numpy as np
import pytest
import torch

from invfold import InvfoldError
from invfold.imaging import LoDoPaB, ellipse_data, ellipses, head_ct
from invfold.imaging.ct_data import HEAD_RANGES
from invfold.imaging.head import HEAD_CT


def test_a_phantom_depends_only_on_its_seed_and_index():
    images = ellipses(5, 32, seed=3)
    assert torch.equal(images[:2], ellipses(2, 32, seed=3))
    assert (images.amin((1, 2, 3)) == 0).all() and (images.amax((1, 2, 3)) == 1).all()


def test_no_phantom_is_in_two_sets():
    data = ellipse_data(20, 10, 16)
    images = torch.cat([data.clean, data.scanned, data.validation, data.test])
    assert len(images.unique(dim=0)) == len(images)


def test_head_ranges_have_gaps():
    for (name, ranges), (other, others) in combinations(HEAD_RANGES.items(), 2):
        gap = min(abs(i - j) - 1 for a in ranges for b in others for i in a for j in b)
        assert gap >= (3 if len({name, other} & {"clean", "scanned"}) == 1 else 1)


@pytest.mark.skipif(not os.path.exists(HEAD_CT), reason="needs Debian's invesalius-examples")
def test_the_head_has_air_around_it_and_brain_like_water():
    slices = head_ct(64)
    assert slices.shape == (108, 1, 64, 64)
    units = 3000 * slices[60, 0] - 1000
    assert units[0, 0] < -950 and 0 < units[26:38, 26:38].median() < 60 and units.max() > 700


def test_a_missing_head_names_the_package(tmp_path):
    with pytest.raises(InvfoldError, match="invesalius-examples"):
        head_ct(path=tmp_path / "none.inv3")


def write_lodopab(folder, counts):
    """Slice i is filled with i."""
    folder.mkdir(exist_ok=True)
    numbers = np.split(np.arange(sum(counts), dtype="f4"), np.cumsum(counts)[:-1])
    for index, each in enumerate(numbers):
        with h5py.File(folder / f"ground_truth_train_{index:03}.hdf5", "w") as file:
            file["data"] = each[:, None, None] * np.ones((4, 4), "f4")
    np.savetxt(folder / "patient_ids_rand_train.csv", np.arange(sum(counts)) % 7, fmt="%d")


def test_lodopab_runs_across_files_and_splits_by_patient(tmp_path):
    write_lodopab(tmp_path, [128, 128, 5])
    data = LoDoPaB(tmp_path)
    assert len(data) == 261 and torch.equal(data[258], torch.full((1, 4, 4), 258.0))
    first, second = ({int(image[0, 0, 0]) for image in half} for half in data.split_by_patient())
    assert len(first | second) == 261 and not {i % 7 for i in first} & {i % 7 for i in second}


def test_an_incomplete_lodopab_is_refused(tmp_path):
    write_lodopab(tmp_path, [128, 100, 128])
    with pytest.raises(InvfoldError, match=r"001\.hdf5 does not hold 128"):
        LoDoPaB(tmp_path)
    (tmp_path / "ground_truth_train_001.hdf5").unlink()
    with pytest.raises(InvfoldError, match=r"001\.hdf5 is missing"):
        LoDoPaB(tmp_path)
