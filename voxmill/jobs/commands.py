"""`features`, `train`, `predict` and `evaluate`, each written once for any pipeline.

A command is data. The runner, a study and a dry run all obtain its plans from `plan_job`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from voxmill.jobs.cross_validation import AnyPipeline, cross_validate
from voxmill.jobs.failures import replan_without_failures
from voxmill.jobs.feature_table import FEATURE_TABLES, write_feature_table
from voxmill.jobs.models import check_model_output, import_model
from voxmill.jobs.options import Options, Outcome
from voxmill.jobs.outputs import expand_templates, mark_stale_outputs
from voxmill.jobs.pipeline import Listing
from voxmill.jobs.plan import Planner, Steps
from voxmill.jobs.reporting import REPORT_FILES, publish_report
from voxmill.storage.outputs.ownership import check_output_paths, check_outputs


@dataclass(frozen=True)
class Command(ABC):
    """A job on the cases in `inputs`, which writes `out`. All paths are absolute."""

    pipeline: AnyPipeline
    inputs: Sequence[Path]
    out: Path
    options: Options = field(default_factory=Options, kw_only=True)

    is_labelled: ClassVar[bool] = False
    writes_one_file: ClassVar[bool] = False
    """Whether `out` is a file, and not a directory."""

    @property
    def directory(self) -> Path:
        return self.out.parent if self.writes_one_file else self.out

    @property
    def read_paths(self) -> Sequence[Path]:
        """The paths that the user gave to read."""
        return self.inputs

    @property
    def output_templates(self) -> Sequence[str]:
        """Its files relative to `directory`, with "{}" for a case's name."""
        return ()

    @abstractmethod
    def plan_outputs(self, planner: Planner, listing: Listing[Any]) -> Steps[list[Path]]:
        """Compute and write the outputs of the cases in `listing`."""

    def plan_job(self, planner: Planner) -> Steps[Outcome]:
        """List the cases, protect the user's files, and write the outputs."""
        planner = planner if self.pipeline.has_gpu_kernels else planner.on_cpu
        listing = yield from planner.query("find inputs", replace(self, options={}).list_and_check)
        outputs = yield from replan_without_failures(
            planner,
            listing.cases,
            lambda cases: self.plan_outputs(planner, replace(listing, cases=cases)),
        )
        return Outcome(outputs, dict(sorted(planner.failures.items())), planner.describe_devices())

    def list_cases(self) -> Listing[Any]:
        """On a worker, find the cases."""
        return self.pipeline.list_cases(self.inputs, self.is_labelled, None)

    def list_and_check(self) -> Listing[Any]:
        """On a worker, find the cases, and refuse outputs that would replace a user's file."""
        listing = self.list_cases()
        self.check_outputs(listing, [*self.read_paths, *self.pipeline.list_inputs(listing)])
        return listing

    def check_outputs(self, listing: Listing[Any], inputs: Sequence[Path]) -> None:
        """Raise `InputError` for an output that is unwritable, or is not voxmill's to replace."""
        names = [case.name for case in listing.cases]
        shared, per_case = expand_templates(self.directory, self.output_templates, names)
        check_outputs(shared, inputs, per_case)


@dataclass(frozen=True)
class Features(Command):
    """Writes the feature table that `config` describes."""

    config: Any
    csv: bool = False

    @property
    def output_templates(self) -> Sequence[str]:
        return ["features.csv" if self.csv else "features.parquet"]

    def plan_outputs(self, planner: Planner, listing: Listing[Any]) -> Steps[list[Path]]:
        path = self.out / self.output_templates[0]
        parts = yield from self.pipeline.extract_features(planner, listing, self.config)
        yield from write_feature_table(planner, path, parts)
        yield from mark_stale_outputs(planner, self.out, FEATURE_TABLES, [path], {})
        return [path]


@dataclass(frozen=True)
class Train(Command):
    """Trains `recipe` on all cases, and writes the model file."""

    recipe: Any

    is_labelled = True
    writes_one_file = True

    def check_outputs(self, listing: Listing[Any], inputs: Sequence[Path]) -> None:
        check_output_paths([self.out], inputs)
        check_model_output(self.out)

    def plan_outputs(self, planner: Planner, listing: Listing[Any]) -> Steps[list[Path]]:
        dataset = yield from self.pipeline.load_dataset(planner, listing, self.recipe)
        indices = range(len(dataset.names))
        model = yield from self.pipeline.fit(planner, dataset, self.recipe, indices)
        yield from planner.call("write model", model.save_as, self.out)
        return [self.out]


@dataclass(frozen=True)
class Predict(Command):
    """Applies the model in the file `model`."""

    model: Path

    @property
    def read_paths(self) -> Sequence[Path]:
        return [*self.inputs, self.model]

    @property
    def output_templates(self) -> Sequence[str]:
        return self.pipeline.prediction_outputs

    def list_cases(self) -> Listing[Any]:
        return self.pipeline.list_cases(self.inputs, False, self.out)

    def plan_outputs(self, planner: Planner, listing: Listing[Any]) -> Steps[list[Path]]:
        pipeline = self.pipeline
        model = yield from import_model(planner, self.model, pipeline.model_type)
        predictions = yield from pipeline.predict(planner, listing, model, self.out)
        planner.log_notes(pipeline.check_quality(model, predictions))
        return (
            yield from pipeline.write_predictions(planner, listing, model, predictions, self.out)
        )


@dataclass(frozen=True)
class Evaluate(Command):
    """Cross-validates one candidate, `recipe`, and writes the report."""

    recipe: Any
    folds: int | None = None

    is_labelled = True

    @property
    def output_templates(self) -> Sequence[str]:
        return [*self.pipeline.evaluation_outputs, *REPORT_FILES]

    def plan_outputs(self, planner: Planner, listing: Listing[Any]) -> Steps[list[Path]]:
        pipeline, recipe = self.pipeline, self.recipe
        dataset = yield from pipeline.load_dataset(planner, listing, recipe)
        folds = pipeline.split_cases(dataset, self.folds)
        [results] = yield from cross_validate(planner, pipeline, dataset, [(recipe, folds)])
        report, metrics, outputs = yield from pipeline.build_report(
            planner, dataset, recipe, results, self.out
        )
        return [*outputs, *(yield from publish_report(planner, self.out, report, metrics))]
