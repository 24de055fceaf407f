"""What `--dry-run` projects, beside the memory and disk that the same study then takes."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.processes import voxmill
from voxmill import audio, force, study
from voxmill.cluster.clients import local_cluster

WORKER_COUNT = 2


def list_jobs(data: Path, directory: Path) -> dict[str, dict[str, object]]:
    """Return the keys of each job, after the job that trains its model."""
    ct, sessions, removals = data / "ct", directory / "sessions", directory / "removals"

    def get_model_path(name: str) -> Path:
        return directory / name / "out/job/model"

    return {
        "ct supervoxels, lung": {"scan": ct / "lung-dicom/ct"},
        "ct features, chest": {"inputs": ct / "chest/cxr.nii.gz"},
        "ct train, 40 heads": {"datasets": ct / "head-neck"},
        "ct predict, 40 heads": {
            "inputs": ct / "head-neck",
            "model": get_model_path("ct train, 40 heads"),
        },
        "ct predict, lung": {
            "inputs": ct / "lung-dicom/ct",
            "model": get_model_path("ct train, 40 heads"),
        },
        "audio features, digits": {"inputs": data / "audio/digits"},
        "audio train, synthetic": {"datasets": sessions},
        "audio predict, synthetic": {
            "inputs": sessions,
            "model": get_model_path("audio train, synthetic"),
        },
        "force evaluate, synthetic": {"datasets": removals, "recipe": "auto"},
    }


def main() -> None:
    with TemporaryDirectory() as temporary, local_cluster(WORKER_COUNT, device="cpu") as client:
        directory = Path(temporary)
        audio.simulate(
            directory / "sessions", sessions=48, client=client, store=directory / "store"
        )
        force.simulate(directory / "removals", 400)
        print("| Job | Memory, GB | Projected | Disk, MB | Projected |\n" + "| --- " * 5 + "|")
        for name, keys in list_jobs(Path(os.environ["VOXMILL_TEST_DATA"]), directory).items():
            if sys.argv[1:] and not name.startswith(tuple(sys.argv[1:])):
                continue
            file, out, store = (
                directory / name / child for child in ("study.toml", "out", "store")
            )
            file.parent.mkdir()
            keys = {"command": name.partition(",")[0], **keys}
            file.write_text("[jobs.job]\n" + "".join(f"{k} = '{v}'\n" for k, v in keys.items()))
            projection = study.dry_run(file, out, client=client, store=store)
            arguments = [
                "--out",
                out,
                "--store",
                store,
                "--workers",
                WORKER_COUNT,
                "--device",
                "cpu",
            ]
            memory = voxmill("run", file, *arguments).gigabytes
            disk = sum(path.stat().st_size for path in file.parent.rglob("*") if path.is_file())
            print(
                f"| {name} | {memory:.2f} | {projection.memory_bytes / 1e9:.2f} "
                f"| {disk / 1e6:.0f} | {projection.disk_bytes / 1e6:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
