"""Loads the data of a sweep, once for each distinct loading recipe."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from voxmill.errors import DamagedResultError, FatalError, VoxmillError
from voxmill.jobs.cross_validation import AnyPipeline
from voxmill.jobs.failures import replan_without_failures
from voxmill.jobs.model_selection.space import Candidate
from voxmill.jobs.pipeline import Dataset, Listing
from voxmill.jobs.plan import Planner, Steps


def load_candidates(
    planner: Planner, pipeline: AnyPipeline, listing: Listing[Any], candidates: Sequence[Candidate]
) -> Steps[tuple[dict[int, Dataset], dict[int, str]]]:
    """Return the data set of each usable candidate and the error of each other one, by number.

    A case that the largest data set lacks fails as a case. A candidate whose data set lacks further
    cases fails, since its scores would not be comparable with the others'.
    """
    keys = {item.number: pipeline.get_loading_recipe(item.recipe) for item in candidates}
    recipes = {keys[item.number]: item.recipe for item in candidates}
    planners = {key: planner.isolate() for key in recipes}
    datasets: dict[Hashable, Dataset] = {}
    errors: dict[Hashable, VoxmillError] = {}

    def load_dataset(key: Hashable) -> Steps[None]:
        def load_cases(cases: Sequence[Any]) -> Steps[Dataset]:
            return pipeline.load_dataset(planners[key], replace(listing, cases=cases), recipes[key])

        try:
            datasets[key] = yield from replan_without_failures(
                planners[key], listing.cases, load_cases
            )
        except (DamagedResultError, FatalError):
            raise
        except VoxmillError as error:
            errors[key] = error

    yield from planner.fork("data sets", list(recipes), load_dataset)
    loaded_keys = [key for key in recipes if key in datasets]
    if not loaded_keys:
        raise errors[next(iter(recipes))]
    largest_key = max(loaded_keys, key=lambda key: len(datasets[key].names))
    planner.failures.update(planners[largest_key].failures)
    for key in loaded_keys:
        failures = planners[key].failures
        planner.devices_used |= planners[key].devices_used
        if lost := [name for name in datasets[largest_key].names if name in failures]:
            errors[key] = VoxmillError(
                f"loses cases that other candidates use: {failures[lost[0]]}"
            )
    return (
        {number: datasets[key] for number, key in keys.items() if key not in errors},
        {number: str(errors[key]) for number, key in keys.items() if key in errors},
    )
