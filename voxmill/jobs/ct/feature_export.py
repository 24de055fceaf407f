"""The table of `ct features`: a row for each supervoxel inside the body, by case and then by id."""

from collections.abc import Iterator, Sequence

import numpy as np

from voxmill.jobs.ct.config import Family
from voxmill.jobs.ct.features import SupervoxelFeatures
from voxmill.jobs.pipeline import TablePart
from voxmill.jobs.plan import Lazy
from voxmill.kernels.arrays import Array
from voxmill.kernels.volume.boxes import Box

_MAX_VALUES_PER_PART = 1 << 24


def list_table_parts(
    case: str, features: SupervoxelFeatures, families: Sequence[Family]
) -> list[TablePart]:
    """Return one case's rows, in parts of whole layers."""
    names, layers = [name for family in families for name in family.names()], features.list_layers()
    step = max(1, _MAX_VALUES_PER_PART // (layers[0].size * len(names)))
    return [
        Lazy(_iterate_rows, case, features, names, layers[start : start + step])
        for start in range(0, len(layers), step)
    ]


def _iterate_rows(
    case: str, features: SupervoxelFeatures, names: Sequence[str], layers: Sequence[Box]
) -> Iterator[dict[str, Array]]:
    """Most of a scan is air, which is not read. The first chunk is yielded even if it is empty."""
    affine = features.supervoxels.scan.grid.affine
    for layer in layers:
        cells, mask = layer, features.read_body_mask(layer)
        if mask.any():
            cells = Box.from_points(np.argwhere(mask) + layer.start)
            mask = mask[cells.get_relative_slices(layer)]
        elif layer != layers[0]:
            continue
        ids = features.supervoxels.cells.get_ids(cells)[mask]
        lps_mm = affine[:3, :3] @ features.read_centres(cells)[mask].T + affine[:3, 3:]
        yield {
            "case": np.full(len(ids), case),
            "supervoxel": ids,
            **dict(zip(("x_mm", "y_mm", "z_mm"), lps_mm.astype(np.float32), strict=True)),
            **dict(
                zip(names, np.ascontiguousarray(features.read_rows(cells, mask).T), strict=True)
            ),
        }
