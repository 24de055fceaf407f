"""A predicted label map in the store."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from voxmill.jobs.ct.dataset import Organs
from voxmill.jobs.ct.images import LabelMap, Scan
from voxmill.kernels.arrays import Array
from voxmill.kernels.volume.boxes import Box, to_index
from voxmill.storage.store import Entry, Record
from voxmill.storage.store.arrays import StoredArray

Extents = dict[int, tuple[int, Box]]
"""For each class that has voxels, their count and their bounding box."""


class DetectedOrgan(NamedTuple):
    voxel_count: int
    box: Box
    confidence: float
    """The mean probability of its voxels."""


@dataclass(frozen=True)
class Prediction:
    scan: Scan
    labels: LabelMap
    organs: dict[int, DetectedOrgan]
    """By label id."""

    @classmethod
    def from_record(cls, scan: Scan, entry: Entry, record: Record) -> Self:
        organs = {
            label: DetectedOrgan(count, Box(to_index(start), to_index(stop)), confidence)
            for label, count, start, stop, confidence in record["found"]
        }
        array = StoredArray.from_json(entry, record["array"])
        return cls(
            scan, LabelMap(scan.path, array, scan.file_grid, scan.grid, tuple(organs)), organs
        )


def create_prediction_record(
    array: StoredArray, organs: Organs, chunks: Sequence[Extents], confidence: Array, device: str
) -> Record:
    """Return the record of a label map from its chunks' extents, and each class's confidence."""
    ids, rows = [0, *organs], []
    for organ in sorted(set().union(*chunks)):
        counts, boxes = zip(*(chunk[organ] for chunk in chunks if organ in chunk), strict=True)
        rows.append([ids[organ], sum(counts), *Box.from_boxes(boxes), float(confidence[organ])])
    return {"array": array.to_json(), "found": rows, "device": device}
