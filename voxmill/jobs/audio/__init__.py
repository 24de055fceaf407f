"""Tooth brushing from sound: the functions behind `voxmill audio`, and their parameters."""

from voxmill.jobs.audio.commands import evaluate, features, predict, simulate, sweep, train
from voxmill.jobs.audio.config import Recipe
from voxmill.jobs.audio.model import AudioModel
from voxmill.kernels.audio.brushing import Scoring
from voxmill.kernels.audio.mfcc import Mfcc
from voxmill.kernels.audio.training import Recogniser

__all__ = [
    "AudioModel",
    "Mfcc",
    "Recipe",
    "Recogniser",
    "Scoring",
    "evaluate",
    "features",
    "predict",
    "simulate",
    "sweep",
    "train",
]
