"""The sweep's handling of failures and of the store, on a minimal pipeline."""

import json

import pytest

from tests.jobs.thermometers import Recipe, ThermometerPipeline
from voxmill.errors import NothingDoneError, ParameterError, VoxmillError
from voxmill.jobs.failures import JobInterrupt, require_all_cases
from voxmill.jobs.model_selection.sweep import Sweep
from voxmill.jobs.plan import Task
from voxmill.jobs.runner import run_command

OFFSETS = [0.0, 0.1, 0.2]
NAMES = [f"patient{number}" for number in range(8)]


def raise_error():
    raise VoxmillError("cannot be fitted")


class FailingPipeline(ThermometerPipeline):
    """All candidates are one family. A case fails in `fit` if `should_fail(offset, name)`."""

    def __init__(self, should_fail=lambda offset, name: False):
        self.should_fail, self.load_count, self.fit_count = should_fail, 0, 0

    def get_loading_recipe(self, recipe):
        return None

    def get_family(self, dataset, recipe):
        return ""

    def load_dataset(self, planner, listing, recipe):
        self.load_count += 1
        return super().load_dataset(planner, listing, recipe)

    def fit(self, planner, dataset, recipe, indices):
        self.fit_count += 1
        for name in (dataset.names[index] for index in indices):
            if self.should_fail(recipe.offset_celsius, name):
                task = Task("fail", raise_error, case=name)
                yield from require_all_cases(planner, planner.compute(task))
        return (yield from super().fit(planner, dataset, recipe, indices))


@pytest.fixture
def run_sweep(tmp_path, threaded_client):
    for number, name in enumerate(NAMES):
        path = tmp_path / "in" / ("fever", "healthy")[number % 2] / f"{name}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str((39, 36)[number % 2] + number / 10))

    def run_pipeline(pipeline, offsets=OFFSETS):
        # The thermometers' model is not in the format that a sweep may overwrite.
        (tmp_path / "out/model").unlink(missing_ok=True)
        options = {"client": threaded_client, "store": tmp_path / "store"}
        arguments = [tmp_path / "in"], tmp_path / "out", Recipe(), {"offset_celsius": offsets}
        return run_command(Sweep(pipeline, *arguments, folds=4, options=options))

    return run_pipeline


@pytest.mark.parametrize(
    "arguments", [{"folds": 1}, {"inner_folds": 1}, {"score": "dice"}, {"over": {"offset": [1]}}]
)
def test_parameters_are_refused_without_a_cluster(tmp_path, arguments):
    arguments = {"over": {"offset_celsius": OFFSETS}, **arguments}
    with pytest.raises(ParameterError):
        Sweep(ThermometerPipeline(), [tmp_path], tmp_path, Recipe(), **arguments)


def test_data_is_loaded_once_and_stored_totals_are_reused(run_sweep):
    first, second = FailingPipeline(), FailingPipeline()
    run_sweep(first)
    run_sweep(second, [*OFFSETS, 0.3])
    assert first.load_count == second.load_count == 1
    # Four folds give 10 training sets, and the winner is trained once more.
    assert (first.fit_count, second.fit_count) == (3 * 10 + 1, 10 + 1)


def test_a_case_that_fails_in_one_candidate_fails_only_that_candidate(run_sweep):
    outcome = run_sweep(FailingPipeline(lambda offset, name: (offset, name) == (0.1, "patient3")))
    assert outcome.failures == {
        "candidate 2": "candidate 2 (offset_celsius = 0.1): cannot be fitted"
    }


def test_a_case_that_fails_in_every_candidate_is_dropped(run_sweep, tmp_path):
    outcome = run_sweep(FailingPipeline(lambda offset, name: name == "patient3"))
    assert list(outcome.failures) == ["patient3"]
    assert json.loads((tmp_path / "out/metrics.json").read_text())["cases"] == len(NAMES) - 1


def test_a_majority_of_failed_cases_fails_the_sweep(run_sweep):
    class MajorityFailingPipeline(FailingPipeline):
        def fit(self, planner, dataset, recipe, indices):
            planner.failures.update(dict.fromkeys(NAMES[:4], "cannot be fitted"))
            return super().fit(planner, dataset, recipe, indices)

    with pytest.raises(NothingDoneError) as raised:
        run_sweep(MajorityFailingPipeline())
    assert list(raised.value.failures) == ["candidate 1", "candidate 2", "candidate 3"]


@pytest.mark.parametrize("method", ["load_dataset", "fit"])
def test_an_interrupt_is_no_candidates_failure(run_sweep, method):
    def interrupt(*arguments):
        raise JobInterrupt

    pipeline = FailingPipeline()
    setattr(pipeline, method, interrupt)
    with pytest.raises(JobInterrupt):
        run_sweep(pipeline)
