"""Supervoxels beside SimpleITK and scikit-image: in memory, as a command, and on a long scan."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk
from skimage import segmentation

from benchmarks import processes, scans, simpleitk_peer
from benchmarks.timing import measure_core_seconds, report_result
from voxmill.kernels.volume.mask_metrics import compute_region_dice
from voxmill.kernels.volume.regions import count_class_voxels
from voxmill.kernels.volume.supervoxels import supervoxels


def in_memory() -> None:
    volume, spacing = scans.read_chest()
    organs = scans.read_chest("mask.nii.gz")[0]
    image = sitk.GetImageFromArray(volume)
    image.SetSpacing(spacing[::-1])
    results = {}

    def run_voxmill() -> None:
        results["voxmill"] = supervoxels(volume, spacing)

    def run_simpleitk() -> None:
        results["SimpleITK"] = sitk.GetArrayFromImage(simpleitk_peer.compute_supervoxels(image))

    def run_scikit_image() -> None:
        # It scales values to 0..1, so 0.05 of the 2,000 HU window is the others' weight of 100.
        results["scikit-image"] = segmentation.slic(
            volume.clip(-1000, 1000).astype(np.float32),
            int(results["voxmill"].max()),
            compactness=0.05,
            max_num_iter=5,
            sigma=1,
            spacing=spacing,
            channel_axis=None,
        )

    seconds = measure_core_seconds(run_voxmill, 4)
    report_result("Supervoxels of the chest in memory", seconds, "core-s")
    for name, peer, target in [
        ("SimpleITK", run_simpleitk, 10),
        ("scikit-image", run_scikit_image, 40),
    ]:
        peer_seconds = measure_core_seconds(peer, 1)
        report_result(f"  {name}", peer_seconds, "core-s")
        report_result(f"  times as fast as {name}", peer_seconds / seconds, "x", minimum=target)
    for name, ids in results.items():
        counts = count_class_voxels(ids, int(ids.max()) + 1, organs, int(organs.max()) + 1)
        dice = np.nanmean(compute_region_dice(counts, counts.argmax(axis=1))[1:])
        is_voxmill = name == "voxmill"
        report_result(f"  {name}: Dice of majority labels", dice, "", minimum=0.817 * is_voxmill)
        report_result(
            f"  {name}: supervoxels", counts.any(axis=1).sum(), "", maximum=105_000 * is_voxmill
        )


def as_command() -> None:
    with TemporaryDirectory() as directory:
        dicom = scans.write_scan(Path(directory, "dicom"))
        cost = processes.run_voxmill("ct", "supervoxels", dicom, "--out", "out.nii.gz", repeats=3)
        peer_cost = processes.run_simpleitk_script(dicom)
    report_result("ct supervoxels, DICOM of 512 x 512 x 300, whole process", cost.seconds, "s")
    report_result("  memory", cost.gigabytes, "GB", maximum=2)
    report_result("  SimpleITK script", peer_cost.seconds, "s")
    report_result("  its memory", peer_cost.gigabytes, "GB")
    report_result("  times as fast", peer_cost.seconds / cost.seconds, "x", minimum=3)


def long_scan() -> None:
    for name in ("dicom", "scan.nii.gz"):
        for repeat_count in (1, 10):
            with TemporaryDirectory() as directory:
                scan = scans.write_scan(Path(directory, name), repeat_count)
                cost = processes.run_voxmill("ct", "supervoxels", scan, "--out", "out.nii.gz")
            report_result(
                f"ct supervoxels, {name}, {scans.SLICES * repeat_count} slices", cost.seconds, "s"
            )
            report_result("  memory", cost.gigabytes, "GB", maximum=2)


def main(parts: list[str] | None = None) -> None:
    for part in (in_memory, as_command, long_scan):
        if not parts or part.__name__ in parts:
            part()


if __name__ == "__main__":
    main(sys.argv[1:])
