"""Whole commands on a GPU, beside the same machine's cores: python -m benchmarks.gpu_jobs"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel
import numpy as np

from benchmarks import processes
from benchmarks.heads import make_large_head
from benchmarks.timing import get_data_directory, report_result
from voxmill.cluster.devices import list_local_gpus
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.ct.images.nifti import write_nifti

_SCAN_COUNT = 16


def write_head(path: Path, patient: int) -> None:
    volume, spacing = make_large_head(patient)
    write_nifti(path, Grid(volume.shape, np.diag([*spacing, 1])[[2, 1, 0, 3]]), np.int16, [volume])


def main() -> None:
    list_local_gpus("gpu")
    with TemporaryDirectory() as name:
        directory, seconds = Path(name), {}
        for device in ("gpu", "cpu"):
            command = "ct", "train", get_data_directory() / "ct/head-neck", "--device", device
            cost = processes.run_voxmill(
                *command, "--out", directory / f"{device}.model", repeats=2
            )
            report_result(
                f"ct train, 40 heads, {device}", cost.seconds, "s", maximum=10 * (device == "gpu")
            )

        scans = directory / "scans"
        scans.mkdir()
        with ThreadPoolExecutor() as pool:
            paths = [scans / f"{patient}.nii.gz" for patient in range(_SCAN_COUNT)]
            list(pool.map(write_head, paths, range(_SCAN_COUNT)))
        for device in ("gpu", "cpu"):
            command = "ct", "predict", scans, "--model", directory / f"{device}.model"
            cost = processes.run_voxmill(*command, "--device", device, "--out", directory / device)
            report_result(
                f"ct predict, {_SCAN_COUNT} scans of 512 x 512 x 300, {device}", cost.seconds, "s"
            )
            seconds[device] = cost.seconds
        report_result(
            "  the GPU against all cores",
            seconds["cpu"] / seconds["gpu"],
            "times faster",
            minimum=3,
        )
        maps = (
            [nibabel.load(directory / device / path.name).dataobj for device in seconds]
            for path in paths
        )
        changed = sum(np.count_nonzero(np.asarray(gpu) != np.asarray(cpu)) for gpu, cpu in maps)
        report_result("  voxels that differ, each device with its own model", changed, "")


if __name__ == "__main__":
    main()
