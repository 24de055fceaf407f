"""Reads and validates labelled recordings."""

import difflib
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from voxmill.errors import InputError
from voxmill.jobs.audio.config import Recipe
from voxmill.jobs.audio.features import StoredRecording, store_features
from voxmill.jobs.failures import map_cases
from voxmill.jobs.plan import Planner, Steps
from voxmill.kernels.arrays import Array
from voxmill.kernels.audio.brushing import (
    CLASSES,
    MARKS,
    Scoring,
    build_finest_set,
    compute_scores,
    compute_variables,
)
from voxmill.kernels.audio.mfcc import Mfcc
from voxmill.kernels.audio.tracks import NONE, Track
from voxmill.storage.audio.audio_files import read_sample_rate
from voxmill.storage.audio.datasets import Recording
from voxmill.storage.audio.intervals import Interval
from voxmill.storage.audio.label_tracks import read_labels
from voxmill.storage.identifiers import compute_linked_groups
from voxmill.storage.store import digest

log = logging.getLogger("voxmill")

# Decoders disagree by this much on the duration of a compressed file.
_END_TOLERANCE_S = 0.15
_MIN_RATE_HZ = 8000


@dataclass(frozen=True)
class Example:
    """A recording with its true labels and scores."""

    recording: StoredRecording
    track: Track
    audible_track: Track
    """The track without the frames of digital silence."""
    silent_frame_counts: Counter[str]
    """By class."""
    scores: dict[str, float]
    true_variables: Array
    """The regression variables of HMM-7, computed from the true labels."""

    @property
    def name(self) -> str:
        return self.recording.name

    @property
    def user(self) -> str:
        return self.recording.user

    def get_hmm_inputs(self) -> list[object]:
        """Return everything that an HMM can learn from this example, for cache keys."""
        return [self.recording.entry.name, self.user, [array.tolist() for array in self.track]]

    def get_model_inputs(self) -> list[object]:
        """Likewise for a whole model."""
        return [*self.get_hmm_inputs(), self.scores]


@dataclass(frozen=True)
class AudioDataset:
    """Examples whose features were computed with `mfcc`, which has their common sample rate."""

    examples: Sequence[Example]
    mfcc: Mfcc
    is_brushing: bool

    @cached_property
    def names(self) -> list[str]:
        return [example.name for example in self.examples]

    @cached_property
    def groups(self) -> list[int]:
        """Equal for one user's recordings, and for users who share a copy of a recording."""
        users = [example.user for example in self.examples]
        contents = [example.recording.entry.name for example in self.examples]
        return compute_linked_groups(users, contents)

    @cached_property
    def key(self) -> str:
        return digest([example.get_model_inputs() for example in self.examples], self.is_brushing)

    def select_examples(self, indices: Sequence[int]) -> list[Example]:
        return [self.examples[index] for index in indices]

    def resolve_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with the data set's sample rate."""
        return replace(recipe, mfcc=self.mfcc)


class _Annotation[R: (Recording, StoredRecording)](NamedTuple):
    recording: R
    intervals: list[Interval]
    rate_hz: int

    @property
    def name(self) -> str:
        return self.recording.name


def load_dataset(
    planner: Planner, recordings: Sequence[Recording], recipe: Recipe
) -> Steps[AudioDataset]:
    """Read the labels and compute the features, dropping the recordings that fail."""
    cases = yield from map_cases(planner, "audio labels", _read_labels, recordings, is_query=True)
    is_brushing = _detect_brushing(recordings, cases)
    build_example = partial(_build_example, recipe.scoring, is_brushing)
    while True:
        mfcc, by_name = _limit_sample_rate(recipe, cases), {case.name: case for case in cases}
        sources = [case.recording for case in cases]
        stored = yield from store_features(planner, sources, mfcc)
        annotations = [_Annotation(item, *by_name[item.name][1:]) for item in stored]
        examples = yield from map_cases(
            planner, "audio align", build_example, annotations, is_query=True
        )
        cases = [by_name[example.name] for example in examples]
        # A recording that has just failed must not lower the sample rate of the others.
        if _limit_sample_rate(recipe, cases) == mfcc:
            break
    if mfcc != recipe.mfcc:
        name = min(cases, key=lambda case: case.rate_hz).name
        log.info("Resampling to %d Hz, because %s has the lowest sample rate.", mfcc.rate_hz, name)
    return AudioDataset(examples, mfcc, is_brushing)


