"""Writes the fixtures in this directory from synthetic data, with the voxmill that is importable.

They come from commit c7cadd9, which needs PyAV 18. Never regenerate them with a later commit:

    PYTHONPATH=CHECKOUT_OF_c7cadd9 python tests/jobs/released/generate.py
"""

import csv
import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk

from voxmill import audio, ct, force
from voxmill.cluster.clients import local_cluster
from voxmill.jobs.ct.phantom_files import write_phantom
from voxmill.kernels.volume.phantoms import phantom

RELEASED = Path(__file__).parent
# The models' working spacing is (4, 3, 3) mm, so a working voxel of "fine" is 2 x 2 x 2 voxels.
PHANTOMS = {
    "native": (50, (56, 72, 88), (4.0, 3.0, 3.0)),
    "fine": (51, (111, 143, 175), (2.0, 1.5, 1.5)),
}
CT_EXPECTATIONS = [("cascade", "native"), ("cascade", "fine"), ("plain", "native")]


def write_scan(path, seed, shape, spacing_mm):
    image = sitk.GetImageFromArray(phantom(seed, shape, spacing_mm)[0])
    image.SetSpacing(spacing_mm[::-1])
    sitk.WriteImage(image, path)
    return path


def write_ct_fixtures(directory, options):
    for seed in range(4):
        write_phantom(directory / "phantoms", seed)
    recipes = {
        "cascade": ct.Cascade(
            forest=ct.Forest(trees=4, min_leaf_rows=8, extra_trees=True, feature_share=0.15),
            first_voxel_stage=ct.Boosting(12, 0.4, 0.2, leaves=8),
            second_voxel_stage=ct.Boosting(20, 0.3, 0.12, leaves=8),
        ),
        "plain": ct.Plain(forest=ct.Forest(trees=4, min_leaf_rows=8)),
    }
    for name, recipe in recipes.items():
        ct.train(directory / "phantoms", RELEASED / f"{name}.model", recipe, **options)
    labels = {}
    for model, name in CT_EXPECTATIONS:
        scan = write_scan(directory / f"{name}.nii", *PHANTOMS[name])
        outcome = ct.predict(scan, RELEASED / f"{model}.model", directory / model, **options)
        labels[f"{model}_{name}"] = sitk.GetArrayFromImage(sitk.ReadImage(outcome.outputs[0]))
    np.savez_compressed(RELEASED / "ct_labels.npz", **labels)

    scan = write_scan(RELEASED / "scan.nii.gz", 52, (10, 14, 16), (20.0, 15.0, 15.0))
    shutil.rmtree(RELEASED / "store", ignore_errors=True)
    options = options | {"store": RELEASED / "store"}
    ct.supervoxels(scan, RELEASED / "supervoxels.nii.gz", ct.Slic(size_mm=60), **options)


def read_rows(path):
    """Without the column "file", which may hold an absolute path."""
    with path.open(newline="") as file:
        return [{k: v for k, v in row.items() if k != "file"} for row in csv.DictReader(file)]


def predict_audio(directory, options):
    dataset = audio.simulate(directory / "new-audio", 2, 2, 8, seed=1, **options).outputs
    audio.predict(dataset, RELEASED / "audio.model", directory / "audio-out", **options)
    tracks = sorted((directory / "audio-out").glob("*.txt"))
    return {
        "scores": read_rows(directory / "audio-out/scores.csv"),
        "tracks": {track.name: track.read_text().splitlines() for track in tracks},
    }


def predict_force(directory, options):
    dataset = force.simulate(directory / "new-force", 8, seed=1)
    force.predict(dataset, RELEASED / "force.model", directory / "force-out", **options)
    return read_rows(directory / "force-out/predictions.csv")


def write_signal_fixtures(directory, options):
    dataset = audio.simulate(directory / "audio", 4, 2, 8, **options).outputs
    recipe = audio.Recipe(audio.Mfcc(cepstra=5), audio.Recogniser(mixtures=2, iterations=2))
    audio.train(dataset, RELEASED / "audio.model", recipe, **options)
    recipe = force.Recipe(classifier="blend", forest=force.Forest(trees=8))
    force.train(
        force.simulate(directory / "force", 24), RELEASED / "force.model", recipe, **options
    )
    for name, predict in {"audio": predict_audio, "force": predict_force}.items():
        predictions = json.dumps(predict(directory, options), indent=1)
        (RELEASED / f"{name}_predictions.json").write_text(predictions + "\n")


def main():
    with TemporaryDirectory() as name, local_cluster(1, processes=False, device="cpu") as client:
        directory = Path(name)
        options = {"client": client, "store": directory / "store", "progress": False}
        write_ct_fixtures(directory, options)
        write_signal_fixtures(directory, options)


if __name__ == "__main__":
    main()
