"""From a volume and a model to a label map, on whichever device holds the volume."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from voxmill.errors import ParameterError
from voxmill.kernels.arrays import Array
from voxmill.kernels.cascade.decision import Decision, assign_classes
from voxmill.kernels.cascade.model import CascadeModel
from voxmill.kernels.cascade.rasterizer import rasterize_labels
from voxmill.kernels.cascade.supervoxel_features import SupervoxelFeatures
from voxmill.kernels.cascade.supervoxel_stage import classify_supervoxels, rasterize_supervoxels
from voxmill.kernels.cascade.voxel_stage import classify_voxels
from voxmill.kernels.cascade.working_volume import WorkingVolume, build_working_volume
from voxmill.kernels.volume.boxes import Box, validate_spacing

# Fractions of an organ's typical peak at the supervoxel stage.
_MIN_PEAK_FRACTION, _CLEAR_PEAK_FRACTION = 0.15, 0.6
# The peak that the voxel stages must reach for an organ below `_CLEAR_PEAK_FRACTION`.
_CONFIDENT_PROBABILITY = 0.8


class Segmentation(NamedTuple):
    labels: Array
    """On the volume's device: label ids, in the smallest unsigned type that holds the model's."""
    extents: dict[int, tuple[int, Box]]
    """For each class that has voxels, their number and their bounding box."""
    confidence: Array
    """For each class, the mean probability of its voxels."""


def segment_volume(
    volume: Array, spacing_mm: Sequence[float], model: CascadeModel, thread_count: int = 1
) -> Segmentation:
    """Label the organs of a scan, on the device that holds it.

    Parameters
    ----------
    volume : (z, y, x) NumPy or CuPy array
        Intensities in HU, with axes that run superior, posterior and left.
    spacing_mm : sequence of 3 floats
        Voxel spacing along those axes, in mm.
    model : CascadeModel
        On the device of `volume`: see `CascadeModel.to_device`.
    thread_count : int
        Number of CPU threads that classify. It does not change the result.
    """
    if volume.ndim != 3 or volume.size == 0:
        raise ParameterError(f"expected a volume with axes (z, y, x), got shape {volume.shape}")
    spacing = validate_spacing(spacing_mm)
    working = build_working_volume(
        lambda box: volume[box.slices],
        volume.shape,
        spacing,
        model.statistics,
        model.slic,
        volume.size,
    )
    decision = classify_working_volume(working, model, thread_count)
    labels, extents = rasterize_labels(decision, Box.from_shape(volume.shape), model.label_ids)
    return Segmentation(labels, extents, decision.confidence)


def classify_working_volume(
    working: WorkingVolume, model: CascadeModel, thread_count: int = 1
) -> Decision:
    """Run the part of `segment_volume` that needs only the working grid.

    The voxel stages are trained only on organs that are present, and so amplify false positives. An
    organ with a low peak at the supervoxel stage is kept only if it reaches
    `_CONFIDENT_PROBABILITY` in those stages.
    """
    statistics, typical = model.statistics, model.typical_peaks
    by_cell = classify_supervoxels(
        working,
        statistics,
        SupervoxelFeatures(working, statistics),
        model.forest,
        thread_count=thread_count,
    )
    maps = rasterize_supervoxels(working, statistics, by_cell, _MIN_PEAK_FRACTION * typical)
    organs = np.array(maps.organs, int)
    distinct_organs = organs[maps.peaks >= _CLEAR_PEAK_FRACTION * typical[organs]]
    for ensembles in model.voxel_stages:
        maps = classify_voxels(working, statistics, maps, ensembles, thread_count)
    accepted = [
        organ
        for organ, peak in zip(maps.organs, maps.peaks, strict=True)
        if organ in distinct_organs or statistics.scarce[organ] or peak >= _CONFIDENT_PROBABILITY
    ]
    return assign_classes(working, statistics, maps, accepted)
