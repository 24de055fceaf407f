"""Recognises a label map among the files of a directory of scans."""

import numpy as np

from voxmill.storage.ct.images.volume import Volume

_MAX_LABEL = 255
_MIN_BACKGROUND_FRACTION = 0.5
# In an 8-bit scan, noise makes most voxels differ from their neighbour.
_MAX_EDGE_FRACTION = 0.35


def is_label_map(volume: Volume) -> bool:
    """Whether `volume` is mostly 0, and otherwise regions of constant integers up to 255.

    Reading stops at the first slice with other values, which for a scan in HU is the first.
    """
    foreground_count = edge_count = 0
    for plane in volume.read_slabs(range(volume.grid.shape[0] + 1)):
        if plane.min() < 0 or plane.max() > _MAX_LABEL:
            return False
        if plane.dtype.kind == "f" and (plane % 1).any():
            return False
        foreground_count += int(np.count_nonzero(plane))
        is_edge = (plane[..., 1:] != plane[..., :-1]) & (plane[..., 1:] > 0)
        edge_count += int(np.count_nonzero(is_edge))
    is_sparse = 0 < foreground_count < (1 - _MIN_BACKGROUND_FRACTION) * np.prod(volume.grid.shape)
    return bool(is_sparse and edge_count < _MAX_EDGE_FRACTION * foreground_count)
