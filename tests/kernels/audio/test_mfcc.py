import wave

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from voxmill.errors import ParameterError
from voxmill.kernels.audio.mfcc import Mfcc, compute_mfcc

NOISE = np.random.default_rng(0).normal(0, 1000, 120_000)


@pytest.mark.parametrize(
    ("number", "preemphasis", "energy"), [(1, 0, "c0"), (2, 0, "log"), (4, 0.97, "log")]
)
def test_features_are_those_of_htk(data, number, preemphasis, energy):
    directory = data / "audio/htk-mfcc"
    with wave.open(str(directory / "test.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
    htk = np.fromfile(directory / f"test.wav.fea_htk.{number}", ">f4", offset=12).reshape(142, 39)
    config = Mfcc(window_ms=25, hop_ms=10, bands=23, preemphasis=preemphasis, energy=energy)
    np.testing.assert_allclose(compute_mfcc([samples], config)[0], htk, rtol=0, atol=5e-4)


@given(st.lists(st.integers(0, len(NOISE)), max_size=8))
def test_features_do_not_depend_on_chunk_boundaries(split_points):
    chunks = np.split(NOISE, sorted(split_points))
    np.testing.assert_array_equal(compute_mfcc(chunks)[0], compute_mfcc([NOISE])[0])


@pytest.mark.parametrize(("samples", "frames"), [(0, 0), (799, 0), (800, 1), (52_000, 129)])
def test_there_is_a_frame_for_every_whole_window(samples, frames):
    assert compute_mfcc([NOISE[:samples]])[0].shape == (frames, 39)


def test_digital_silence_is_marked_and_finite():
    features, silent = compute_mfcc([NOISE[:1600], np.zeros(1600), NOISE[:800]])
    assert np.isfinite(features).all()
    assert np.flatnonzero(silent).tolist() == [4, 5, 6]


@pytest.mark.parametrize("energy", ["log", "c0"])
def test_ten_times_the_amplitude_is_20_decibels(energy):
    config = Mfcc(energy=energy)
    quiet, loud = (
        config.compute_decibels(compute_mfcc([NOISE * gain], config)[0]) for gain in (1, 10)
    )
    np.testing.assert_allclose(loud - quiet, 20, atol=1e-3)


@pytest.mark.parametrize("invalid", [{"hop_ms": 60}, {"bands": 12}, {"window_ms": float("nan")}])
def test_invalid_parameters_are_rejected(invalid):
    with pytest.raises(ParameterError, match=next(iter(invalid))):
        Mfcc(**invalid)
