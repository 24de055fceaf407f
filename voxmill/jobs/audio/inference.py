"""Applies a model to recordings. Those of one user are processed together, for adaptation."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from voxmill.errors import CrashError
from voxmill.jobs.audio.features import FrameFeatures, StoredRecording
from voxmill.jobs.audio.model import AVG, SHMM_100, AudioModel, Estimator, get_named_sets
from voxmill.jobs.failures import Named, map_cases
from voxmill.jobs.models import StoredModel
from voxmill.jobs.plan import Planner, Steps
from voxmill.kernels.audio.brushing import compute_variables
from voxmill.kernels.audio.hmm_bank import Adaptation
from voxmill.kernels.audio.tracks import NONE, Track
from voxmill.storage.store import Record, Stage

RECOGNITIONS = Stage("audio-recognitions", 1)


@dataclass(frozen=True)
class Recognition:
    """A model's output for one recording."""

    recording: StoredRecording
    tracks: dict[str, Track]
    """By the name of the HMM set, the finest first."""
    scores: dict[str, dict[str, float]]
    """By method and score."""

    @property
    def name(self) -> str:
        return self.recording.name

    @property
    def finest_track(self) -> Track:
        return next(iter(self.tracks.values()))


class _UserCase(Named, Protocol):
    @property
    def user(self) -> str: ...


class _User[Case](NamedTuple):
    name: str
    """That of the first case."""
    cases: list[Case]


def map_users[Case: _UserCase, T](
    planner: Planner,
    task_name: str,
    function: Callable[[Sequence[Case]], Sequence[T]],
    cases: Sequence[Case],
) -> Steps[list[T]]:
    """Call `function` on each user's cases, and return its result for each case, in order.

    A case without a user is processed alone. If a call fails, its cases are retried one by one, and
    the job is replanned without those that fail again.
    """

    def call_for_user(user: _User[Case]) -> dict[str, T]:
        return dict(zip((case.name for case in user.cases), function(user.cases), strict=True))

    users: dict[object, _User[Case]] = {}
    for case in cases:
        users.setdefault(case.user or (case.name,), _User(case.name, [])).cases.append(case)
    user_planner, items = planner.isolate(), list(users.values())
    results = yield from map_cases(user_planner, task_name, call_for_user, items, "none")
    if failed_users := [user for user in items if user.name in user_planner.failures]:
        singles = [_User(case.name, [case]) for user in failed_users for case in user.cases]
        yield from map_cases(planner, task_name, call_for_user, singles, "all")
        raise CrashError(user_planner.failures[failed_users[0].name])
    by_name = {name: value for result in results for name, value in result.items()}
    return [by_name[case.name] for case in cases]


def recognise_user(
    stored: StoredModel[AudioModel], recordings: Sequence[StoredRecording], adapt: bool = True
) -> list[Recognition]:
    """On a worker, recognise one user's recordings. Without `adapt`, no scores are estimated."""

    def build_record() -> Record:
        model, features = stored.load(), [recording.read_features() for recording in recordings]
        adaptation, estimators = None, []
        if adapt:
            adaptation = model.bank.adapt([item.get_audible_frames() for item in features])
            # SHMM-100 needs the true labels.
            estimators = [item for item in model.estimators if item.method != SHMM_100]
        return {
            "recordings": [
                _decode_recording(model, adaptation, estimators, item) for item in features
            ]
        }

    keys = [recording.entry.name for recording in recordings]
    entry = stored.entry.store.get_entry(RECOGNITIONS, stored.key, adapt, keys)
    records = entry.get_or_build(build_record)["recordings"]
    return [
        Recognition(
            recording,
            {name: Track(*map(np.array, track)) for name, track in record["tracks"].items()},
            record["scores"],
        )
        for recording, record in zip(recordings, records, strict=True)
    ]


def _decode_recording(
    model: AudioModel,
    adaptation: Adaptation | None,
    estimators: Sequence[Estimator],
    features: FrameFeatures,
) -> Record:
    named_sets = get_named_sets(model.recipe, model.is_brushing, model.bank.classes)
    sets = [*named_sets.values(), *(hmm_set for item in estimators for hmm_set in item.sets)]
    frames, mfcc, scoring = features.get_audible_frames(), model.recipe.mfcc, model.recipe.scoring
    tracks, decibels = model.bank.decode(frames, adaptation, sets), mfcc.compute_decibels(frames)
    variables = {
        hmm_set: compute_variables(track, decibels, mfcc.hop_s, hmm_set.classes, scoring)
        for hmm_set, track in tracks.items()
    }
    # Far from its training data, an RBF regression would return about the mean score.
    has_brushing = (tracks[sets[0]].labels != NONE).any()
    scores: dict[str, dict[str, float]] = defaultdict(dict)
    for estimator in estimators:
        applies = has_brushing or estimator.method == AVG
        scores[estimator.method][estimator.score] = estimator.predict(variables) if applies else 0.0
    named_tracks = {}
    for name, hmm_set in named_sets.items():
        track = tracks[hmm_set].restore_frames(features.silent, model.silence_class)
        named_tracks[name] = [array.tolist() for array in track.merge_adjacent(NONE)]
    return {"tracks": named_tracks, "scores": dict(scores)}
