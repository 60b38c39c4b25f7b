"""Ready problems and solvers, on deepinv."""

from invfold.imaging.ct_solvers import FBP, TV
from invfold.imaging.head import head_ct
from invfold.imaging.parallel_beam import ParallelBeam
from invfold.imaging.phantoms import ellipses

__all__ = ["FBP", "TV", "ParallelBeam", "ellipses", "head_ct"]
