"""Fits a forest across the workers."""

from collections.abc import Sequence

from voxmill.jobs.plan import Deferred, Planner, Task
from voxmill.kernels.estimators.forests import Forest, TrainingRows, fit_trees
from voxmill.kernels.estimators.trees import TreeEnsemble


def plan_forest(
    planner: Planner, parts: Sequence[Deferred[TrainingRows]], config: Forest
) -> Task[TreeEnsemble]:
    """Return the task that joins the trees, which are the same on any number of workers."""
    rows = Task("join rows", TrainingRows.concatenate, parts)
    batches = planner.split_into_batches(range(config.trees), max_size=config.trees)
    trees = [Task("fit trees", fit_trees, rows, config, indices) for indices in batches]
    return Task("join trees", TreeEnsemble.concatenate, trees)
