"""The fast HMM code against stock hmmlearn, and on data that makes the stock class collapse."""

from dataclasses import replace

import numpy as np
import pytest
from hmmlearn import _hmmc
from hmmlearn.hmm import GMMHMM
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag

from voxmill.kernels.audio.adaptation import (
    apply_transform,
    create_identity_transform,
    fit_means,
    fit_transform,
)
from voxmill.kernels.audio.corpus_statistics import SilenceModel
from voxmill.kernels.audio.decoding import DecodingGraph, decode_frames
from voxmill.kernels.audio.gmmhmm import PRIORS, FastGMMHMM
from voxmill.kernels.audio.hmm import Hmm
from voxmill.kernels.audio.tracks import Track
from voxmill.kernels.audio.training import Recogniser, train_hmm

FEATURE_COUNT = 6
FITTED_ATTRIBUTES = ["startprob_", "transmat_", "weights_", "means_", "covars_"]
seeds = st.integers(0, 10_000)


def draw_hmm(rng, states=3, mixtures=2, event=False, spread=1.0):
    transitions = rng.random((states, states)) + np.eye(states)
    transitions = np.triu(transitions) if event else transitions
    return Hmm(
        rng.dirichlet(np.ones(states)),
        transitions / transitions.sum(axis=1, keepdims=True),
        rng.uniform(0.01, 0.2, states),
        rng.dirichlet(np.full(mixtures, 5), states),
        rng.normal(0, spread, (states, mixtures, FEATURE_COUNT)),
        rng.uniform(0.3, 1.5, (states, mixtures, FEATURE_COUNT)),
    )


def build_reference(hmm, **options):
    model, fast = GMMHMM(*hmm.weights.shape, init_params="", **options), FastGMMHMM.of(hmm)
    for name in FITTED_ATTRIBUTES:
        setattr(model, name, getattr(fast, name).copy())
    model.n_features = FEATURE_COUNT
    return model


def sample_frames(rng, hmms, segments, length=20):
    """Frames drawn by hmmlearn from one class after another, and each frame's class."""
    labels = rng.integers(len(hmms), size=segments)
    state = np.random.RandomState(rng.integers(1000))
    frames = [build_reference(hmms[label]).sample(length, state)[0] for label in labels]
    return np.concatenate(frames).astype(np.float32), np.repeat(labels, length)


@given(seeds, st.integers(1, 5), st.integers(1, 4), st.booleans())
def test_likelihoods_and_posteriors_are_hmmlearns(seed, states, mixtures, event):
    rng = np.random.default_rng(seed)
    hmm = draw_hmm(rng, states, mixtures, event)
    frames, lengths = rng.normal(size=(60, FEATURE_COUNT)), [1, 40, 19]
    actual, reference = (
        m.score_samples(frames, lengths) for m in (FastGMMHMM.of(hmm), build_reference(hmm))
    )
    assert actual[0] == pytest.approx(reference[0], rel=1e-6)
    np.testing.assert_allclose(actual[1], reference[1], atol=1e-4)


@pytest.mark.parametrize(
    ("event", "priors", "offset"), [(False, {}, 0), (True, PRIORS, 0), (False, {}, 500)]
)
def test_updates_are_hmmlearns(event, priors, offset):
    rng = np.random.default_rng(1)
    hmm = draw_hmm(rng, event=event)
    frames = sample_frames(rng, [hmm], 100, 25)[0].astype(float) + offset
    hmm, lengths = replace(hmm, means=hmm.means + offset + 0.3), [1, 24, *[25] * 99]
    options = {"n_iter": 4, "tol": -np.inf, **priors}
    actual = FastGMMHMM.of(hmm, **options).fit(frames, lengths)
    reference = build_reference(hmm, **options).fit(frames, lengths)
    assert isinstance(actual, GMMHMM)
    np.testing.assert_allclose(actual.monitor_.history, reference.monitor_.history, rtol=1e-6)
    for name in FITTED_ATTRIBUTES:
        np.testing.assert_allclose(
            getattr(actual, name), getattr(reference, name), rtol=0, atol=1e-4
        )


def test_the_subclass_also_fits_from_hmmlearns_own_start():
    frames = np.random.default_rng(2).normal(size=(400, FEATURE_COUNT)) + np.repeat(
        [[0], [3]], 200, 0
    )
    actual, reference = (kind(2, 2, random_state=0).fit(frames) for kind in (FastGMMHMM, GMMHMM))
    assert actual.score(frames) == pytest.approx(reference.score(frames), rel=1e-5)


