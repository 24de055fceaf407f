"""Dice beside the release, and whether the release's model still gives its labels."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import processes
from benchmarks.accuracy import read_voxels, score_maps
from benchmarks.baseline import COMMIT, get_versions
from benchmarks.timing import get_data_directory, report_result
from voxmill.storage.ct.datasets import read_datasets


def main() -> None:
    ct, versions = get_data_directory() / "ct", get_versions()
    held_out = read_datasets([ct / "head-neck-more"])
    with TemporaryDirectory() as name:
        directory = Path(name)

        def run(version: str, *arguments: object) -> None:
            store = directory / f"{version}-store"
            processes.run_voxmill("ct", *arguments, "--store", store, PYTHONPATH=versions[version])

        def predict(version: str, trained_by: str) -> Path:
            out, model = directory / f"{version}-{trained_by}", directory / f"{trained_by}.model"
            run(version, "predict", ct / "head-neck-more/images", "--model", model, "--out", out)
            return out

        heads, livers = {}, {}
        for version in versions:
            run(version, "train", ct / "head-neck", "--out", directory / f"{version}.model")
            by_organ = score_maps(held_out, predict(version, version))
            print(
                version,
                ", ".join(f"{organ} {np.mean(dice):.3f}" for organ, dice in by_organ.items()),
            )
            heads[version] = np.mean([np.mean(dice) for dice in by_organ.values()])
            run(
                version, "evaluate", ct / "liver/cases.csv", "--out", directory / f"{version}-liver"
            )
            livers[version] = json.loads((directory / f"{version}-liver/metrics.json").read_text())[
                "mean_dice"
            ]
        for title, dice in {"head-neck-more": heads, "liver, 5 folds": livers}.items():
            report_result(f"Mean Dice, {title}, {COMMIT}", dice[COMMIT], "")
            report_result("  now", dice["now"], "", minimum=round(dice[COMMIT] - 0.005, 4))

        actual, expected = predict("now", COMMIT), directory / f"{COMMIT}-{COMMIT}"
        maps = [f"{case.name}.nii.gz" for case in held_out.cases]
        changed = sum(
            np.count_nonzero(read_voxels(actual / m) != read_voxels(expected / m)) for m in maps
        )
        report_result(
            f"Voxels that {COMMIT}'s model now labels otherwise", changed, f"in {len(maps)} scans"
        )


if __name__ == "__main__":
    main()
