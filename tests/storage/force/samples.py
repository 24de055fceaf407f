"""A force recording in SI units, and writers for it."""

import numpy as np

from voxmill.storage.force.recordings import Reading, read_recording

RATE_HZ = 250
TIME_S = np.arange(700) / RATE_HZ
WRENCH = np.outer([3, -7, 55, 0.25, -0.5, 1.5], np.sin(TIME_S * 2.1)).round(4)
CHANNELS = ["Fx", "Fy", "Fz", "Tx", "Ty", "Tz"]
LBF_N = 4.4482216152605


def format_rows(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def format_recording(time=TIME_S, wrench=WRENCH, header=("time", *CHANNELS), separator=","):
    columns = list(wrench) if time is None else [time, *wrench]
    return format_rows([header, *zip(*columns, strict=True)], separator)


def read_content(content, name="run.csv", pose=None, **reading):
    files = {name: content.encode() if isinstance(content, str) else content}
    files["pose.csv"] = (pose or "").encode()
    return read_recording(name, "pose.csv" if pose else "", Reading(**reading), files.__getitem__)


def assert_matches_sample(recording, force_factor=1.0, torque_factor=1.0):
    np.testing.assert_allclose(recording.wrench.time_s, TIME_S, atol=1e-6)
    factors = np.repeat([force_factor, torque_factor], 3)[:, None]
    np.testing.assert_allclose(recording.wrench.values, WRENCH * factors, rtol=1e-9, atol=1e-12)
