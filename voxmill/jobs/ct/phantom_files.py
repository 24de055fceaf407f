"""Writes synthetic phantoms as a data set in nnU-Net's layout."""

import json
from pathlib import Path

import numpy as np

from voxmill.kernels.volume.phantoms import ORGAN_NAMES, phantom
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.outputs.ownership import write_output

_SPACING_MM = (4.0, 3.0, 3.0)


def write_phantom(directory: Path, seed: int) -> None:
    """Add one case to the data set in `directory`."""
    from voxmill.storage.ct.images.nifti import write_nifti

    scan, labels = phantom(seed, spacing_mm=_SPACING_MM)
    grid = Grid(scan.shape, np.diag([*_SPACING_MM, 1])[[2, 1, 0, 3]])
    name = f"phantom_{seed:02}"
    for path, voxels in [
        (f"imagesTr/{name}_0000.nii.gz", scan),
        (f"labelsTr/{name}.nii.gz", labels),
    ]:
        with write_output(directory / path, is_dataset=True) as draft:
            write_nifti(draft, grid, voxels.dtype, [voxels])
    names = {"background": 0, **{name: label for label, name in ORGAN_NAMES.items()}}
    with write_output(directory / "dataset.json", is_dataset=True) as draft:
        draft.write_text(json.dumps({"labels": names}, indent=1))
