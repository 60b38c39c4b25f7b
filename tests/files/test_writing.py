import h5py
import nibabel
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from invfold import InvfoldError, read_array, write_array
from tests.files.samples import COLOUR, COMPLEX, GREY, STACK, packaged, same


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    values=arrays(
        st.sampled_from(["f4", "f8", "c8", "c16"]), array_shapes(min_dims=2, max_dims=4, max_side=4)
    ),
    suffix=st.sampled_from(["npy", "NPZ", "h5", "mat", "tif", "nii", "NII.GZ", "pt"]),
)
def test_what_is_written_is_read_back(tmp_path_factory, values, suffix):
    path = tmp_path_factory.mktemp("w") / f"a.{suffix}"
    write_array(path, torch.from_numpy(values))
    same(read_array(path), values)


@pytest.mark.parametrize("pixels", [GREY, GREY.astype(np.uint16) * 250, COLOUR], ids=["8", "16", "colour"])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_a_picture_keeps_its_depth_and_units(tmp_path, pixels, suffix):
    source, copy = tmp_path / f"in.{suffix}", tmp_path / f"out.{suffix}"
    Image.fromarray(pixels).save(source)
    write_array(copy, read_array(source).flip(-1), like=source)
    np.testing.assert_array_equal(np.asarray(Image.open(copy)), pixels[:, ::-1], strict=True)


def test_pictures_clip_and_never_wrap(tmp_path):
    write_array(tmp_path / "a.png", torch.tensor([[[[-0.1, 0.2, 1.1]]]]))
    assert np.asarray(Image.open(tmp_path / "a.png")).tolist() == [[0, 13107, 65535]]
    tifffile.imwrite(tmp_path / "in.tif", GREY)
    write_array(tmp_path / "a.tif", np.array([[-3, 7.6, 300]]), like=tmp_path / "in.tif")
    assert tifffile.imread(tmp_path / "a.tif").tolist() == [[0, 8, 255]]
    rocket = packaged("skimage", "data", "rocket.jpg")
    write_array(tmp_path / "a.jpg", read_array(rocket), like=rocket)
    assert (read_array(tmp_path / "a.jpg") - read_array(rocket)).abs().max() < 0.02


def test_keys_and_matlab_s_version_carry_over(tmp_path):
    np.savez(tmp_path / "in.npz", sinogram=STACK)
    write_array(tmp_path / "out.npz", STACK + 1, like=tmp_path / "in.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["sinogram"], STACK + 1)
    v73 = packaged("scipy.io.matlab", "tests", "data", "testhdf5_7.4_GLNX86.mat")
    write_array(tmp_path / "out.mat", COMPLEX, like=v73)
    assert (tmp_path / "out.mat").read_bytes()[124:128] == v73.read_bytes()[124:128]
    assert h5py.File(tmp_path / "out.mat")["testdouble"].shape == COMPLEX.shape[::-1]
    same(read_array(tmp_path / "out.mat"), COMPLEX)


def test_nifti_keeps_its_geometry_and_loses_its_free_text(tmp_path):
    image = nibabel.Nifti1Image(COLOUR, np.diag([2.0, -3, 4, 1]))
    image.header["descrip"] = b"Jane Doe"
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"Jane Doe"))
    nibabel.save(image, tmp_path / "in.nii")
    write_array(tmp_path / "out.nii", COLOUR + np.float32(0.25), like=tmp_path / "in.nii")
    copy = nibabel.load(tmp_path / "out.nii")
    assert (copy.affine == image.affine).all() and (copy.get_fdata() == COLOUR + 0.25).all()
    assert b"Jane" not in (tmp_path / "out.nii").read_bytes()


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("a.png", STACK, "a picture has shape"),
        ("a.png", COMPLEX[0], "real, finite"),
        ("a.jpg", STACK[0] * np.nan, "real, finite"),
        ("a.dcm", STACK, "needs a source"),
        ("a.xyz", STACK, "which format"),
        ("a.npy", ["text"], "plain numbers"),
    ],
)
def test_a_refused_write_loses_nothing(tmp_path, name, values, message):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InvfoldError, match="exists"):
        write_array(tmp_path / name, values)
    with pytest.raises(InvfoldError, match=message):
        write_array(tmp_path / name, values, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
