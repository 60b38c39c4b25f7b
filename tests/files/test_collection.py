import pickle

import h5py
import numpy as np
import pytest
import torch

from invfold import InvfoldError, read_array, write_array
from invfold.files.collection import open_collection
from tests.files.samples import COMPLEX, STACK, head_mri, packaged, same


@pytest.mark.parametrize("suffix", ["npy", "npz", "h5", "tif", "pt", "mat", "73.mat", "nii", "nii.gz"])
def test_a_stack_splits_along_its_format_s_axis_or_the_one_given(tmp_path, suffix):
    path, v73 = (
        tmp_path / f"a.{suffix}",
        packaged("scipy.io.matlab", "tests", "data", "testhdf5_7.4_GLNX86.mat"),
    )
    write_array(path, STACK, like=v73 if suffix == "73.mat" else None)
    default = 2 if "mat" in suffix or "nii" in suffix else 0
    for axis, expected in ((None, default), (0, 0), (1, 1), (-1, 2)):
        items = open_collection(path, axis=axis)
        same(torch.stack(list(items), expected), STACK)
        same(pickle.loads(pickle.dumps(items))[-1], STACK.take(-1, expected))
        (copy,) = items.write(tmp_path / "out", (2 * item for item in items), overwrite=True)
        same(read_array(copy), 2 * STACK)
    assert items.names[:2] == [f"a.{suffix}[0]", f"a.{suffix}[1]"]


def test_a_folder_is_in_natural_order_without_its_clutter(tmp_path):
    folder = tmp_path / "scans [2]"
    for name, number in (("b10.npy", 3), ("B2.NPY", 2), ("a é.h5", 1), ("._b2.npy", 0), ("sub/c.npy", 0)):
        write_array(folder / name, np.full((2, 2), number))
    (folder / "Thumbs.db").write_text("")
    items = open_collection(folder)
    assert items.names == ["a é.h5", "B2.NPY", "b10.npy"]
    assert [item[0, 0] for item in items[:]] == [1, 2, 3]
    with pytest.raises(InvfoldError, match="exists"):
        items.write(folder, map(pytest.fail, "the work must not start"))
    with pytest.raises(InvfoldError, match="no files"):
        open_collection(tmp_path)


def test_a_pattern_keeps_names_apart(tmp_path):
    for patient in "ab":
        write_array(tmp_path / patient / "slice.npy", STACK)
    assert open_collection(tmp_path / "*" / "*.npy").names == ["a/slice.npy", "b/slice.npy"]


def test_lodopab_s_layout(tmp_path):
    for kind, values in (("observation", STACK), ("ground_truth", -STACK)):
        for number, part in enumerate((values[:3], values[3:])):
            with h5py.File(tmp_path / f"{kind}_test_{number:03}.hdf5", "w") as file:
                file["data"] = part
    items = open_collection(tmp_path / "observation_test_*.hdf5", axis=0)
    same(torch.stack(list(items)), STACK)
    assert items.names[3] == "observation_test_001.hdf5[0]"


def test_fastmri_s_layout(tmp_path):
    with h5py.File(tmp_path / "file1.h5", "w") as file:
        file.update(
            kspace=np.stack([COMPLEX, 2 * COMPLEX]), mask=np.arange(8) % 2 == 0, ismrmrd_header=b"<xml/>"
        )
    same(open_collection(tmp_path, "kspace", axis=0)[1], 2 * COMPLEX)
    assert read_array(tmp_path / "file1.h5", "mask").tolist() == [1, 0] * 4
    with pytest.raises(InvfoldError, match="axis 4"):
        open_collection(tmp_path, "kspace", axis=4)


def test_one_picture_is_one_item_and_an_mri_has_axial_slices():
    assert [item.shape for item in open_collection(packaged("skimage", "data", "rocket.jpg"))] == [
        (3, 427, 640)
    ]
    slices = open_collection(head_mri())
    assert len(slices) == 181 and torch.equal(slices[90], read_array(head_mri())[:, :, 90])
