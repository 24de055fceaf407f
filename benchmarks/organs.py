"""`ct train` and `ct predict` as whole processes, beside the release and a SimpleITK script."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import processes, scans
from benchmarks.baseline import COMMIT, get_versions
from benchmarks.heads import make_large_head
from benchmarks.timing import get_data_directory, report_result
from tests.storage.ct.dicom_writer import write_series


def compare_versions(
    title: str,
    get_arguments: Callable[[str], list[object]],
    repeats: int,
    min_ratio: float = 0,
    max_gigabytes: float = 0,
) -> float:
    """Alternate the versions, each with its own arguments. Returns this one's best time."""
    costs: dict[str, list[processes.Cost]] = {}
    for _ in range(repeats):
        for version, path in get_versions().items():
            cost = processes.run_voxmill(
                *get_arguments(version), "--device", "cpu", PYTHONPATH=path
            )
            costs.setdefault(version, []).append(cost)
    before, now = map(processes.select_best, costs.values())
    report_result(title, now.seconds, "s")
    report_result("  memory", now.gigabytes, "GB", maximum=max_gigabytes)
    report_result(f"  {COMMIT}, in {before.gigabytes:.2f} GB", before.seconds, "s")
    report_result(
        f"  times as fast as {COMMIT}", before.seconds / now.seconds, "x", minimum=min_ratio
    )
    return now.seconds


def main() -> None:
    ct = get_data_directory() / "ct"
    with TemporaryDirectory() as name:
        directory = Path(name)
        chest, head = scans.write_scan(directory / "chest"), directory / "head"
        volume, spacing = make_large_head()
        write_series(head, volume, np.diag([*spacing, 1])[[2, 1, 0, 3]])
        table = directory / "chest.csv"
        table.write_text(f"image,labels\n{ct / 'chest/cxr.nii.gz'},{ct / 'chest/mask.nii.gz'}\n")

        def get_train_arguments(dataset: Path) -> Callable[[str], list[object]]:
            return lambda version: ["ct", "train", dataset, "--out", directory / version]

        def get_predict_arguments(scan: Path, model: str = "") -> Callable[[str], list[object]]:
            return lambda version: [
                "ct",
                "predict",
                scan,
                "--model",
                directory / (model or version),
                "--out",
                ".",
            ]

        compare_versions(
            "ct train, 40 heads, 7 organs", get_train_arguments(ct / "head-neck"), 2, min_ratio=2
        )
        seconds = compare_versions(
            "ct predict, the chest as 300 DICOM slices", get_predict_arguments(chest), 4, 2.5, 1.5
        )
        peer = processes.run_simpleitk_script(chest).seconds
        report_result(
            f"  fraction of the SimpleITK script's {peer:.1f} s", seconds / peer, "", maximum=0.15
        )
        compare_versions(
            "ct predict, a head as 300 DICOM slices", get_predict_arguments(head), 3, 2.5, 1.5
        )
        compare_versions(
            f"ct predict, the chest, both with {COMMIT}'s model",
            get_predict_arguments(chest, COMMIT),
            2,
        )
        compare_versions("ct train, the chest, 89 structures", get_train_arguments(table), 1)
        compare_versions("ct predict, the chest, 89 structures", get_predict_arguments(chest), 2)


if __name__ == "__main__":
    main()
