"""What a kind of data provides, from which the generic commands make every job."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from voxmill.jobs.failures import Named
from voxmill.jobs.folds import Fold, create_group_folds
from voxmill.jobs.models import Model, StoredModel
from voxmill.jobs.plan import Deferred, Planner, Steps
from voxmill.jobs.reporting import Report
from voxmill.storage.store import Record, Stage, digest

_DEFAULT_FOLD_COUNT = 5

type TablePart = Deferred[Iterable[Mapping[str, Any]]]
"""Consecutive rows of a feature table, as chunks that map column names to equal-length arrays."""

type Totals = Mapping[str, tuple[Sequence[float], Sequence[float]]]
"""For each metric, sums and their counts, such as one pair for each organ.

The totals of several folds add up. The metric is then the mean of sum over count.
"""


@dataclass(frozen=True)
class Listing[Case: Named]:
    """The cases of a job, and whatever else their data set states, such as label names."""

    cases: Sequence[Case]
    details: Any = None


class Dataset(Protocol):
    """Labelled cases that are ready to learn from. Folds are indices into `names`."""

    @property
    def names(self) -> Sequence[str]: ...

    @property
    def groups(self) -> Sequence[int]:
        """Equal for cases that must not be on both sides of a fold."""

    @property
    def key(self) -> str:
        """A hash of everything that a model can learn from it."""


class Metric(NamedTuple):
    """A figure by which a sweep can rank its candidates."""

    title: str
    format: str
    higher_is_better: bool = True


class Split(NamedTuple):
    """One training set, and each test set on which its models are scored."""

    train: tuple[int, ...]
    tests: tuple[tuple[int, ...], ...]


class FoldResult[Score](NamedTuple):
    """A fold's model, if it was stored, and the scores of those test cases that succeeded."""

    fold: Fold
    model: StoredModel[Any] | None
    scores: Sequence[Score]


class Evaluation(NamedTuple):
    """A report with its metrics, and other files that belong in the job's outcome."""

    report: Report
    metrics: Record
    outputs: Sequence[Path] = ()


