"""Writes a synthetic data set of brushing sessions."""

from functools import partial
from pathlib import Path

from voxmill.jobs.plan import Planner, Steps
from voxmill.kernels.synthetic.tooth_brushing import RATE_HZ, simulate_session
from voxmill.storage.audio.audio_files import write_wav
from voxmill.storage.audio.intervals import Interval
from voxmill.storage.audio.label_tracks import write_labels
from voxmill.storage.outputs.ownership import write_output
from voxmill.storage.outputs.tables import write_table


def write_sessions(
    planner: Planner,
    directory: Path,
    session_count: int,
    user_count: int,
    duration_s: float,
    seed: int = 0,
) -> Steps[Path]:
    """Write recordings and label tracks to `directory`, and return the table that lists them."""
    takes = sorted((index % user_count, index // user_count) for index in range(session_count))
    write_session = partial(_write_session, directory, duration_s, seed)
    rows = yield from planner.map("audio simulate", write_session, takes)
    path, columns = (
        directory / "synthetic.csv",
        {key: [row[key] for row in rows] for key in rows[0]},
    )
    yield from planner.call("write table", write_table, path, [columns])
    return path


def _write_session(
    directory: Path, duration_s: float, seed: int, user_and_take: tuple[int, int]
) -> dict[str, object]:
    user, take = user_and_take
    session = simulate_session(user, take, duration_s, seed)
    name = f"synthetic-{user + 1:02}-{take + 1}"
    with write_output(directory / f"{name}.wav", is_dataset=True) as draft:
        write_wav(draft, session.samples, RATE_HZ)
    with write_output(directory / f"{name}.txt", is_dataset=True) as draft:
        write_labels(draft, [Interval(*interval) for interval in session.intervals])
    row = {"file": f"{name}.wav", "user": f"user-{user + 1:02}", "labels": f"{name}.txt"}
    return {**row, **session.scores}
