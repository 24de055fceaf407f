"""From a recording's files to its row of features, on a worker. Nothing here sees a label."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from voxmill.errors import InputError, VoxmillError
from voxmill.jobs.force.config import Recipe
from voxmill.kernels.arrays import Array
from voxmill.kernels.force import frame
from voxmill.kernels.force.definitions import ORIENTATION, POSITION, WRENCH
from voxmill.kernels.force.signals import Signals
from voxmill.storage.force.calibrations import UNCALIBRATED, read_calibration
from voxmill.storage.force.datasets import RecordingSource
from voxmill.storage.force.recordings import Reading, Recording, read_recording
from voxmill.storage.hashed_files import require_hash
from voxmill.storage.notes import collect_notes
from voxmill.storage.store import Record
from voxmill.storage.store.arrays import StoredArray
from voxmill.storage.text_files import read_bytes


class RecordingMetadata(NamedTuple):
    """What is known of a recording besides its features."""

    rate_hz: float
    signals: Sequence[str]
    """Which of wrench, orientation and position it has."""

    @classmethod
    def from_recording(cls, recording: Recording) -> Self:
        time_s = recording.wrench.time_s
        signals = [WRENCH]
        signals += [ORIENTATION] * recording.has_orientation + [POSITION] * recording.has_position
        return cls(float((len(time_s) - 1) / time_s[-1]), signals)


def compute_rows(
    array: StoredArray,
    sources: Sequence[RecordingSource],
    hashes: Mapping[str, str],
    reading: Reading,
    recipe: Recipe,
) -> Record:
    """Write a row of features for each source to `array`, from files with these hashes by path.

    The record has no paths: a note or an error names a file by its index in `list_paths()`.
    """
    read_content = functools.partial(_read_verified, hashes)
    required_signals = np.array([feature.required_signal for feature in recipe.features])

    @functools.cache
    def get_transform(
        calibration: str, side: str
    ) -> tuple["_ToothTransform", list[tuple[str, str]]]:
        with collect_notes() as notes:
            return _ToothTransform.from_calibration(calibration, side, read_content), list(notes)

    @functools.cache
    def mask_unavailable(*signals: str) -> Array:
        return ~np.isin(required_signals, signals)

    def compute_row(source: RecordingSource, row: Array) -> Record:
        transform, notes = get_transform(source.calibration, source.side)
        recording = read_recording(source.file, source.pose, reading, read_content)
        signals = transform.apply(source, recording, recipe.tare_s)
        with np.errstate(all="ignore"):
            row[:] = recipe.compute_features(signals)
        metadata = RecordingMetadata.from_recording(recording)
        if not (np.isfinite(row) | mask_unavailable(*metadata.signals)).all():
            raise InputError(source.file, "its features overflow: check its time stamps")
        if recording.has_position != recording.has_orientation:
            row[mask_unavailable(*metadata.signals)] = np.nan
        paths = source.list_paths()
        indexed_notes = [(paths.index(path), text) for path, text in [*notes, *recording.notes]]
        return {"metadata": metadata, "notes": indexed_notes}

    rows, results = np.zeros(array.shape, np.float32), []
    for source, row in zip(sources, rows, strict=True):
        try:
            results.append(compute_row(source, row))
        except InputError as error:
            results.append({"error": (source.list_paths().index(error.path), error.cause)})
    array.create()
    array.write((), rows)
    return {"recordings": results}


def read_tooth_signals(source: RecordingSource, reading: Reading, tare_s: float) -> Signals:
    """Return one recording in the tooth's frame, as its features see it."""
    transform = _ToothTransform.from_calibration(source.calibration, source.side, read_bytes)
    return transform.apply(source, read_recording(source.file, source.pose, reading), tare_s)


def _read_verified(hashes: Mapping[str, str], path: str) -> bytes:
    try:
        content = read_bytes(path)
    except InputError as error:
        # An `InputError` would be stored, but this says nothing about the hashed content.
        raise VoxmillError(str(error)) from None
    require_hash(path, content, hashes[path])
    return content


class _ToothTransform(NamedTuple):
    wrench: Array
    movement: Array
    pose_offset_m: Array

    @classmethod
    def from_calibration(
        cls, calibration: str, side: str, read_content: Callable[[str], bytes]
    ) -> Self:
        sensor, tracker = (
            read_calibration(calibration, read_content) if calibration else UNCALIBRATED
        )
        mirror = frame.MIRROR if side == "left" else np.eye(3)
        return cls(
            frame.build_wrench_matrix(mirror @ sensor.rotation, sensor.offset_m),
            frame.build_movement_matrix(mirror @ tracker.rotation),
            tracker.offset_m,
        )

    def apply(self, source: RecordingSource, recording: Recording, tare_s: float) -> Signals:
        time_s, wrench = recording.wrench
        if tare_s >= time_s[-1]:
            raise InputError(source.file, f"lasts {time_s[-1]:.3g} s, no longer than --tare-s")
        wrench = self.wrench @ (frame.subtract_tare(time_s, wrench, tare_s) if tare_s else wrench)
        if recording.pose is None:
            return Signals(time_s, wrench)
        movement = self.movement @ frame.compute_movement(recording.pose.values, self.pose_offset_m)
        return Signals.from_wrench_and_movement(time_s, wrench, recording.pose.time_s, movement)