@given(seeds, st.floats(0, 10), st.sampled_from([1, 70, 2100]))
def test_graph_decoding_matches_hmmlearn_on_the_joint_model(seed, penalty, count):
    rng = np.random.default_rng(seed)
    hmms = [draw_hmm(rng, states, event=states == 4) for states in (1, 4, 2)]
    frames = rng.normal(0, 1.5, (count, FEATURE_COUNT)).astype(np.float32)
    entries = np.concatenate([hmm.start for hmm in hmms]) * np.exp(-penalty)
    exits = np.concatenate([hmm.exits for hmm in hmms])
    within = block_diag(*(hmm.transitions * (1 - hmm.exits)[:, None] for hmm in hmms))
    logs = np.hstack([build_reference(hmm)._compute_log_likelihood(frames) for hmm in hmms])
    logs[-1] += np.log(exits)
    expected, states = _hmmc.viterbi(entries, np.maximum(within, np.outer(exits, entries)), logs)

    [(track, log_likelihood)] = decode_frames(frames, [DecodingGraph(hmms, [penalty] * 3)])
    assert log_likelihood == pytest.approx(expected, rel=1e-6)
    assert (
        track.labels[track.get_segment_indices()] == np.repeat([0, 1, 2], [1, 4, 2])[states]
    ).all()


@pytest.mark.parametrize("event", [False, True])
@pytest.mark.parametrize("kind", ["silence", "half silence", "one frame", "outlier"])
def test_training_on_degenerate_data_is_valid_and_deterministic(kind, event):
    noise = np.random.default_rng(3).normal(size=(40, 30, FEATURE_COUNT)).astype(np.float32)
    segments = {
        "silence": list(np.full_like(noise, -5)),
        "half silence": [*noise, *np.full_like(noise, -5)],
        "one frame": [noise[0, :1]],
        "outlier": [*noise, np.full((2, FEATURE_COUNT), 300, np.float32)],
    }[kind]
    hmm, again = (train_hmm(segments, event, Recogniser()) for _ in range(2))
    hmm.validate(FEATURE_COUNT)
    assert hmm.variances.min() >= Recogniser().variance_floor - 1e-9
    assert np.isfinite(decode_frames(noise[0], [DecodingGraph([hmm], [0])])[0].log_likelihood)
    np.testing.assert_array_equal(hmm.means, again.means)


def test_silence_around_an_event_is_decoded_as_part_of_it():
    rng = np.random.default_rng(4)
    hmms = [draw_hmm(rng, event=True, spread=3) for _ in range(2)]
    silence = SilenceModel(
        np.full(FEATURE_COUNT, -9.0), np.ones(FEATURE_COUNT), np.array([0.01, 0.5]), np.full(2, 0.9)
    )
    wrapped = [silence.wrap_hmm(hmm) for hmm in hmms]
    wrapped[0].validate(FEATURE_COUNT)
    events = [sample_frames(rng, [hmm], 1)[0] for hmm in hmms]
    frames = np.concatenate([events[1], np.full((30, FEATURE_COUNT), -9, np.float32), events[0]])
    track = decode_frames(frames, [DecodingGraph(wrapped, [20, 20])])[0].track
    assert (track.bounds.tolist(), track.labels.tolist()) == ([0, 50, 70], [1, 0])


def test_adaptation_undoes_a_distortion_without_labels():
    rng = np.random.default_rng(5)
    hmms = [draw_hmm(rng, spread=1.5) for _ in range(4)]
    clean = sample_frames(rng, hmms, 200)[0]
    distorted = (
        apply_transform(
            clean, create_identity_transform(FEATURE_COUNT) + rng.normal(0, 0.25, (3, 2, 3))
        )
        + 1
    )
    restored = apply_transform(
        distorted, fit_transform([distorted], DecodingGraph(hmms, [10] * 4), passes=8)
    )
    assert np.abs(restored - clean).mean() < 0.2 * np.abs(distorted - clean).mean()


def test_adaptation_preserves_the_class_of_a_single_class_recording():
    rng = np.random.default_rng(6)
    middle = draw_hmm(rng, spread=0.3)
    hmms = [replace(middle, means=middle.means + shift) for shift in (-2, 0, 2)]
    frames, graph = sample_frames(rng, hmms[2:], 100)[0], DecodingGraph(hmms, [10] * 3)
    adapted = apply_transform(frames, fit_transform([frames], graph, passes=3))
    assert set(decode_frames(adapted, [graph])[0].track.labels) == {2}


def test_the_means_of_events_move_to_the_user():
    rng = np.random.default_rng(7)
    hmms = [draw_hmm(rng, 2, 1, event, spread=3) for event in (True, False)]
    hmms[0] = replace(hmms[0], start=np.array([1.0, 0]))
    user_hmm = replace(hmms[0], means=hmms[0].means + 0.7)
    frames = sample_frames(rng, [user_hmm, hmms[1]], 200)[0]
    event, sustained = fit_means(
        [frames], create_identity_transform(FEATURE_COUNT), DecodingGraph(hmms, [5, 5]), passes=2
    )
    assert np.abs(event.means - user_hmm.means).mean() < 0.15
    assert sustained is hmms[1]


@given(st.lists(st.tuples(st.sampled_from("ab"), st.booleans()), min_size=1, max_size=30))
def test_restore_frames_inverts_drop_frames(frames):
    labels, dropped = map(np.array, zip(*frames, strict=True))
    track = (
        Track(np.arange(len(labels) + 1), labels)
        .drop_frames(dropped)
        .restore_frames(dropped, "none")
    )
    assert (
        track.labels[track.get_segment_indices()].tolist()
        == np.where(dropped, "none", labels).tolist()
    )
