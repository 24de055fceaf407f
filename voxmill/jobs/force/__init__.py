"""Force, torque and movement: the functions behind `voxmill force`, and their parameters."""

from voxmill.jobs.force.commands import evaluate, features, predict, sweep, train
from voxmill.jobs.force.config import Recipe
from voxmill.jobs.force.simulation import simulate
from voxmill.kernels.estimators.config import Bayes, Forest, Logistic, Ridge
from voxmill.storage.force.recordings import Reading

__all__ = [
    "Bayes",
    "Forest",
    "Logistic",
    "Reading",
    "Recipe",
    "Ridge",
    "evaluate",
    "features",
    "predict",
    "simulate",
    "sweep",
    "train",
]
