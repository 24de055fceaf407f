"""Synthetic tooth removals as files, for the demo, the tests and first experiments."""

import json
from pathlib import Path

import numpy as np

from voxmill.errors import InputError
from voxmill.kernels.synthetic import tooth_removal
from voxmill.limits import CaseCount, Seed
from voxmill.storage.filesystem import to_path
from voxmill.storage.force.channels import POSITION, QUATERNION, WRENCH
from voxmill.storage.outputs.ownership import write_output
from voxmill.storage.outputs.tables import write_table
from voxmill.storage.text_files import read_bytes
from voxmill.validation import validate_arguments

_TEETH = [10 * quadrant + position for position in range(1, 8) for quadrant in (1, 4)]
_LEFT_QUADRANTS = {1: 2, 4: 3}
_CADAVER_COUNT = 7


@validate_arguments
def simulate(out: str | Path, count: CaseCount = 110, seed: Seed = 0) -> Path:
    """Write synthetic recordings of tooth removals, with poses and a calibration.

    Parameters
    ----------
    out : path
        The directory to write to.
    count : int, default 110
        The number of recordings.
    seed : int, default 0
        The seed of the random generator.

    Returns
    -------
    Path
        The data set's table.

    Examples
    --------
    >>> force.simulate("synthetic", count=28).name
    'dataset.csv'
    """
    directory, rng = to_path(out), np.random.default_rng(seed)
    table_path, calibration_path = directory / "dataset.csv", directory / "calibration.json"
    calibration = json.dumps(
        {
            "rotation": tooth_removal.SENSOR_ROTATION.tolist(),
            "tooth_to_sensor_m": tooth_removal.SENSOR_OFFSET_M.tolist(),
        }
    )
    # Real data sets have files of these names too.
    for path, marker in (table_path, "synthetic_000.csv"), (calibration_path, calibration):
        if path.exists() and marker.encode() not in read_bytes(path):
            raise InputError(path, "is not synthetic, and would be overwritten")
    rows = []
    for number in range(count):
        quadrant, position = divmod(_TEETH[number % len(_TEETH)], 10)
        side = rng.choice(["left", "right"])
        tooth = 10 * (_LEFT_QUADRANTS[quadrant] if side == "left" else quadrant) + position
        time_s, wrench, pose_time_s, pose = tooth_removal.simulate_extraction(tooth, rng)
        names = f"synthetic_{number:03}.csv", f"synthetic_{number:03}_pose.csv"
        for name, channels, values in (
            (names[0], WRENCH, np.vstack([time_s, wrench])),
            (names[1], POSITION + QUATERNION, np.vstack([pose_time_s, pose])),
        ):
            columns = zip(("time", *channels), values.round(6), strict=True)
            write_table(directory / name, [dict(columns)])
        group = f"cadaver {number // len(_TEETH) % _CADAVER_COUNT + 1}"
        rows.append((*names, tooth, str(side), group, calibration_path.name))
    with write_output(calibration_path) as temporary_path:
        temporary_path.write_text(calibration)
    header = "file", "pose", "tooth", "side", "group", "calibration"
    write_table(table_path, [dict(zip(header, zip(*rows, strict=True), strict=True))])
    return table_path
