"""The command that writes one scan's supervoxel ids."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from voxmill.errors import InputError, ParameterError
from voxmill.jobs.commands import Command
from voxmill.jobs.ct.images import write_label_map
from voxmill.jobs.ct.pipeline import CtPipeline, fork_scans
from voxmill.jobs.ct.scan_jobs import compute_on_supervoxels
from voxmill.jobs.ct.slic import Supervoxels
from voxmill.jobs.pipeline import Listing
from voxmill.jobs.plan import Planner, Steps, Task
from voxmill.kernels.volume.supervoxels import Slic
from voxmill.storage.ct.cases import Case
from voxmill.storage.ct.images.readers import open_volume
from voxmill.storage.outputs.ownership import check_output_paths, check_outputs


@dataclass(frozen=True)
class SupervoxelMap(Command):
    """Writes the ids to the NIfTI file `out`, on the scan's own grid."""

    # Quoted, so that `voxmill ct --help` does not import the pipeline.
    pipeline: "CtPipeline"
    slic: Slic

    writes_one_file = True

    def __post_init__(self) -> None:
        if not self.out.name.lower().endswith((".nii", ".nii.gz")):
            raise ParameterError(
                f"the output's name must end in .nii.gz or .nii, got {self.out.name}"
            )

    def check_outputs(self, listing: Listing[Case], inputs: Sequence[Path]) -> None:
        if len(cases := listing.cases) > 1:
            names = ", ".join(case.name for case in cases[:5])
            cause = f"holds {len(cases)} scans, where one was expected ({names})"
            raise InputError(
                self.inputs[0], f"{cause}: give the path of one or, for DICOM, --series"
            )
        if check_output_paths([self.out], inputs):
            # An int32 map may predate hash records. It is replaced only if it is identical.
            with suppress(InputError):
                if open_volume(self.out).dtype == np.int32:
                    return
            check_outputs([self.out], [])

    def plan_outputs(self, planner: Planner, listing: Listing[Case]) -> Steps[list[Path]]:
        def plan_case(planner: Planner, case: Case) -> Steps[Path]:
            return compute_on_supervoxels(
                planner,
                "ct supervoxels",
                *(case, self.pipeline.intensity, self.slic),
                lambda supervoxels: Task("ct write map", _write_ids, self.out, supervoxels.value),
            )

        return fork_scans(planner, listing.cases, plan_case)


def _write_ids(path: Path, supervoxels: Supervoxels) -> Path:
    return write_label_map(path, supervoxels.scan, supervoxels.array)
