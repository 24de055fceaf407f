"""Trains models: the class HMMs, then each score's tailored HMM sets, then its regression.

Recipes that differ only in scoring are trained together, and decode each recording once.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from voxmill.errors import VoxmillError
from voxmill.jobs.audio.config import Recipe
from voxmill.jobs.audio.dataset import AudioDataset, Example
from voxmill.jobs.audio.features import StoredRecording
from voxmill.jobs.audio.hmms import MODELS, Corpus, CorpusHandle, create_corpus, train_hmms
from voxmill.jobs.audio.inference import map_users
from voxmill.jobs.audio.model import (
    PROPOSED,
    AudioModel,
    Estimator,
    count_variables,
    get_named_sets,
)
from voxmill.jobs.audio.regression import (
    Sets,
    Tables,
    plan_estimators,
    split_users,
    tailor_sets,
)
from voxmill.jobs.failures import map_cases
from voxmill.jobs.folds import Fold
from voxmill.jobs.models import StoredModel, get_or_train_models
from voxmill.jobs.plan import Deferred, Lazy, Planner, Steps
from voxmill.kernels.arrays import Array
from voxmill.kernels.audio.brushing import HmmSet, Scoring, compute_variables
from voxmill.kernels.audio.hmm_bank import Adaptation
from voxmill.kernels.audio.tracks import NONE


class _AdaptedRecording(NamedTuple):
    recording: StoredRecording
    adaptation: Adaptation

    @property
    def name(self) -> str:
        return self.recording.name


class _Decoder(NamedTuple):
    """HMMs, and the training recordings that they decode as if their users were new."""

    corpus: CorpusHandle
    recordings: Sequence[_AdaptedRecording]


def fit_models(
    planner: Planner,
    dataset: AudioDataset,
    recipes: Sequence[Recipe],
    indices: Sequence[int],
    methods: Sequence[str] = (PROPOSED,),
) -> Steps[list[StoredModel[AudioModel]]]:
    """Train a model of each recipe on the examples at `indices`, unless the store has it."""
    examples, recipes = dataset.select_examples(indices), list(map(dataset.resolve_recipe, recipes))
    inputs = [example.get_model_inputs() for example in examples]
    entries = [
        planner.get_entry(MODELS, inputs, recipe, dataset.is_brushing, methods)
        for recipe in recipes
    ]

    def train_missing(
        planner: Planner, missing: Sequence[int]
    ) -> Steps[list[Deferred[AudioModel]]]:
        by_decoding: dict[object, list[Recipe]] = {}
        for recipe in (recipes[index] for index in missing):
            key = recipe.recogniser, recipe.scoring.inner_folds
            by_decoding.setdefault(key, []).append(recipe)
        models: dict[Recipe, Deferred[AudioModel]] = {}
        # In sequence, so that each group finds the HMMs of the earlier ones in the store.
        for group in by_decoding.values():
            models |= yield from _train_group(
                planner, examples, group, dataset.is_brushing, methods
            )
        return [models[recipes[index]] for index in missing]

    return (yield from get_or_train_models(planner, entries, AudioModel, train_missing))


def _train_group(
    planner: Planner,
    examples: Sequence[Example],
    recipes: Sequence[Recipe],
    is_brushing: bool,
    methods: Sequence[str],
) -> Steps[dict[Recipe, Deferred[AudioModel]]]:
    """Train recipes that have the same recogniser and inner folds, up to their regressions."""
    corpus = create_corpus(examples, recipes[0])
    if corpus.classes == (NONE,):
        raise VoxmillError("the training recordings have no labelled frames")
    basic_sets = {
        recipe: tuple(get_named_sets(recipe, is_brushing, corpus.classes).values())
        for recipe in recipes
    }
    estimators: Mapping[Recipe, Sequence[Deferred[list[Estimator]]]] = {}
    if any(example.scores for example in examples):
        corpus, estimators = yield from _train_scoring(
            planner, examples, corpus, basic_sets, methods
        )
    else:
        corpus = yield from train_hmms(planner, corpus, itertools.chain(*basic_sets.values()))
    return {
        recipe: Lazy(
            _assemble_model, corpus.task, recipe, is_brushing, sets, estimators.get(recipe, [])
        )
        for recipe, sets in basic_sets.items()
    }


def _train_scoring(
    planner: Planner,
    examples: Sequence[Example],
    corpus: CorpusHandle,
    basic_sets: Mapping[Recipe, Sets],
    methods: Sequence[str],
) -> Steps[tuple[CorpusHandle, dict[Recipe, list[Deferred[list[Estimator]]]]]]:
    """Decode the examples with the basic sets, tailor those, and decode with the tailored sets."""
    recipes, sets = list(basic_sets), list(dict.fromkeys(itertools.chain(*basic_sets.values())))
    scorings: dict[str, Scoring] = {recipe.scoring.variance: recipe.scoring for recipe in recipes}
    indices = list(range(len(examples)))
    inner_folds = split_users([item.user for item in examples], recipes[0].scoring.inner_folds)
    # The first decoder has the model's HMMs. It decodes the examples unless inner folds do.
    folds = [Fold(indices, [] if inner_folds else indices), *inner_folds]

    def create_decoder(fold: Fold) -> Steps[_Decoder]:
        train_examples = [examples[index] for index in fold.train]
        handle = corpus if fold is folds[0] else create_corpus(train_examples, recipes[0])
        handle = yield from train_hmms(planner, handle, sets)
        recordings = [examples[index].recording for index in fold.test]
        adapt = partial(_adapt_to_user, cast(Corpus, handle.task))
        return _Decoder(handle, (yield from map_users(planner, "audio adapt", adapt, recordings)))

    decoders = yield from planner.fork("HMM banks", folds, create_decoder)
    decoders, tables = yield from _decode_examples(planner, decoders, examples, sets, scorings)
    tailored_sets = yield from tailor_sets(planner, examples, basic_sets, tables)
    new_sets = {
        hmm_set
        for by_score in tailored_sets.values()
        for hmm_set in itertools.chain(*by_score.values())
    }
    if sets := sorted(new_sets.difference(sets)):
        decoders, new_tables = yield from _decode_examples(
            planner, decoders, examples, sets, scorings
        )
        tables = {variance: {**tables[variance], **new_tables[variance]} for variance in tables}
    return decoders[0].corpus, {
        recipe: plan_estimators(
            planner,
            examples,
            recipe.scoring,
            methods,
            basic_sets[recipe],
            tailored_sets[recipe],
            tables[recipe.scoring.variance],
        )
        for recipe in recipes
    }


def _decode_examples(
    planner: Planner,
    decoders: Sequence[_Decoder],
    examples: Sequence[Example],
    sets: Sequence[HmmSet],
    scorings: Mapping[str, Scoring],
) -> Steps[tuple[list[_Decoder], dict[str, Tables]]]:
    """Return the decoders with the HMMs of `sets`, and the tables for each kind of variance."""
    rows: dict[str, Array] = {}

    def decode_recordings(decoder: _Decoder) -> Steps[_Decoder]:
        corpus = yield from train_hmms(planner, decoder.corpus, sets)
        decode = partial(_decode_recording, cast(Corpus, corpus.task), sets, [*scorings.values()])
        results = yield from map_cases(planner, "audio decode", decode, decoder.recordings, "all")
        rows.update(zip((item.name for item in decoder.recordings), results, strict=True))
        return decoder._replace(corpus=corpus)

    extended = yield from planner.fork("HMM banks", decoders, decode_recordings)
    variables = np.stack([rows[example.name] for example in examples], axis=1)
    offsets = np.cumsum([count_variables([hmm_set]) for hmm_set in sets[:-1]], dtype=int)
    return extended, {
        variance: dict(zip(sets, np.hsplit(table, offsets), strict=True))
        for variance, table in zip(scorings, variables, strict=True)
    }


def _adapt_to_user(
    corpus: Corpus, recordings: Sequence[StoredRecording]
) -> list[_AdaptedRecording]:
    frames = [recording.read_features().get_audible_frames() for recording in recordings]
    adaptation = corpus.bank.adapt(frames)
    return [_AdaptedRecording(recording, adaptation) for recording in recordings]


def _decode_recording(
    corpus: Corpus, sets: Sequence[HmmSet], scorings: Iterable[Scoring], case: _AdaptedRecording
) -> Array:
    """Return, for each scoring, one row with the regression variables of all sets."""
    frames, mfcc = case.recording.read_features().get_audible_frames(), corpus.recipe.mfcc
    tracks = corpus.bank.decode(frames, case.adaptation, sets)
    decibels = mfcc.compute_decibels(frames)
    rows = [
        [
            compute_variables(tracks[hmm_set], decibels, mfcc.hop_s, hmm_set.classes, scoring)
            for hmm_set in sets
        ]
        for scoring in scorings
    ]
    return np.block(rows)


def _assemble_model(
    corpus: Corpus,
    recipe: Recipe,
    is_brushing: bool,
    basic_sets: Sets,
    batches: Sequence[Sequence[Estimator]],
) -> AudioModel:
    """The corpus may also have HMMs that only other recipes need."""
    estimators, bank = list(itertools.chain(*batches)), corpus.bank
    sets = set(basic_sets).union(*(estimator.sets for estimator in estimators))
    groups = sorted({group for hmm_set in sets for group in bank.get_model_groups(hmm_set)})
    bank = replace(bank, hmms={group: bank.hmms[group] for group in groups})
    return AudioModel(recipe, is_brushing, _find_silence_class(corpus.examples), bank, estimators)


def _find_silence_class(examples: Sequence[Example]) -> str:
    """Return `none`, unless one class has most of the digital silence and consists mostly of it."""
    silent_counts = sum((example.silent_frame_counts for example in examples), Counter[str]())
    for label, silent_count in silent_counts.most_common(1):
        frame_count = sum(example.track.get_frame_mask([label]).sum() for example in examples)
        if 2 * silent_count > max(silent_counts.total(), frame_count):
            return label
    return NONE
