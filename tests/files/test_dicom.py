import shutil
import tarfile
from pathlib import Path

import numpy as np
import pydicom
import pytest
import torch

from invfold import InvfoldError, read_array, write_array
from invfold.files.collection import open_collection
from tests.files.samples import SLICES, dicom, make_series, same


@pytest.mark.parametrize("name", ["ct.dcm", "CT é.DCM", "IM0001", "1.2.840.113619.2.55", "a.IMA"])
def test_a_ct_slice_is_in_hounsfield_units_under_any_name(tmp_path, name):
    shutil.copy(dicom("CT_small.dcm"), tmp_path / name)
    same(read_array(tmp_path / name), pydicom.dcmread(dicom("CT_small.dcm")).pixel_array - np.float32(1024))


@pytest.mark.parametrize(
    ("plain", "variant"),
    [("MR_small", f"MR_small_{kind}") for kind in ("RLE", "bigendian", "implicit", "jp2klossless")]
    + [("MR_small", "MR_small_jpeg_ls_lossless"), ("SC_rgb", "SC_rgb_jpeg_gdcm"), ("693_UNCR", "693_J2KR")]
    + [("emri_small", "emri_small_RLE"), ("color-px", "color-pl"), ("OBXXXX1A", "OBXXXX1A_rle")],
)
def test_transfer_syntaxes_give_the_same_array(plain, variant):
    assert torch.equal(read_array(dicom(f"{variant}.dcm")), read_array(dicom(f"{plain}.dcm")))


def test_frames_and_colour():
    same(
        read_array(dicom("emri_small.dcm")), pydicom.dcmread(dicom("emri_small.dcm")).pixel_array.astype("f4")
    )
    enhanced = dicom("eCT_Supplemental.dcm")  # Its rescaling is in a functional group.
    same(read_array(enhanced), pydicom.dcmread(enhanced).pixel_array - np.float32(1024))
    colour = read_array(dicom("SC_rgb_2frame.dcm"))
    assert colour.shape == (2, 3, 100, 100) and colour[0, :, 5, 50].tolist() == [255, 0, 0]
    assert open_collection(dicom("emri_small.dcm"))[3].shape == (64, 64)
    assert len(open_collection(dicom("SC_rgb.dcm"))) == 1


def test_a_file_without_preamble_or_meta_header(tmp_path):
    data = pydicom.dcmread(dicom("MR_small_implicit.dcm"))
    data.preamble, data.file_meta = None, pydicom.dataset.FileMetaDataset()
    data.save_as(tmp_path / "old.dcm", implicit_vr=True, little_endian=True)
    assert torch.equal(read_array(tmp_path / "old.dcm"), read_array(dicom("MR_small.dcm")))


def test_a_series_is_ordered_in_space_and_several_are_listed(tmp_path):
    make_series(tmp_path, SLICES)
    (tmp_path / "notes.txt").write_text("beside the series")
    shutil.copy(dicom("rtplan.dcm"), tmp_path)
    same(read_array(tmp_path), SLICES)
    make_series(tmp_path, SLICES[:2], "1.2.4", "SCOUT")
    with pytest.raises(InvfoldError, match=r"'IM1' \(5, 6, 8\), 'SCOUT1' \(2, 6, 8\)"):
        read_array(tmp_path)
    same(read_array(tmp_path, "SCOUT1"), SLICES[:2])


@pytest.mark.parametrize("kept", [0, 0.04, 0.3, 0.999])
@pytest.mark.filterwarnings("ignore")
def test_a_truncated_slice_does_not_drop_out_of_its_series(tmp_path, kept):
    victim = make_series(tmp_path, SLICES) / "IM3"
    whole = victim.read_bytes()
    victim.write_bytes(whole[: int(kept * (whole.rindex(b"\xe0\x7f\x10\x00") + 40))])
    with pytest.raises(InvfoldError, match="IM3"):
        read_array(tmp_path)


def test_a_real_head_ct_as_a_series(tmp_path):
    archive = Path("/usr/share/doc/invesalius-examples/examples/Cranium.inv3")
    if not archive.exists():
        pytest.skip("Needs Debian's invesalius-examples")
    with tarfile.open(archive) as tar:
        raw = tar.extractfile(next(m for m in tar if m.name.endswith("matrix.dat"))).read(2 * 12 * 256**2)
    head = np.frombuffer(raw, "<i2").reshape(12, 256, 256).astype(np.float32)
    same(read_array(make_series(tmp_path, head)), head)


@pytest.mark.parametrize(
    "name", ["CT_small", "MR_small_RLE", "emri_small", "eCT_Supplemental", "SC_rgb_2frame"]
)
def test_a_copy_has_the_units_and_geometry_but_no_patient(tmp_path, name):
    source, copy = dicom(f"{name}.dcm"), tmp_path / "IM1"
    values = read_array(source).flip(-1)
    write_array(copy, values, like=source)
    assert torch.equal(read_array(copy), values)
    before, after = pydicom.dcmread(source), pydicom.dcmread(copy)
    for keyword in ("Modality", "PixelSpacing", "ImagePositionPatient"):
        assert after.get(keyword) == before.get(keyword)
    for keyword in ("PatientName", "PatientID", "InstitutionName", "SOPInstanceUID", "StudyInstanceUID"):
        assert not before.get(keyword) or str(before.get(keyword)).encode() not in copy.read_bytes()
    assert not any(element.tag.is_private for element in after.iterall())


def test_values_past_the_source_s_range_are_not_clipped(tmp_path):
    values = read_array(dicom("CT_small.dcm")) * 1000
    write_array(tmp_path / "a.dcm", values, like=dicom("CT_small.dcm"))
    assert (read_array(tmp_path / "a.dcm") - values).abs().max() < 1e-5 * (values.max() - values.min())


def test_a_series_is_written_back_whole_or_slice_by_slice(tmp_path):
    source = make_series(tmp_path / "in", SLICES)
    write_array(tmp_path / "whole", SLICES + 1, like=source)
    slices = open_collection(source)
    slices.write(tmp_path / "each", (image + 1 for image in slices))
    same(read_array(tmp_path / "whole"), SLICES + 1)
    same(read_array(tmp_path / "each"), SLICES + 1)
    with pytest.raises(InvfoldError, match="new folder"):
        write_array(source, SLICES + 1, like=source, overwrite=True)
    same(read_array(source), SLICES)
