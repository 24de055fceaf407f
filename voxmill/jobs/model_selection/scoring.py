"""Every candidate's totals on every split: from the store, or else computed and stored."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from voxmill.errors import NothingDoneError, VoxmillError
from voxmill.jobs.cross_validation import AnyPipeline, fork_fits
from voxmill.jobs.failures import CaseFailure, Replan, require_all_cases
from voxmill.jobs.model_selection.space import Candidate
from voxmill.jobs.pipeline import Dataset, Split, Totals
from voxmill.jobs.plan import Planner, Steps
from voxmill.storage.store import Entry, Record, digest

type FoldTotals = dict[tuple[tuple[int, ...], tuple[int, ...]], dict[int, Totals]]
"""By a fold's training and test indices, and then by the candidate's number."""


class _Trial(NamedTuple):
    """One family of candidates on one split. They share work, and one record in the store."""

    family: Sequence[Candidate]
    split: Split
    entry: Entry


@dataclass
class CandidateScorer:
    """Scores `candidates`, each of which fails alone. Both mappings are by candidate number."""

    planner: Planner
    pipeline: AnyPipeline
    candidates: Sequence[Candidate]
    datasets: Mapping[int, Dataset]
    errors: dict[int, str]
    _case_failures: list[tuple[dict[str, str], Split]] = field(default_factory=list)
    """The failed cases of each discarded attempt."""

    def list_successful(self) -> list[Candidate]:
        return [item for item in self.candidates if item.number not in self.errors]

    def list_failed(self) -> list[tuple[Candidate, str]]:
        errors = self.errors
        return [(item, errors[item.number]) for item in self.candidates if item.number in errors]

    def describe_failures(self) -> dict[str, str]:
        """Return the failed candidates in the form of a job's failed cases."""
        return {
            item.name: f"{item.name} ({item.label}): {error}" for item, error in self.list_failed()
        }

    def score_splits(self, splits: Sequence[Split]) -> Steps[FoldTotals]:
        """Return the totals of the successful candidates, or raise if there are none."""
        planner, trials = self.planner, self._list_trials(splits)
        entries = [trial.entry for trial in trials]
        stored = yield from planner.map("look up", _read_totals, entries, is_query=True)
        for trial, record in zip(trials, stored, strict=True):
            hit_count = sum(item.key in record for item in trial.family)
            planner.progress.stored.add(
                self.pipeline.sweep_stage.name, done=hit_count, total=len(trial.family)
            )
        records = yield from fork_fits(
            planner,
            self.pipeline,
            [item.recipe for item in self.candidates],
            list(zip(trials, stored, strict=True)),
            lambda pair: self._complete_record(*pair),
        )
        if not self.list_successful():
            self._replan_if_cases_are_the_cause()
            raise NothingDoneError(planner.failures | self.describe_failures())
        totals: FoldTotals = defaultdict(dict)
        for (family, split, _), record in zip(trials, records, strict=True):
            for item in family:
                for test, test_totals in zip(split.tests, record.get(item.key, ()), strict=False):
                    totals[split.train, test][item.number] = test_totals
        return totals

    def _list_trials(self, splits: Sequence[Split]) -> list[_Trial]:
        families: dict[tuple[Hashable, str, str], list[Candidate]] = defaultdict(list)
        for item in self.list_successful():
            dataset = self.datasets[item.number]
            loading_recipe = self.pipeline.get_loading_recipe(item.recipe)
            try:
                family_key = self.pipeline.get_family(dataset, item.recipe)
                families[loading_recipe, dataset.key, family_key].append(item)
            except VoxmillError as error:
                self.errors[item.number] = str(error)
        stage = self.pipeline.sweep_stage
        return [
            _Trial(family, split, self.planner.get_entry(stage, *keys, split_key))
            for split, split_key in zip(splits, map(digest, splits), strict=True)
            for (_, *keys), family in families.items()
        ]

    def _complete_record(self, trial: _Trial, stored: Record) -> Steps[Record]:
        missing = [item for item in trial.family if item.key not in stored]
        if computed := (yield from self._score_family(missing, trial.split)):
            arguments = trial.entry, computed, self.planner.device
            yield from self.planner.call("store scores", _add_totals, *arguments)
        return stored | computed

    def _score_family(self, family: Sequence[Candidate], split: Split) -> Steps[Record]:
        """Return the totals by candidate key. A family that fails is scored one by one."""
        family = [item for item in family if item.number not in self.errors]
        if not family:
            return {}
        first = family[0]
        try:
            totals = yield from self._score_on_all_cases(family, split)
            return {item.key: value for item, value in zip(family, totals, strict=True)}
        except Exception as error:
            message = CaseFailure.from_error(first.name, error).message
        record: Record = {}
        if len(family) == 1:
            self.errors.setdefault(first.number, message.removeprefix(f"{first.name}: "))
        else:
            for item in family:
                record |= yield from self._score_family([item], split)
        return record

    def _score_on_all_cases(
        self, family: Sequence[Candidate], split: Split
    ) -> Steps[list[list[Totals]]]:
        """Raise if a case fails, since every candidate must be scored on the same cases."""
        planner, recipes = self.planner.isolate(), [item.recipe for item in family]
        steps = self.pipeline.score_candidates(
            planner, self.datasets[family[0].number], recipes, split
        )
        try:
            totals = yield from require_all_cases(planner, steps)
        except (Replan, NothingDoneError):
            if not planner.failures:
                raise
        if planner.failures:
            self._case_failures.append((planner.failures, split))
            raise VoxmillError(min(planner.failures.values()))
        self.planner.devices_used |= planner.devices_used
        return totals

    def _replan_if_cases_are_the_cause(self) -> None:
        """Drop the cases of the attempt that lost the smallest fraction, if they are a minority."""
        if not self._case_failures:
            return
        failures, _ = min(self._case_failures, key=lambda pair: len(pair[0]) / len(pair[1].train))
        if 2 * len(failures) < len(next(iter(self.datasets.values())).names):
            self.planner.failures.update(failures)
            raise Replan


def _read_totals(entry: Entry) -> Record:
    return entry.read_record() or {}


def _add_totals(entry: Entry, totals: Record, device: str) -> None:
    """Read again, since another sweep may have added its own. At worst some are computed twice."""
    entry.write_record(_read_totals(entry) | totals, device)
