"""The MFCC features of each recording, which are cached in the store by the file's content."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from voxmill.errors import DamagedResultError, InputError
from voxmill.jobs.failures import drop_failures, map_cases
from voxmill.jobs.pipeline import TablePart
from voxmill.jobs.plan import Lazy, Planner, Steps, read_record
from voxmill.kernels.arrays import Array
from voxmill.kernels.audio.mfcc import FULL_SCALE, Mfcc, compute_mfcc
from voxmill.kernels.audio.tracks import NONE, Track
from voxmill.storage.audio.audio_files import open_audio
from voxmill.storage.audio.datasets import Recording
from voxmill.storage.audio.intervals import Interval
from voxmill.storage.filesystem import translate_read_errors
from voxmill.storage.hashed_files import InputChangedError
from voxmill.storage.notes import add_note, collect_notes
from voxmill.storage.store import Entry, Record, Stage, Store

_FEATURES = Stage("audio-features", 3)
_FILE_NAME = "features.npz"
_ROWS_PER_CHUNK = 1 << 14
_MIN_ROWS_PER_PART = 1 << 15
# Fitted to `python -m benchmarks.projection`.
_MEMORY_PER_FILE_BYTE, _STORE_PER_FILE_BYTE, _TABLE_PER_FILE_BYTE = 4, 0.3, 0.6


class FrameFeatures(NamedTuple):
    """The features (frames, columns) of a recording, and a mask of its digitally silent frames."""

    frames: Array
    silent: Array

    def get_audible_frames(self) -> Array:
        """Return the frames without digital silence, which is excluded from all models."""
        return np.asarray(self.frames[~self.silent]) if self.silent.any() else self.frames


@dataclass(frozen=True)
class StoredRecording:
    """A recording whose features are in `entry`."""

    source: Recording
    mfcc: Mfcc
    entry: Entry
    duration_s: float
    file_rate_hz: int

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def user(self) -> str:
        return self.source.user

    def read_features(self) -> FrameFeatures:
        """On a worker, read the features. A damaged entry is invalidated."""
        try:
            content = self.entry.store.read_bytes(f"{self.entry.name}/{_FILE_NAME}")
            with np.lib.npyio.NpzFile(io.BytesIO(content)) as arrays:
                return FrameFeatures(**arrays)
        except (FileNotFoundError, zipfile.BadZipFile, ValueError, TypeError, EOFError) as error:
            self.entry.invalidate()
            raise DamagedResultError(f"{self.name}: stored features are damaged: {error}") from None

    def convert_to_track(self, intervals: Sequence[Interval], frame_count: int) -> Track:
        """Give each frame the label at its centre, and `none` between the intervals."""
        edges_s = np.maximum.accumulate([time for interval in intervals for time in interval[:2]])
        labels = [label for interval in intervals for label in (NONE, interval.label)]
        centres_s = self.mfcc.compute_centres_s(np.arange(frame_count))
        indices = np.searchsorted(edges_s, centres_s, "right")
        return Track.from_segment_indices(indices, np.array([*labels, NONE])).merge_adjacent(NONE)

    def convert_to_intervals(self, track: Track) -> list[Interval]:
        """Return intervals that cover the recording from its first sample to its last."""
        inner_edges_s = self.mfcc.compute_centres_s(track.bounds[1:-1] - 0.5).tolist()
        edges_s = [0.0, *inner_edges_s, self.duration_s]
        return list(map(Interval, edges_s, edges_s[1:], track.labels.tolist()))


class _CacheMiss(NamedTuple):
    source: Recording
    content_hash: str
    size_bytes: int

    @property
    def name(self) -> str:
        return self.source.name


def store_features(
    planner: Planner, recordings: Sequence[Recording], mfcc: Mfcc, writes_table: bool = False
) -> Steps[list[StoredRecording]]:
    """Compute the features that the store lacks, and return the recordings that succeed.

    `writes_table` adds the feature table to a dry run's estimate of disk space.
    """
    look_up = partial(_look_up_features, planner.store, mfcc)
    lookups = yield from map_cases(planner, "audio hash", look_up, recordings, is_query=True)
    stored = {item.name: item for item in lookups if isinstance(item, StoredRecording)}
    if misses := [item for item in lookups if isinstance(item, _CacheMiss)]:
        sizes = [miss.size_bytes for miss in misses]
        disk_bytes = (_STORE_PER_FILE_BYTE + _TABLE_PER_FILE_BYTE * writes_table) * sum(sizes)
        computed = yield from map_cases(
            planner,
            "audio MFCC",
            partial(_build_features, planner.store, mfcc),
            misses,
            "none",
            memory_bytes=_MEMORY_PER_FILE_BYTE * max(sizes),
            disk_bytes=int(disk_bytes / len(planner.split_into_batches(misses))),
        )
        stored |= {recording.name: recording for recording in computed}
    return drop_failures(planner, [stored[item.name] for item in lookups if item.name in stored])


def split_feature_table(recordings: Sequence[StoredRecording]) -> list[TablePart]:
    """Return a row for each frame, in parts of whole recordings that are each worth a task."""
    batches: list[list[StoredRecording]] = []
    row_count = float("inf")
    for recording in recordings:
        if row_count >= _MIN_ROWS_PER_PART:
            batches.append([])
            row_count = 0
        batches[-1].append(recording)
        row_count += recording.duration_s / recording.mfcc.hop_s
    return [Lazy(_read_table_chunks, batch) for batch in batches]


def _read_table_chunks(recordings: Sequence[StoredRecording]) -> Iterator[dict[str, Any]]:
    for recording in recordings:
        frames = recording.read_features().frames
        for start in range(0, len(frames), _ROWS_PER_CHUNK):
            columns = np.ascontiguousarray(frames[start : start + _ROWS_PER_CHUNK].T)
            indices = start + np.arange(columns.shape[1])
            yield {
                "case": np.full(len(indices), recording.name),
                "time_s": recording.mfcc.compute_centres_s(indices),
                **dict(zip(recording.mfcc.names(), columns, strict=True)),
            }


def _look_up_features(store: Store, mfcc: Mfcc, source: Recording) -> StoredRecording | _CacheMiss:
    if source.error:
        raise source.error
    content_hash = _hash_recording(store, source)
    entry = store.get_entry(_FEATURES, content_hash, mfcc)
    if record := read_record(entry):
        return _open_record(source, mfcc, entry, record)
    with translate_read_errors(source.path):
        return _CacheMiss(source, content_hash, source.path.stat().st_size)


def _build_features(store: Store, mfcc: Mfcc, miss: _CacheMiss) -> StoredRecording:
    """A file that was replaced since the lookup is hashed and read once more."""
    try:
        return load_features(store, mfcc, miss.source, miss.content_hash)
    except InputChangedError:
        return load_features(store, mfcc, miss.source, _hash_recording(store, miss.source))


def _hash_recording(store: Store, source: Recording) -> str:
    with translate_read_errors(source.path):
        return store.hash_files([source.path])


def load_features(
    store: Store, mfcc: Mfcc, source: Recording, content_hash: str
) -> StoredRecording:
    """On a worker, compute and store the features of one recording, unless the store has them."""
    entry = store.get_entry(_FEATURES, content_hash, mfcc)
    record = entry.get_or_build(partial(_extract_features, entry, source, content_hash, mfcc))
    return _open_record(source, mfcc, entry, record)


def _open_record(source: Recording, mfcc: Mfcc, entry: Entry, record: Record) -> StoredRecording:
    for text in record["notes"]:
        add_note(source.path, text)
    return StoredRecording(source, mfcc, entry, record["seconds"], record["rate_hz"])


def _extract_features(entry: Entry, source: Recording, content_hash: str, mfcc: Mfcc) -> Record:
    sample_counts = []

    def scale_chunk(chunk: Array) -> Array:
        sample_counts.append(len(chunk))
        return chunk * FULL_SCALE

    with collect_notes() as notes, open_audio(source.path, content_hash) as reader:
        rate_hz = reader.rate_hz
        frames, silent = compute_mfcc(map(scale_chunk, reader.decode(mfcc.rate_hz)), mfcc)
    duration_s = sum(sample_counts) / mfcc.rate_hz
    if not len(frames):
        raise InputError(
            source.path,
            f"duration {duration_s:.3g} s is shorter than window_ms = {mfcc.window_ms:g}",
        )
    archive = io.BytesIO()
    np.savez(archive, frames=frames, silent=silent)
    entry.store.write_bytes(f"{entry.name}/{_FILE_NAME}", archive.getvalue())
    return {"seconds": duration_s, "rate_hz": rate_hz, "notes": [note.text for note in notes]}
