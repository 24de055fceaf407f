"""A fourth kind of data: text files of body temperatures, in directories named by diagnosis."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voxmill.jobs.failures import map_cases
from voxmill.jobs.models import get_or_train_model
from voxmill.jobs.pipeline import Evaluation, Listing, Metric, Pipeline
from voxmill.jobs.plan import Lazy, Task
from voxmill.jobs.reporting import Report
from voxmill.storage.outputs.tables import write_table
from voxmill.storage.store import Stage, digest


class Case(NamedTuple):
    name: str
    path: Path


class Measurement(NamedTuple):
    name: str
    has_fever: bool
    celsius: float


@dataclass(frozen=True)
class Recipe:
    offset_celsius: float = 0.0


@dataclass(frozen=True)
class Dataset:
    measurements: list

    names = property(lambda self: [row.name for row in self.measurements])
    groups = property(lambda self: list(range(len(self.measurements))))
    key = property(lambda self: digest(self.measurements))


@dataclass(frozen=True)
class Threshold:
    metadata: float

    def to_bytes(self):
        return json.dumps(self.metadata).encode()

    @classmethod
    def from_bytes(cls, content, name):
        return cls(json.loads(content))


def read_measurement(case):
    celsius = np.mean([float(line) for line in case.path.read_text().split()])
    return Measurement(case.name, case.path.parent.name == "fever", float(celsius))


def fit_threshold(rows, recipe):
    means = [np.mean([row.celsius for row in rows if row.has_fever == c]) for c in (False, True)]
    return Threshold(float(np.mean(means)) + recipe.offset_celsius)


class ThermometerPipeline(Pipeline):
    title = "Fever"
    case_noun = "patients"
    model_type = Threshold
    metrics = {"accuracy": Metric("Accuracy", ".1%")}  # noqa: RUF012
    sweep_stage = Stage("fever-sweep-scores", 1)
    prediction_outputs = ("fever.csv",)

    def list_cases(self, paths, is_labelled, output_directory):
        return Listing([Case(f.stem, f) for path in paths for f in sorted(path.rglob("*.txt"))])

    def list_inputs(self, listing):
        return [case.path for case in listing.cases]

    def load_dataset(self, planner, listing, recipe):
        read = partial(map_cases, planner, "read", read_measurement, is_query=True)
        return Dataset((yield from read(listing.cases)))

    def extract_features(self, planner, listing, config):
        rows = (yield from self.load_dataset(planner, listing, config)).measurements
        return [Lazy(list, [{"case": [row.name], "celsius": [row.celsius]}]) for row in rows]

    def fit(self, planner, dataset, recipe, indices):
        rows = [dataset.measurements[index] for index in indices]
        entry = planner.get_entry(Stage("fever-models", 1), rows, recipe)

        def plan_training(planner):
            return planner.compute(Task("fit", fit_threshold, rows, recipe))

        return get_or_train_model(planner, entry, Threshold, plan_training)

    def predict(self, planner, listing, model, directory):
        dataset = yield from self.load_dataset(planner, listing, None)
        return [(row.name, row.celsius > model.metadata) for row in dataset.measurements]

    def write_predictions(self, planner, listing, model, predictions, directory):
        columns = dict(zip(("case", "fever"), zip(*predictions, strict=True), strict=True))
        yield from planner.call("write", write_table, directory / "fever.csv", [columns])
        return [directory / "fever.csv"]

    def score(self, planner, dataset, model, indices):
        rows = [dataset.measurements[index] for index in indices]
        return planner.map(
            "score", lambda row: (row.celsius > model.metadata) == row.has_fever, rows
        )

    def sum_scores(self, dataset, scores):
        return {"accuracy": ([sum(scores)], [len(scores)])}

    def build_report(self, planner, dataset, recipe, results, directory):
        scores = [score for result in results for score in result.scores]
        accuracy = yield from planner.call("average", np.mean, scores)
        return Evaluation(Report(self.title, f"{accuracy:.0%}", []), {"accuracy": accuracy})