class Pipeline[Case: Named, Data: Dataset, Recipe, Prediction, Score](ABC):
    """A kind of data. An instance holds the options of reading it, and is sent to workers."""

    title: ClassVar[str]
    case_noun: ClassVar[str]
    """In the plural, such as "scans"."""
    model_type: ClassVar[type[Model]]
    metrics: ClassVar[Mapping[str, Metric]]
    sweep_stage: ClassVar[Stage]
    """Of a sweep's stored totals. It needs every stage whose version they depend on."""
    prediction_outputs: ClassVar[Sequence[str]]
    """The files of `predict`, relative to its directory, with "{}" for a case's name."""
    evaluation_outputs: ClassVar[Sequence[str]] = ()
    """Likewise those of `evaluate`, apart from the report and the metrics."""
    has_gpu_kernels: ClassVar[bool] = False
    fit_memory_bytes: ClassVar[int] = 0
    """An estimate of what one `fit` holds on the workers between its tasks."""
    fit_disk_bytes: ClassVar[int] = 0
    """An estimate of what one `fit` adds to the store."""

    @abstractmethod
    def list_cases(
        self, paths: Sequence[Path], is_labelled: bool, output_directory: Path | None
    ) -> Listing[Case]:
        """On a worker, find the cases. Outputs in `output_directory` are not cases."""

    @abstractmethod
    def list_inputs(self, listing: Listing[Case]) -> Sequence[Path]:
        """Return the path of every file that the cases read, or of the directory of a series."""

    @abstractmethod
    def extract_features(
        self, planner: Planner, listing: Listing[Case], config: Any
    ) -> Steps[Sequence[TablePart]]:
        """Compute and store the features, and return the table's parts in order."""

    @abstractmethod
    def load_dataset(self, planner: Planner, listing: Listing[Case], recipe: Recipe) -> Steps[Data]:
        """Read and check the labelled cases, dropping those that fail."""

    @abstractmethod
    def fit(
        self, planner: Planner, dataset: Data, recipe: Recipe, indices: Sequence[int]
    ) -> Steps[StoredModel[Any]]:
        """Train a model on the cases at `indices`, unless the store has it."""

    @abstractmethod
    def predict(
        self, planner: Planner, listing: Listing[Case], model: StoredModel[Any], directory: Path
    ) -> Steps[Sequence[Prediction]]:
        """Apply `model`. A case's own files may be written to `directory` as soon as it is done."""

    @abstractmethod
    def write_predictions(
        self,
        planner: Planner,
        listing: Listing[Case],
        model: StoredModel[Any],
        predictions: Sequence[Prediction],
        directory: Path,
    ) -> Steps[list[Path]]:
        """Write the remaining files of `predict`, and return all that belong in its outcome."""

    @abstractmethod
    def score(
        self, planner: Planner, dataset: Data, model: StoredModel[Any], indices: Sequence[int]
    ) -> Steps[Sequence[Score]]:
        """Compare the model's predictions with the labels, for each case that succeeds."""

    @abstractmethod
    def sum_scores(self, dataset: Data, scores: Sequence[Score]) -> Totals:
        """Reduce the scores of one test set to the totals of `metrics`."""

    @abstractmethod
    def build_report(
        self,
        planner: Planner,
        dataset: Data,
        recipe: Recipe,
        results: Sequence[FoldResult[Score]],
        directory: Path,
    ) -> Steps[Evaluation]:
        """Write `evaluation_outputs`, and describe the cross-validation."""

    def check_quality(
        self, model: StoredModel[Any], predictions: Sequence[Prediction]
    ) -> list[str]:
        """Return a note on each way in which inputs differ from the model's training data."""
        return []

    def split_cases(self, dataset: Data, fold_count: int | None) -> list[Fold]:
        """Return the folds of an evaluation, or the outer folds of a sweep."""
        default_count = max(2, min(_DEFAULT_FOLD_COUNT, len(set(dataset.groups))))
        return self.split_subset(dataset, range(len(dataset.names)), fold_count or default_count)

    def split_subset(self, dataset: Data, indices: Sequence[int], fold_count: int) -> list[Fold]:
        """Return folds of the cases at `indices`, as positions among those."""
        groups = dataset.groups
        return create_group_folds([groups[index] for index in indices], fold_count)

    def get_threads_per_fit(self, recipe: Recipe) -> int:
        """Return how many threads one `fit` keeps busy, which limits how many run at once."""
        return 1

    def validate(
        self, planner: Planner, dataset: Data, recipe: Recipe, fold: Fold
    ) -> Steps[FoldResult[Score]]:
        """Train on one side of `fold`, and score the other."""
        model = yield from self.fit(planner, dataset, recipe, fold.train)
        return FoldResult(fold, model, (yield from self.score(planner, dataset, model, fold.test)))

    # The remaining methods let the candidates of a sweep share work.

    def get_loading_recipe(self, recipe: Recipe) -> Hashable:
        """Return what `load_dataset` needs of `recipe`. Equal ones share a data set."""
        return recipe

    def combine_datasets(self, datasets: Sequence[Data], recipes: Sequence[Recipe]) -> Data:
        """Return the data set whose folds, metrics and notes hold for all of these.

        They have the same cases. Raise `ParameterError` if they cannot tell `recipes` apart.
        """
        return datasets[0]

    def get_family(self, dataset: Data, recipe: Recipe) -> str:
        """Return a key that is equal for recipes which `score_candidates` should get together."""
        return digest(repr(recipe))

    def get_metrics(self, dataset: Data) -> Mapping[str, Metric]:
        """Return the `metrics` that this data set can give. The first is the default."""
        return self.metrics

    def get_notes(self, dataset: Data) -> Sequence[str]:
        """Return the notes on the data set that belong in a sweep's report."""
        return ()

    def score_candidates(
        self, planner: Planner, dataset: Data, recipes: Sequence[Recipe], split: Split
    ) -> Steps[list[list[Totals]]]:
        """For each recipe of one family, return the totals of each test set.

        The sweep discards the result if any case joins `planner.failures`.
        """
        totals = []
        for recipe in recipes:
            model = yield from self.fit(planner, dataset, recipe, split.train)
            scores = yield from planner.fork(
                "test sets", split.tests, partial(self.score, planner, dataset, model)
            )
            totals.append([self.sum_scores(dataset, test_scores) for test_scores in scores])
        return totals
