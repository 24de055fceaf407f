"""The one cross-validation loop, which evaluations, experiments and sweeps share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from voxmill.errors import NothingDoneError
from voxmill.jobs.folds import Fold
from voxmill.jobs.pipeline import FoldResult, Pipeline
from voxmill.jobs.plan import Planner, Steps

type AnyPipeline = Pipeline[Any, Any, Any, Any, Any]


def fork_fits[Item, T](
    planner: Planner,
    pipeline: AnyPipeline,
    recipes: Sequence[Any],
    fits: Sequence[Item],
    plan_fit: Callable[[Item], Steps[T]],
) -> Steps[list[T]]:
    """Run as many fits side by side as keep the cluster busy and its memory allows."""
    threads_per_fit = max(map(pipeline.get_threads_per_fit, recipes))
    # One more, to use the threads that the others leave idle at their barriers.
    max_concurrent = math.ceil(planner.capacity.thread_count / threads_per_fit) + 1
    return (
        yield from planner.fork("fits", fits, plan_fit, max_concurrent, pipeline.fit_memory_bytes)
    )


def cross_validate(
    planner: Planner,
    pipeline: AnyPipeline,
    dataset: Any,
    candidates: Sequence[tuple[Any, Sequence[Fold]]],
) -> Steps[list[list[FoldResult[Any]]]]:
    """Return the result of every fold, for each pair of a recipe and its folds."""
    fits = [(recipe, fold) for recipe, folds in candidates for fold in folds]
    results = yield from fork_fits(
        planner,
        pipeline,
        [recipe for recipe, _ in candidates],
        fits,
        lambda fit: pipeline.validate(planner, dataset, *fit),
    )
    if not any(result.scores for result in results):
        raise NothingDoneError(planner.failures)
    remaining = iter(results)
    return [[next(remaining) for _ in folds] for _, folds in candidates]
