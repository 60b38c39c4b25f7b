"""Files written by each field's own library read as the array that went in."""

import h5py
import imagecodecs
import nibabel
import numpy as np
import pytest
import scipy.io
import skimage.data
import tifffile
import torch
from PIL import Image

from invfold import read_array
from tests.files.samples import COLOUR, COMPLEX, GREY, STACK, head_mri, packaged, same

UNIT_GREY = GREY / np.float32(255)
UNIT_COLOUR = COLOUR.transpose(2, 0, 1) / np.float32(255)


def save_hdf5(path, values):
    with h5py.File(path, "w") as file:
        file.create_dataset("scan/data", data=values, compression="gzip")
        file["scan/comment"], file["noise"] = "text", 0.1


WRITERS = {
    "npy": np.save,
    "npz": lambda path, values: np.savez_compressed(path, values, sigma=0.1, label="text"),
    "h5": save_hdf5,
    "mat": lambda path, values: scipy.io.savemat(
        path, {"x": values, "n": 3, "s": "text"}, do_compression=True
    ),
    "tif": lambda path, values: tifffile.imwrite(path, values, photometric="minisblack"),
    "nii": lambda path, values: nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), path),
    "nii.gz": lambda path, values: nibabel.save(nibabel.Nifti2Image(values, np.eye(4)), path),
}
VARIANTS = {
    "plain": (STACK, STACK),
    "big-endian": (STACK.astype(">f4"), STACK),
    "Fortran order": (np.asfortranarray(STACK), STACK),
    "double": (STACK * np.float64(1e-10), STACK * np.float64(1e-10)),
    "complex": (COMPLEX, COMPLEX),
    "16-bit": ((STACK * 1000).astype(np.int16), np.trunc(STACK * 1000) + np.float32(0)),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("suffix", WRITERS)
def test_variants_give_the_same_array(tmp_path, suffix, variant):
    written, expected = VARIANTS[variant]
    WRITERS[suffix](tmp_path / f"a.{suffix}", written)
    path = (tmp_path / f"a.{suffix}").rename(tmp_path / f"Crâne n° 1 [été].{suffix.upper()}")
    same(read_array(str(path)), expected)
    assert read_array(path).is_contiguous()


@pytest.mark.parametrize("old_layout", [False, True])
def test_tensor_files(tmp_path, old_layout):
    path, tensor = tmp_path / "é 1.PT", torch.tensor(COMPLEX, requires_grad=True)
    torch.save(tensor.conj(), path, _use_new_zipfile_serialization=not old_layout)
    same(read_array(path), COMPLEX.conj())
    torch.save({"pair": (tensor, torch.tensor(GREY).bfloat16()), "step": 3}, path)
    same(read_array(path, "pair/1"), GREY.astype(np.float32))


def with_palette(indices, colours):
    image = Image.frombytes("P", indices.shape[::-1], indices.astype(np.uint8).tobytes())
    image.putpalette(colours.tobytes())
    return image


INDICES = np.arange(GREY.size).reshape(GREY.shape)
PICTURES = {
    "grey": (Image.fromarray(GREY), GREY),
    "grey with alpha": (Image.fromarray(GREY).convert("LA"), GREY),
    "grey palette": (with_palette(INDICES, GREY.repeat(3)), GREY),
    "colour": (Image.fromarray(COLOUR), COLOUR.transpose(2, 0, 1)),
    "colour with alpha": (Image.fromarray(COLOUR).convert("RGBA"), COLOUR.transpose(2, 0, 1)),
    "colour palette": (with_palette(INDICES, COLOUR), COLOUR.transpose(2, 0, 1)),
}


@pytest.mark.parametrize("kind", PICTURES)
def test_png_is_scaled_and_tiff_keeps_its_units(tmp_path, kind):
    image, expected = PICTURES[kind]
    image.save(tmp_path / "é a.PNG")
    image.save(tmp_path / "a.tiff", compression="tiff_lzw")
    same(read_array(tmp_path / "é a.PNG"), expected / np.float32(255))
    same(read_array(tmp_path / "a.tiff"), expected.astype(np.float32))


def test_png_bit_depths(tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(GREY.astype(np.uint16) * 257).save(path)
    same(read_array(path), UNIT_GREY)
    Image.fromarray(GREY > 99).save(path)
    same(read_array(path), (GREY > 99).astype(np.float32))
    with_palette(INDICES, COLOUR).save(path, transparency=0)
    same(read_array(path), UNIT_COLOUR)
    # All in the low byte, which an 8-bit reader would lose.
    path.write_bytes(imagecodecs.png_encode(COLOUR.astype(np.uint16)))
    same(read_array(path), COLOUR.transpose(2, 0, 1) / np.float32(65535))


def test_real_photographs():
    same(read_array(packaged("skimage", "data", "camera.png")), skimage.data.camera() / np.float32(255))
    rocket = skimage.data.rocket().transpose(2, 0, 1) / np.float32(255)
    same(read_array(packaged("skimage", "data", "rocket.jpg")), rocket)


def test_jpeg_is_upright_and_rgb(tmp_path):
    photo, exif = Image.fromarray(skimage.data.coffee()[:32, :48]), Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to show.
    photo.save(tmp_path / "plain.jpg", quality=100, subsampling=0)
    photo.save(tmp_path / "turned.JPEG", quality=100, subsampling=0, exif=exif)
    photo.convert("CMYK").save(tmp_path / "print.jpg", quality=100)
    plain = read_array(tmp_path / "plain.jpg")
    assert torch.equal(read_array(tmp_path / "turned.JPEG"), plain.rot90(-1, (1, 2)))
    assert (read_array(tmp_path / "print.jpg") - plain).abs().max() < 0.03


def test_tiff_stacks_however_they_were_written(tmp_path):
    path = tmp_path / "a.tif"
    for options in (
        {"imagej": True},
        {"ome": True},
        {"bigtiff": True, "byteorder": ">"},
        {"compression": "zlib"},
    ):
        tifffile.imwrite(path, STACK, **options)
        same(read_array(path), STACK)
    first, *rest = map(Image.fromarray, STACK)
    first.save(path, save_all=True, append_images=rest)
    same(read_array(path), STACK)
    path.unlink()
    for page in STACK:
        tifffile.imwrite(path, page, append=True)
    same(read_array(path), STACK)
    # tifffile's long-time default for a stack of three or four is planes of a colour picture.
    tifffile.imwrite(path, STACK[:4], photometric="rgb", planarconfig="separate")
    same(read_array(path), STACK[:4])
    assert read_array(packaged("skimage", "data", "multipage.tif")).shape == (2, 15, 10)


def test_files_from_matlab_itself():
    real = lambda name, key=None: read_array(packaged("scipy.io.matlab", "tests", "data", name), key)
    angles = np.arange(9)[None] * np.pi / 4
    same(real("testdouble_6.1_SOL2.mat"), angles)  # Big-endian.
    same(real("testhdf5_7.4_GLNX86.mat"), angles)  # Version 7.3.
    same(real("test3dmatrix_7.4_GLNX86.mat"), np.arange(1.0, 25).reshape((2, 3, 4), order="F"))
    np.testing.assert_allclose(real("testcomplex_7.4_GLNX86.mat"), np.exp(1j * angles), atol=1e-15)
    np.testing.assert_allclose(
        real("teststruct_7.4_GLNX86.mat", "teststruct/doublefield"), [[2**0.5, np.e, np.pi]]
    )


def test_complex_matlab_73_beside_text(tmp_path):
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["k"] = np.rec.fromarrays([COMPLEX.real.T, COMPLEX.imag.T], names="real,imag")
        file["label"] = np.array([[104], [105]], np.uint16)
        file["k"].attrs["MATLAB_class"], file["label"].attrs["MATLAB_class"] = (
            np.bytes_("single"),
            np.bytes_("char"),
        )
    same(read_array(tmp_path / "a.mat"), COMPLEX)


def test_nifti_is_in_real_units(tmp_path):
    image = nibabel.Nifti1Image(COLOUR.astype(np.int16), np.eye(4))
    image.header.set_slope_inter(0.5, -1024)
    nibabel.save(image, tmp_path / "a.nii")
    same(read_array(tmp_path / "a.nii"), COLOUR * np.float32(0.5) - 1024)
    big_endian = packaged("nibabel", "tests", "data", "anatomical.nii")
    same(read_array(big_endian), nibabel.load(big_endian).get_fdata(dtype=np.float32))


def test_a_real_head_mri():
    same(read_array(head_mri()), nibabel.load(head_mri()).get_fdata(dtype=np.float32))