def _detect_brushing(
    recordings: Sequence[Recording], cases: Sequence[_Annotation[Recording]]
) -> bool:
    """Return whether there are scores or mostly brushing labels, and log absent scores."""
    marks = {mark for recording in recordings for mark in recording.scores}
    if marks and (missing := [mark for mark in MARKS if mark not in marks]):
        log.warning("No recording has %s: scores that need them are omitted.", ", ".join(missing))
    labels = [_normalise_label(interval.label) for case in cases for interval in case.intervals]
    is_known = [label in CLASSES for label in labels if label != NONE]
    is_brushing = bool(marks) or 2 * sum(is_known) > len(is_known)
    if is_brushing and not marks:
        log.info("No recording has a score such as %s: only the classes are learnt.", MARKS[0])
    return is_brushing


def _limit_sample_rate(recipe: Recipe, cases: Sequence[_Annotation[Recording]]) -> Mfcc:
    rate_hz = max(min(case.rate_hz for case in cases), _MIN_RATE_HZ)
    if recipe.lower_rate and rate_hz < recipe.mfcc.rate_hz:
        return replace(recipe.mfcc, rate_hz=rate_hz)
    return recipe.mfcc


def _read_labels(recording: Recording) -> _Annotation[Recording]:
    if recording.error:
        raise recording.error
    assert recording.labels
    rate_hz = read_sample_rate(recording.path)
    intervals = read_labels(recording.labels, recording.tier, recording.path.name)
    return _Annotation(recording, intervals, rate_hz)


def _build_example(
    scoring: Scoring, is_brushing: bool, case: _Annotation[StoredRecording]
) -> Example:
    recording, mfcc = case.recording, case.recording.mfcc
    intervals = [_validate_interval(item, recording, is_brushing) for item in case.intervals]
    features = recording.read_features()
    track = recording.convert_to_track(intervals, len(features.frames))
    audible_track = track.drop_frames(features.silent)
    silent_counts = Counter(track.labels[track.get_segment_indices()[features.silent]].tolist())
    decibels = mfcc.compute_decibels(features.get_audible_frames())
    classes = build_finest_set(CLASSES).classes
    variables = compute_variables(audible_track, decibels, mfcc.hop_s, classes, scoring)
    scores = compute_scores(recording.source.scores)
    return Example(recording, track, audible_track, silent_counts, scores, variables)


def _validate_interval(
    interval: Interval, recording: StoredRecording, is_brushing: bool
) -> Interval:
    """Return `interval`, with the canonical spelling of a brushing class or of `none`."""
    label, path = _normalise_label(interval.label), recording.source.labels
    if interval.end_s > recording.duration_s + _END_TOLERANCE_S:
        raise InputError(
            path,
            f"row {interval.row}: ends at {interval.end_s:g} s, past the end of "
            f"{recording.source.path.name} at {recording.duration_s:.2f} s. Times in milliseconds "
            "need the header `start (ms)`, `end (ms)`, `label`",
        )
    if is_brushing and label not in CLASSES:
        matches = difflib.get_close_matches(label, CLASSES, 1)
        hint = f"did you mean {matches[0]}?" if matches else f"expected {', '.join(CLASSES)}"
        raise InputError(
            path, f"row {interval.row}: {interval.label!r} is not a brushing class; {hint}"
        )
    return interval._replace(label=label) if is_brushing or label == NONE else interval


def _normalise_label(label: str) -> str:
    return re.sub(r"[\s_-]+", "_", label.casefold())
