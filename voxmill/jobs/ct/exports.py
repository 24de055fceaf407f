"""What `ct predict` writes: a label map and a preview for each case, and one table of organs."""

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from voxmill.jobs.ct.dataset import Organs
from voxmill.jobs.ct.images import iterate_file_slabs, write_label_map
from voxmill.jobs.ct.overlays import create_palette, draw_overlay
from voxmill.jobs.ct.prediction import Prediction
from voxmill.kernels.volume.boxes import Box
from voxmill.storage.ct.cases import Case
from voxmill.storage.ct.geometry import Grid, resample_nearest
from voxmill.storage.ct.images.file_types import VOLUME_SUFFIXES
from voxmill.storage.ct.labels.slicer import Organ, write_segments
from voxmill.storage.filesystem import has_suffix
from voxmill.storage.outputs.ownership import write_output
from voxmill.storage.outputs.tables import write_table

MAP_TEMPLATE, PREVIEW_TEMPLATE, ORGAN_TABLE = "{}.nii.gz", "previews/{}.png", "organs.csv"
EXPORT_TEMPLATES = {"seg.nrrd": "seg-nrrd/{}.seg.nrrd", "dicom-seg": "dicom-seg/{}.dcm"}

_BOX_COLUMNS = [f"{axis}_{end}_mm" for end in ("from", "to") for axis in "xyz"]


def compute_volume_ml(grid: Grid, voxel_count: int) -> float:
    """Return the volume of `voxel_count` voxels."""
    return float(voxel_count * abs(np.linalg.det(grid.affine[:3, :3])) / 1000)


def compute_box_mm(grid: Grid, box: Box) -> list[float]:
    """Return the minimum and then the maximum LPS x, y and z of a box's outer corners."""
    corners = np.array(list(itertools.product(*zip(*box, strict=True)))) - 0.5
    positions = corners @ grid.affine[:3, :3].T + grid.affine[:3, 3]
    return [round(float(mm), 2) for mm in (*positions.min(axis=0), *positions.max(axis=0))]


def is_dicom(case: Case) -> bool:
    """Return whether the scan is DICOM, whose files a DICOM-SEG refers to."""
    return not has_suffix(case.image, VOLUME_SUFFIXES)


def write_map(path: Path, prediction: Prediction) -> Path:
    """Write the prediction as NIfTI, on the scan's own grid."""
    return write_label_map(path, prediction.scan, prediction.labels.array)


def write_export(
    format_name: str, case: Case, path: Path, prediction: Prediction, organs: Organs
) -> Path:
    """Write the prediction as .seg.nrrd or DICOM-SEG."""
    scan, array = prediction.scan, prediction.labels.array
    colours = create_palette(len(organs))[1:].tolist()
    segments = [
        Organ(*organ, tuple(rgb)) for organ, rgb in zip(organs.items(), colours, strict=True)
    ]
    # DICOM requires at least one segment, even if it is empty.
    segments = [organ for organ in segments if organ.label in prediction.organs] or segments[:1]
    with write_output(path) as draft:
        if format_name == "seg.nrrd":
            slabs = iterate_file_slabs(scan, lambda box: array.read(box.slices))
            write_segments(draft, scan.file_grid, array.dtype, slabs, segments)
        else:
            from voxmill.storage.ct.labels.dicom_export import write_segmentation

            resample = partial(
                resample_nearest,
                array.read().__getitem__,
                scan.grid,
                target_slices=[slice(None)] * 3,
            )
            series = case.read_options.series
            write_segmentation(draft, scan.path, series, resample, segments, array.entry.name)
    return path


def write_preview(path: Path, prediction: Prediction, organs: Organs) -> Path:
    """Write a PNG of the prediction over its scan."""
    png = draw_overlay(prediction, organs)
    with write_output(path) as draft:
        draft.write_bytes(png)
    return path


def list_organ_rows(case: str, prediction: Prediction, organs: Organs) -> list[list[object]]:
    """Return a row of the table for each organ. One that was not detected has a volume of 0."""
    rows: list[list[object]] = []
    grid = prediction.scan.grid
    for label, name in organs.items():
        if organ := prediction.organs.get(label):
            volume_ml = round(compute_volume_ml(grid, organ.voxel_count), 3)
            values = [volume_ml, round(organ.confidence, 3), *compute_box_mm(grid, organ.box)]
            rows.append([case, label, name, *values])
        else:
            rows.append([case, label, name, 0.0, None, *[None] * len(_BOX_COLUMNS)])
    return rows


def write_organ_table(path: Path, rows: Sequence[Sequence[object]]) -> None:
    """Write the rows of `list_organ_rows` as CSV."""
    header = ["case", "label", "organ", "volume_ml", "confidence", *_BOX_COLUMNS]
    write_table(path, [dict(zip(header, zip(*rows, strict=True), strict=True))])
