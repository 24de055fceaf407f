"""Trains the HMMs that HMM sets need. Each HMM is cached in the store, and so is trained once."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from voxmill.errors import VoxmillError
from voxmill.jobs.audio.config import Recipe
from voxmill.jobs.audio.dataset import Example
from voxmill.jobs.plan import Planner, Steps, Task
from voxmill.kernels.arrays import Array
from voxmill.kernels.audio.brushing import ClassGroup, HmmSet
from voxmill.kernels.audio.corpus_statistics import (
    CorpusStatistics,
    compute_corpus_statistics,
    find_loud_span,
    standardise_frames,
)
from voxmill.kernels.audio.hmm import Hmm
from voxmill.kernels.audio.hmm_bank import HmmBank
from voxmill.kernels.audio.training import Recogniser, train_hmm
from voxmill.storage.store import Stage, Store, digest

MODELS = Stage("audio-models", 1)
# Whatever changes an HMM changes the models, so their version serves for both.
HMMS = Stage("audio-hmms", 1, (MODELS,))

# A task reads the features once for all its HMMs, and holds the training segments of each.
_MAX_HMMS_PER_TASK = 8
_FIT_TASK_BYTES = 130_000_000

type _Hmms = dict[ClassGroup, Hmm]


@dataclass(frozen=True)
class Corpus:
    """Training examples, with the bank of HMMs that have been trained on them."""

    key: str
    examples: Sequence[Example]
    recipe: Recipe
    statistics: CorpusStatistics
    bank: HmmBank


class CorpusHandle(NamedTuple):
    """What the client knows of a `Corpus`, which itself stays on the workers."""

    task: Task[Corpus]
    classes: ClassGroup
    trained_groups: frozenset[ClassGroup] = frozenset()


def get_hmm_parameters(recipe: Recipe) -> list[object]:
    """Return the parts of `recipe` that HMM training depends on, for cache keys."""
    default = Recogniser()
    decoding = {name: getattr(default, name) for name in ("switch_penalty", "adaptation_passes")}
    return [recipe.mfcc, replace(recipe.recogniser, **decoding)]


def create_corpus(examples: Sequence[Example], recipe: Recipe) -> CorpusHandle:
    """Return the handle of a corpus without HMMs, which the first `train_hmms` computes."""
    labels = {label for example in examples for label in example.audible_track.labels.tolist()}
    if not labels:
        raise VoxmillError("the training recordings contain only digital silence")
    classes = tuple(sorted(labels))
    return CorpusHandle(Task("audio stats", _build_corpus, examples, recipe, classes), classes)


def train_hmms(
    planner: Planner, corpus: CorpusHandle, sets: Iterable[HmmSet]
) -> Steps[CorpusHandle]:
    """Return a corpus whose bank has the HMMs of `sets` too."""
    required = {
        tuple(name for name in group if name in corpus.classes)
        for hmm_set in sets
        for group in hmm_set.models
    }
    groups = sorted(required - corpus.trained_groups - {()})
    if not groups:
        return corpus
    task_count = max(planner.capacity.thread_count, math.ceil(len(groups) / _MAX_HMMS_PER_TASK))
    batches = [groups[start::task_count] for start in range(min(task_count, len(groups)))]
    tasks = [
        Task(
            "audio fit HMMs",
            _get_or_train_hmms,
            planner.store,
            corpus.task,
            batch,
            memory_bytes=_FIT_TASK_BYTES,
        )
        for batch in batches
    ]
    task = yield from planner.persist(Task("audio merge", _add_hmms, corpus.task, tasks))
    return CorpusHandle(task, corpus.classes, corpus.trained_groups.union(groups))


def _build_corpus(examples: Sequence[Example], recipe: Recipe, classes: ClassGroup) -> Corpus:
    statistics = compute_corpus_statistics(
        [example.user for example in examples],
        [example.audible_track for example in examples],
        (example.recording.read_features().get_audible_frames() for example in examples),
        recipe.mfcc,
        recipe.recogniser,
    )
    bank = HmmBank(
        recipe.recogniser, classes, statistics.centre, statistics.scale, statistics.typical_s
    )
    key = digest([example.get_hmm_inputs() for example in examples], get_hmm_parameters(recipe))
    return Corpus(key, examples, recipe, statistics, bank)


def _add_hmms(corpus: Corpus, batches: Sequence[_Hmms]) -> Corpus:
    hmms = {group: hmm for batch in (corpus.bank.hmms, *batches) for group, hmm in batch.items()}
    return replace(corpus, bank=replace(corpus.bank, hmms=hmms))


def _get_or_train_hmms(store: Store, corpus: Corpus, groups: Sequence[ClassGroup]) -> _Hmms:
    entries = {group: store.get_entry(HMMS, corpus.key, group) for group in groups}
    hmms = {
        group: Hmm(**{name: np.array(values) for name, values in record.items()})
        for group, entry in entries.items()
        if (record := entry.read_record())
    }
    statistics = corpus.statistics
    segments = _read_segments(corpus, [group for group in groups if group not in hmms])
    for group in list(segments):
        is_event = statistics.events.issuperset(group)
        hmm = train_hmm(segments.pop(group), is_event, corpus.recipe.recogniser)
        if is_event and statistics.silence:
            hmm = statistics.silence.wrap_hmm(hmm)
        entries[group].write_record({field.name: getattr(hmm, field.name) for field in fields(hmm)})
        hmms[group] = hmm
    return hmms


def _read_segments(corpus: Corpus, groups: Sequence[ClassGroup]) -> dict[ClassGroup, list[Array]]:
    """Return each group's standardised training segments, reading each recording at most once."""
    statistics = corpus.statistics
    spans_by_example: list[list[tuple[ClassGroup, slice]]] = [[] for _ in corpus.examples]
    for group in groups:
        for index, span in _select_spans(corpus, group):
            spans_by_example[index].append((group, span))

    segments: dict[ClassGroup, list[Array]] = {group: [] for group in groups}
    for example, spans in zip(corpus.examples, spans_by_example, strict=True):
        frames = example.recording.read_features().get_audible_frames() if spans else np.empty(0)
        centre = statistics.user_centres[example.user]
        for group, span in spans:
            segment = frames[span]
            if statistics.silence and statistics.events.issuperset(group):
                segment = segment[find_loud_span(segment, corpus.recipe.mfcc)]
            segments[group].append(standardise_frames(segment, centre, statistics.scale))
    return segments


def _select_spans(corpus: Corpus, group: ClassGroup) -> list[tuple[int, slice]]:
    """Return the example index and frames of each segment, subsampled evenly to `max_minutes`."""
    spans = [
        (index, span)
        for index, example in enumerate(corpus.examples)
        for span in example.audible_track.split_segments(group)
    ]
    minutes = sum(span.stop - span.start for _, span in spans) * corpus.recipe.mfcc.hop_s / 60
    count = math.ceil(len(spans) * min(1, corpus.recipe.recogniser.max_minutes / minutes))
    return [spans[step * len(spans) // count] for step in range(count)]
