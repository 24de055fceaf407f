"""Plans the prediction of a scan's organs, with a model of either recipe."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from voxmill.cluster.events import DeviceUse, get_events
from voxmill.jobs.ct.cascade_inference import plan_segmentation
from voxmill.jobs.ct.chunks import get_host_chunk, get_stored_chunk, split_into_tiles
from voxmill.jobs.ct.config import Plain, resolve_families
from voxmill.jobs.ct.dataset import Organs
from voxmill.jobs.ct.features import SupervoxelFeatures, plan_features
from voxmill.jobs.ct.images import PlannedImage, Scan
from voxmill.jobs.ct.model import PLAIN_FOREST, OrganModel
from voxmill.jobs.ct.prediction import Extents, Prediction, create_prediction_record
from voxmill.jobs.ct.slic import Supervoxels, plan_supervoxels
from voxmill.jobs.ct.training import SUPERVOXEL_STAGES
from voxmill.jobs.gpu_tasks import describe_devices, keep_on_device
from voxmill.jobs.models import StoredModel
from voxmill.jobs.plan import Lazy, Planner, Task
from voxmill.kernels.arrays import Array, to_device, to_host
from voxmill.kernels.volume.boxes import Box
from voxmill.kernels.volume.regions import compute_extents
from voxmill.storage.store import Entry, Record, Stage
from voxmill.storage.store.arrays import StoredArray

LABEL_MAPS = Stage("organ-maps", 3, SUPERVOXEL_STAGES)


class _SupervoxelClasses(NamedTuple):
    by_id: Array
    confidence: Array


def plan_prediction(
    planner: Planner,
    scan: PlannedImage[Scan],
    model: StoredModel[OrganModel],
    thread_count: int = 1,
) -> PlannedImage[Prediction]:
    """Return the scan's prediction. The cascade's one task may use `thread_count` threads."""
    entry = planner.get_entry(LABEL_MAPS, scan.key, model.key)
    if isinstance(model.metadata.recipe, Plain):
        record = _plan_plain_prediction(planner, scan, model, entry)
    else:
        record = plan_segmentation(planner, scan, model, entry, thread_count)
    value = Lazy(Prediction.from_record, scan.value, entry, record)
    return PlannedImage(scan.path, scan.grid, entry.name, value)


def _plan_plain_prediction(
    planner: Planner, scan: PlannedImage[Scan], model: StoredModel[OrganModel], entry: Entry
) -> Task[Record]:
    metadata, shape, organs = model.metadata, scan.grid.shape, model.metadata.organs
    supervoxels = plan_supervoxels(planner, scan, metadata.slic)
    features = plan_features(planner, supervoxels, resolve_families(metadata.recipe.features))
    chunk = get_host_chunk(planner, scan.grid)
    chunks = split_into_tiles(shape, chunk)
    parts = [
        planner.create_kernel_task(
            "ct find organs",
            _classify_layers,
            features,
            model,
            slice(i, None, len(chunks)),
            can_fall_back=True,
        )
        for i in range(len(chunks))
    ]
    classes = Task("ct join classes", _join_classes, parts, supervoxels.cells.count, len(organs))
    array = StoredArray(entry, shape, metadata.label_dtype, get_stored_chunk(chunk, shape))
    created = Task("create array", array.create, scan.grid)
    arguments = classes, supervoxels.value, organs, array
    extents = [
        Task("ct paint organs", _write_labels, *arguments, box, after=[created]) for box in chunks
    ]
    return Task("mark finished", _create_record, array, organs, extents, classes, entry=entry)


def _classify_layers(
    device: str, features: SupervoxelFeatures, model: StoredModel[OrganModel], layers: slice
) -> Array:
    """Return rows of supervoxel id, class and probability."""
    rows, forest = [np.empty((0, 3))], keep_on_device(device, model.load().trees[PLAIN_FOREST])
    for cells in features.list_layers()[layers]:
        mask = features.read_body_mask(cells)
        probabilities = to_host(
            forest.predict_mean(to_device(features.read_rows(cells, mask), device))
        )
        ids = features.supervoxels.cells.get_ids(cells)[mask]
        rows.append(np.column_stack([ids, probabilities.argmax(axis=1), probabilities.max(axis=1)]))
    return np.concatenate(rows)


def _join_classes(
    parts: list[Array], supervoxel_count: int, organ_count: int
) -> _SupervoxelClasses:
    rows = np.concatenate(parts)
    ids, classes, probabilities = rows[np.argsort(rows[:, 0])].T
    by_id = np.zeros(supervoxel_count + 1, np.uint16)
    by_id[ids.astype(int)] = classes = classes.astype(int)
    counts = np.bincount(classes, minlength=organ_count + 1)
    confidence = np.bincount(classes, probabilities, organ_count + 1) / np.maximum(counts, 1)
    return _SupervoxelClasses(by_id, confidence)


def _write_labels(
    classes: _SupervoxelClasses,
    supervoxels: Supervoxels,
    organs: Organs,
    array: StoredArray,
    voxels: Box,
) -> Extents:
    voxel_classes = classes.by_id.take(supervoxels.read(voxels))
    array.write(voxels.slices, np.array([0, *organs], array.dtype).take(voxel_classes))
    return compute_extents(voxel_classes, voxels.start)


def _create_record(
    array: StoredArray,
    organs: Organs,
    extents: Sequence[Extents],
    classes: _SupervoxelClasses,
) -> Record:
    devices = [event.device for event in get_events() if isinstance(event, DeviceUse)]
    device = describe_devices(devices) or "cpu"
    return create_prediction_record(array, organs, extents, classes.confidence, device)
