"""Data sets for the force benchmarks and tests, as the files that a user would have."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from voxmill.kernels.arrays import Array
from voxmill.storage.tables.reader import read_table

ROBOT_TASKS = ("lp1", "lp2", "lp3", "lp4", "lp5")
ROBOT_RATE_HZ = 15 / 0.315
GRASP_RATE_HZ = 500
OUTCOMES = ("held", "missed", "slipped", "rattled")


def write_dataset(directory: Path, recordings: Iterable[tuple[str, Array]], rate_hz: float) -> Path:
    """From labels, each with its (6, samples) of wrench."""
    directory.mkdir(parents=True)
    lines = ["file,label"]
    for number, (label, wrench) in enumerate(recordings):
        rows = np.c_[np.arange(wrench.shape[1]) / rate_hz, wrench.T]
        header = "time,Fx,Fy,Fz,Tx,Ty,Tz"
        np.savetxt(directory / f"{number}.csv", rows, "%.6f", ",", header=header, comments="")
        lines.append(f"{number}.csv,{label}")
    (directory / "dataset.csv").write_text("\n".join(lines))
    return directory / "dataset.csv"


def multiplied(dataset: Path, count: int, *columns: str) -> tuple[Path, list[Path]]:
    """A data set of hard links, so that all of it stays in the page cache for either side."""
    rows = read_table(dataset, ["file", *columns], ["pose", "side", "calibration"])
    lines, files = [",".join(rows[0].cells)], []
    # Shuffled, since batches with identical content would share one result in the store.
    for number, index in enumerate(np.random.default_rng(0).permutation(count) % len(rows)):
        cells = dict(rows[index].cells)
        for column in cells.keys() & {"file", "pose"}:
            link = dataset.with_name(f"{column}{number}.csv")
            link.hardlink_to(dataset.with_name(cells[column]))
            cells[column] = link.name
            files.append(link)
        lines.append(",".join(cells.values()))
    dataset.with_name("many.csv").write_text("\n".join(lines))
    return dataset.with_name("many.csv"), files


def robot_task(data: Path, task: str) -> list[tuple[str, Array]]:
    """One of UCI's Robot Execution Failures: a label, then 15 rows of 6 numbers, over and over."""
    words = (data / "force" / "robot-failures" / f"{task}.data.txt").read_text().split()
    return [(row[0], row[1:].astype(float).reshape(15, 6).T) for row in np.reshape(words, (-1, 91))]


def grasps(count: int, seed: int) -> list[tuple[str, Array]]:
    """Synthetic grasps, under offsets that are far larger than what tells them apart."""
    rng = np.random.default_rng(seed)
    outcomes = [OUTCOMES[number % len(OUTCOMES)] for number in range(count)]
    return [(outcome, _grasp(outcome, rng)) for outcome in outcomes]


def _grasp(outcome: str, rng: np.random.Generator) -> Array:
    """The gripper closes and the arm lifts an object of unknown weight."""
    time = np.arange(round(rng.uniform(3, 6) * GRASP_RATE_HZ)) / GRASP_RATE_HZ

    def after(moment: float, seconds: float) -> Array:
        return np.clip((time - moment) / seconds, 0, 1)

    def ringing(moment: float, hz: float, seconds: float) -> Array:
        since = np.maximum(time - moment, 0)
        return np.sin(2 * np.pi * hz * since) * np.exp(-since / seconds)

    closed, lifted, late = time[-1] * rng.uniform([0.1, 0.35, 0.6], [0.25, 0.5, 0.85])
    load = after(lifted, 0.3) * rng.lognormal(0, 0.6) * (outcome != "missed")
    if outcome == "slipped":
        load *= 1 - rng.uniform(0.3, 1) * after(late, rng.uniform(0.02, 0.3))
    force = np.outer([*rng.normal(0, 0.1, 2), -1], load)
    force += np.outer(rng.normal(0, 1, 3), ringing(closed, rng.uniform(20, 40), 0.1))
    force += np.outer(rng.normal(0, 0.5, 3), ringing(lifted, rng.uniform(3, 6), 0.3))
    if outcome == "rattled":
        force += np.outer(rng.normal(0, 0.12, 3), ringing(lifted, rng.uniform(50, 110), 2))
    wrench = np.vstack([force, np.cross(rng.normal([0, 0, 0.1], 0.03), force.T).T])
    scale = np.repeat([[1], [0.05]], 3, axis=0)
    drift = rng.normal(0, 0.002, wrench.shape).cumsum(axis=1)
    return wrench + scale * (rng.normal(0, 10, (6, 1)) + drift + rng.normal(0, 0.1, wrench.shape))
