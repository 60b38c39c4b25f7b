import io
import os
import pickle
import struct
import zipfile
import zlib

import h5py
import numpy as np
import pytest
import scipy.io
import tifffile
import torch

from invfold import InvfoldError, read_array, write_array
from invfold.files.collection import open_collection
from tests.files.samples import GREY, STACK

SUFFIXES = ["npy", "npz", "h5", "mat", "png", "jpg", "tif", "nii", "nii.gz", "pt"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [*SUFFIXES, "imagej.tif", "pages.tif"])
def test_a_truncated_file_is_refused_wherever_it_ends(tmp_path, suffix):
    path, values = tmp_path / f"a.{suffix}", np.random.default_rng(0).random((5, 32, 32), np.float32)
    if suffix == "imagej.tif":
        tifffile.imwrite(path, values, imagej=True, truncate=True)
    elif suffix == "pages.tif":
        for page in values:
            tifffile.imwrite(path, page, append=True, metadata=None)
    else:
        write_array(path, values[0] if suffix in ("png", "jpg") else values)
    whole = path.read_bytes()
    for size in np.linspace(0, 0.97 * len(whole), 25).astype(int):
        path.write_bytes(whole[:size])
        with pytest.raises(InvfoldError, match=f"Cannot read .*a.{suffix}"):
            read_array(path)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["npy", "npz", "pt", "pkl"])
def test_pickles_never_run(tmp_path, suffix):
    trap, path = np.array([Trap(tmp_path / "ran")]), tmp_path / f"a.{suffix}"
    writers = {"npy": np.save, "npz": np.savez, "pt": lambda p, v: torch.save(v[0], p)}
    writers.get(suffix, lambda p, v: p.write_bytes(pickle.dumps(v)))(path, trap)
    with pytest.raises(InvfoldError, match=r"[Pp]ickle[ds] "):
        read_array(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", ["npz", "h5", "mat", "pt"])
def test_several_arrays_are_listed(tmp_path, suffix):
    path, arrays = tmp_path / f"a.{suffix}", {"x": STACK, "y": GREY}
    if suffix == "h5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    elif suffix == "pt":
        torch.save({name: torch.tensor(values) for name, values in arrays.items()}, path)
    else:
        np.savez(path, **arrays) if suffix == "npz" else scipy.io.savemat(path, arrays)
    for key in (None, "z"):
        with pytest.raises(InvfoldError, match=r"--key\) among 'x' \(5, 6, 8\), 'y' \(6, 8\)"):
            read_array(path, key)
    assert read_array(path, "y").tolist() == GREY.tolist()


def test_sizes_past_the_limit_are_refused_from_the_header(tmp_path):
    shape = (2**16, 2**10, 2**10)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", shape, "f4", chunks=(1, 256, 256))
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    write_array(tmp_path / "a.png", GREY / 255)
    png = bytearray((tmp_path / "a.png").read_bytes())
    png[16:24] = struct.pack(">II", 50_000, 50_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "a.png").write_bytes(png)
    for name in ("a.h5", "a.npz", "a.png"):
        with pytest.raises(InvfoldError, match="limit of"):
            read_array(tmp_path / name)
    assert open_collection(tmp_path / "a.h5")[60_000].shape == shape[1:]


def test_missing_empty_and_foreign_files(tmp_path):
    np.save(tmp_path / "empty.npy", np.zeros((0, 3)))
    (tmp_path / "a.csv").write_text("1,2")
    cases = {
        "gone.npy": "No such file",
        "empty.npy": "empty",
        "a.csv": "format is unknown",
        "": "without DICOM",
    }
    for name, message in cases.items():
        with pytest.raises(InvfoldError, match=message):
            read_array(tmp_path / name)
