"""The job of one unlabelled scan: a query for its header, and then one static graph."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from voxmill.errors import NothingDoneError
from voxmill.jobs.ct import exports
from voxmill.jobs.ct.chunks import compute_for_scan
from voxmill.jobs.ct.exports import EXPORT_TEMPLATES, MAP_TEMPLATE, ORGAN_TABLE, PREVIEW_TEMPLATE
from voxmill.jobs.ct.inference import plan_prediction
from voxmill.jobs.ct.model import OrganModel
from voxmill.jobs.ct.quality import NotInHuError, require_hu, require_supervoxel_size
from voxmill.jobs.ct.scans import plan_scan, read_scan_header
from voxmill.jobs.ct.slic import PlannedSupervoxels, plan_supervoxels
from voxmill.jobs.failures import CaseFailure, call_for_case, drop_failures
from voxmill.jobs.models import StoredModel
from voxmill.jobs.outputs import mark_stale_outputs
from voxmill.jobs.plan import Deferred, Lazy, Planner, Steps, Task
from voxmill.kernels.volume.supervoxels import Slic
from voxmill.storage.ct.cases import Case

log = logging.getLogger("voxmill")


class PredictedCase(NamedTuple):
    """A case whose label map is written, with its rows of the table of organs."""

    map_path: Path
    organ_rows: list[list[object]]
    other_files: list[Path | CaseFailure]
    """The preview and then the exports. If one fails, so does the case, but its map stays."""

    @property
    def is_complete(self) -> bool:
        return not any(isinstance(file, CaseFailure) for file in self.other_files)


def compute_on_supervoxels[T](
    planner: Planner,
    name: str,
    case: Case,
    intensity: str,
    config: Slic,
    plan_target: Callable[[PlannedSupervoxels], Deferred[T]],
) -> Steps[T]:
    """Compute `plan_target` of a scan's supervoxels.

    Only its voxels show whether a scan is in HU, so "auto" plans for HU and again if it is not.
    """
    header = yield from planner.query("ct read header", read_scan_header, planner.store, case)
    require_supervoxel_size(header, config)

    def plan_graph() -> Deferred[T]:
        scan = plan_scan(planner, header, is_normalised=intensity == "normalise")
        if intensity == "auto":
            scan = replace(scan, value=Lazy(require_hu, scan.value))
        return plan_target(plan_supervoxels(planner, scan, config))

    try:
        return (yield from compute_for_scan(planner, name, header, plan_graph))
    except NotInHuError:
        log.info(
            "%s is not in HU, so it is normalised. --intensity hu keeps its values.", case.name
        )
    return (
        yield from compute_on_supervoxels(planner, name, case, "normalise", config, plan_target)
    )


def predict_case(
    planner: Planner,
    case: Case,
    model: StoredModel[OrganModel],
    directory: Path,
    formats: Sequence[str],
    requires_hu: bool,
    thread_count: int,
) -> Steps[PredictedCase]:
    """Predict a scan's organs, and write its label map, its preview and its exports."""
    header = yield from planner.query("ct read header", read_scan_header, planner.store, case)
    organs = model.metadata.organs

    def plan_outputs() -> Lazy[PredictedCase]:
        scan = plan_scan(planner, header, model.metadata.intensity == "normalise")
        if requires_hu:
            scan = replace(scan, value=Lazy(require_hu, scan.value))
        prediction = plan_prediction(planner, scan, model, thread_count).value

        def plan_file(name: str, template: str, *call: Any) -> Task[Path | CaseFailure]:
            path = directory / template.format(case.name)
            return Task(name, call_for_case, case.name, *call, path, prediction, organs)

        map_path = directory / MAP_TEMPLATE.format(case.name)
        return Lazy(
            PredictedCase,
            Task("ct write map", exports.write_map, map_path, prediction),
            Lazy(exports.list_organ_rows, case.name, prediction, organs),
            [
                plan_file("ct draw overlay", PREVIEW_TEMPLATE, exports.write_preview),
                *(
                    plan_file("ct export", EXPORT_TEMPLATES[name], exports.write_export, name, case)
                    for name in dict.fromkeys(formats)
                    if name != "dicom-seg" or exports.is_dicom(case)
                ),
            ],
        )

    return (yield from compute_for_scan(planner, "ct predict", header, plan_outputs))


def write_summary(
    planner: Planner, cases: Sequence[Case], predictions: Sequence[PredictedCase], directory: Path
) -> Steps[list[Path]]:
    """Write the table of organs, mark earlier runs' files, and return the maps and exports."""
    other_files = [file for predicted in predictions for file in predicted.other_files]
    maps = [predicted.map_path for predicted in predictions]
    written = maps + drop_failures(planner, other_files, required="none")
    if not (complete := [predicted for predicted in predictions if predicted.is_complete]):
        raise NothingDoneError(planner.failures)
    templates = MAP_TEMPLATE, PREVIEW_TEMPLATE, *EXPORT_TEMPLATES.values()
    sources = {case.name: case.image for case in cases}
    yield from mark_stale_outputs(planner, directory, templates, written, sources)
    for name, message in list(planner.failures.items()):
        path = directory / MAP_TEMPLATE.format(name)
        is_unexplained = path not in maps and str(path) not in message
        if is_unexplained and (yield from planner.query("check outputs", path.exists)):
            planner.failures[name] += f" ({path} is from an earlier run)"
    rows = [row for predicted in complete for row in predicted.organ_rows]
    yield from planner.call("write table", exports.write_organ_table, directory / ORGAN_TABLE, rows)
    export_paths = [file for predicted in complete for file in predicted.other_files[1:]]
    map_paths = [predicted.map_path for predicted in complete]
    return [*map_paths, *drop_failures(planner, export_paths, "none"), directory / ORGAN_TABLE]
