"""Ready problems and solvers, on deepinv."""

from invfold.imaging.ct_comparison import compare_ct
from invfold.imaging.ct_data import CTData, ellipse_data, head_data
from invfold.imaging.ct_solvers import FBP, TV
from invfold.imaging.deblurring import Deblurring, deblurring_problem, hqs_solver, motion_kernel, tuned_wiener
from invfold.imaging.denoisers import load_drunet
from invfold.imaging.head import head_ct
from invfold.imaging.lodopab import LoDoPaB
from invfold.imaging.parallel_beam import ParallelBeam
from invfold.imaging.phantoms import ellipses
from invfold.imaging.priors import ProjectorDenoiser, ProjectorPrior

__all__ = [
    "FBP",
    "TV",
    "CTData",
    "Deblurring",
    "LoDoPaB",
    "ParallelBeam",
    "ProjectorDenoiser",
    "ProjectorPrior",
    "compare_ct",
    "deblurring_problem",
    "ellipse_data",
    "ellipses",
    "head_ct",
    "head_data",
    "hqs_solver",
    "load_drunet",
    "motion_kernel",
    "tuned_wiener",
]
