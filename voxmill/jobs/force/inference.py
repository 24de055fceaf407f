"""Applies a model to recordings, and builds the table of predictions."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from voxmill.jobs.failures import CaseFailure, drop_failures
from voxmill.jobs.force.features import FeatureRow, select_rows, split_into_batches
from voxmill.jobs.force.model import ForceModel
from voxmill.jobs.force.packs import RowSelection
from voxmill.jobs.force.recordings import RecordingMetadata
from voxmill.jobs.models import StoredModel
from voxmill.jobs.plan import Planner, Steps, Task
from voxmill.kernels.arrays import Array
from voxmill.storage.force.datasets import Case


class Prediction(NamedTuple):
    case: Case
    metadata: RecordingMetadata
    probabilities: Array


def predict_rows(
    planner: Planner, model: StoredModel[ForceModel], rows: Sequence[FeatureRow]
) -> Steps[list[Prediction]]:
    """Classify the recordings that have every signal which `model` needs. The others fail."""
    required = model.metadata.get_required_signals()

    def check_signals(row: FeatureRow) -> FeatureRow | CaseFailure:
        if missing := " or ".join(sorted(required.difference(row.metadata.signals))):
            return CaseFailure(
                row.case.name,
                f"{row.case.source.file}: has no {missing}, which the model needs: "
                "give its pose, or train with --no-pose",
            )
        return row

    rows = drop_failures(planner, list(map(check_signals, rows)))
    batches = yield from planner.compute_all(
        Task("force predict", _predict_batch, model, select_rows(batch))
        for batch in split_into_batches(rows)
    )
    pairs = zip(rows, itertools.chain.from_iterable(batches), strict=True)
    return [Prediction(row.case, row.metadata, probabilities) for row, probabilities in pairs]


def build_prediction_table(
    cases: Sequence[Case], classes: Sequence[str], probabilities: Array, **extra_columns: Any
) -> Mapping[str, Array]:
    """Return the columns of `predictions.csv`."""
    return {
        "file": np.array([case.listed_path for case in cases]),
        "predicted": np.array(classes)[probabilities.argmax(axis=1)],
        **{name: np.array(column) for name, column in extra_columns.items()},
        "case": np.array([case.name for case in cases]),
        **{f"p_{name}": p for name, p in zip(classes, probabilities.round(4).T, strict=True)},
    }


def _predict_batch(model: StoredModel[ForceModel], selection: RowSelection) -> Array:
    return model.load().predict_probabilities(selection.read())
