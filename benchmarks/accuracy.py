"""The default model, trained on all of head-neck, on the other patients in head-neck-partial.

Those are also truncated, to count false positives of organs outside a scan. Work is kept in the
given directory: `python -m benchmarks.accuracy DIRECTORY`.
"""

import sys
from pathlib import Path

import nibabel
import numpy as np

from benchmarks.timing import get_data_directory, report_result
from voxmill import ct
from voxmill.cluster.clients import local_cluster
from voxmill.storage.ct.datasets import Dataset, read_datasets

# An organ counts as outside a truncated scan if it ends at least this far from it.
CLEARANCE_MM = 10


def read_voxels(path: Path) -> np.ndarray:
    return np.asanyarray(nibabel.load(path).dataobj)


def score_maps(dataset: Dataset, directory: Path) -> dict[str, list[float]]:
    """By organ, the Dice of each case in which it was contoured."""
    scores = {name: [] for name in dataset.label_names.values()}
    for case in dataset.cases:
        truth, predicted = read_voxels(case.labels), read_voxels(directory / f"{case.name}.nii.gz")
        for label in dataset.label_names.keys() - case.not_contoured:
            a, b = truth == label, predicted == label
            scores[dataset.label_names[label]].append(2 * np.sum(a & b) / (a.sum() + b.sum()))
    return scores


def main(directory: Path) -> None:
    dataset = read_datasets([get_data_directory() / "ct/head-neck-partial"])
    outside = {}
    (directory / "cut").mkdir(parents=True, exist_ok=True)
    for case in dataset.cases:
        scan, labels = nibabel.load(case.image), read_voxels(case.labels)
        slices = {int(label): np.nonzero(labels == label)[2] for label in np.unique(labels)[1:]}
        clearance = round(CLEARANCE_MM / scan.header.get_zooms()[2])
        for index, (start, stop) in enumerate([(0, 48), (40, 88), (80, 128)]):
            name = f"{case.name}_{index}"
            nibabel.save(scan.slicer[:, :, start:stop], directory / "cut" / f"{name}.nii.gz")
            outside[name] = [
                label
                for label, z in slices.items()
                if z.max() < start - clearance or z.min() >= stop + clearance
            ]

    with local_cluster() as client:
        options = {"client": client, "store": directory / "voxmill-store"}
        ct.train(get_data_directory() / "ct/head-neck", directory / "model", **options)
        scans = [*(case.image for case in dataset.cases), directory / "cut"]
        ct.predict(scans, directory / "model", directory / "maps", **options)

    scores = score_maps(dataset, directory / "maps")
    for organ, dice in scores.items():
        report_result(f"Dice, {organ}", np.mean(dice), f"({len(dice)} cases)")
    report_result(
        "Mean Dice", np.mean([np.mean(dice) for dice in scores.values()]), "", minimum=0.77
    )
    detected = {name: np.unique(read_voxels(directory / f"maps/{name}.nii.gz")) for name in outside}
    is_false_positive = [
        label in detected[name] for name, labels in outside.items() for label in labels
    ]
    report_result(
        "False positive organs in truncated scans",
        sum(is_false_positive),
        f"of {len(is_false_positive)}",
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
