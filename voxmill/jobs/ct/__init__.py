"""Organs in CT: the functions behind `voxmill ct`, and their parameters."""

from voxmill.jobs.ct.commands import (
    evaluate,
    experiment,
    features,
    predict,
    supervoxels,
    sweep,
    train,
)
from voxmill.jobs.ct.config import Cascade, Plain, source_recipe
from voxmill.kernels.estimators.boosting import Boosting
from voxmill.kernels.estimators.forests import Forest
from voxmill.kernels.volume.gabor import Gabor
from voxmill.kernels.volume.hog import Hog
from voxmill.kernels.volume.regions import Histogram, Position
from voxmill.kernels.volume.sift import Sift
from voxmill.kernels.volume.supervoxels import Slic

__all__ = [
    "Boosting",
    "Cascade",
    "Forest",
    "Gabor",
    "Histogram",
    "Hog",
    "Plain",
    "Position",
    "Sift",
    "Slic",
    "evaluate",
    "experiment",
    "features",
    "predict",
    "source_recipe",
    "supervoxels",
    "sweep",
    "train",
]
