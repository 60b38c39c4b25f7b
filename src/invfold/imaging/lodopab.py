"""The LoDoPaB-CT data set of Leuschner and others, read from its HDF5 files."""

from pathlib import Path
from typing import Literal

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, Subset

from invfold.atomic import PathLike
from invfold.errors import InvfoldError
from invfold.files.collection import Collection

_SLICES_IN_A_FILE = 128


class LoDoPaB(Dataset[Tensor]):
    """One part of LoDoPaB-CT, read a slice at a time.

    Items are as stored, with a channel axis: ground truth (1, 362, 362), transposed from the usual view,
    or observations (1, 1000, 513).

    Args:
        folder: The folder of files such as `ground_truth_train_000.hdf5`.
        part: "train", "validation" or "test".
        kind: "ground_truth" or "observation".
    """

    def __init__(
        self,
        folder: PathLike,
        part: Literal["train", "validation", "test"] = "train",
        kind: Literal["ground_truth", "observation"] = "ground_truth",
    ) -> None:
        self.folder, self.part = Path(folder), part
        files = sorted(self.folder.glob(f"{kind}_{part}_[0-9][0-9][0-9].hdf5"))
        for number in range(max(len(files), 1)):
            expected = self.folder / f"{kind}_{part}_{number:03}.hdf5"
            if expected not in files:
                raise InvfoldError(f"{expected} is missing. Unpack all of that part of LoDoPaB-CT there.")
        self._slices = Collection(files, "data", 0)
        # A short file in the middle would pair every later slice with the wrong observation and patient.
        for number, name in enumerate(self._slices.names[::_SLICES_IN_A_FILE]):
            if number >= len(files) or name != f"{files[number].name}[0]":
                raise InvfoldError(
                    f"{files[number - 1]} does not hold {_SLICES_IN_A_FILE} slices. Download it again."
                )

    def __len__(self) -> int:
        return len(self._slices)

    def __getitem__(self, index: int) -> Tensor:
        return self._slices[index][None]

    def patients(self) -> np.ndarray:
        """The patient of each slice, from `patient_ids_rand_{part}.csv`."""
        path = self.folder / f"patient_ids_rand_{self.part}.csv"
        try:
            patients = np.loadtxt(path, dtype=int, ndmin=1)
        except (OSError, ValueError) as error:
            raise InvfoldError(f"Cannot read {path}: {error} Download it with the data set.") from error
        if len(patients) < len(self):
            raise InvfoldError(f"{path} lists {len(patients)} slices of {len(self)}. Download it again.")
        return patients[: len(self)]

    def split_by_patient(self) -> tuple[Subset[Tensor], Subset[Tensor]]:
        """Two halves with no patient in common: one for clean images, and one to make estimates from."""
        _, ranks = np.unique(self.patients(), return_inverse=True)
        first, second = (Subset(self, np.flatnonzero(ranks % 2 == side).tolist()) for side in (0, 1))
        return first, second
