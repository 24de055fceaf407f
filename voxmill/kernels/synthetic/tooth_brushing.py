"""Synthetic tooth brushing: amplitude-modulated filtered noise, with labels and scores.

It is not a physical model. Users, brushes and brush positions change the spectrum as much as the
classes do, so that generalising to a new user is hard.
"""

from typing import NamedTuple

import numpy as np

from voxmill.kernels.arrays import Array
from voxmill.kernels.audio.brushing import AREAS

RATE_HZ = 16_000

# A timbre is a log spectrum, given by this many cosines over the mel scale.
_COSINE_COUNT = 10
_BRUSH_COUNT = 4
_PAUSE_FRACTION = 0.14


class SimulatedSession(NamedTuple):
    samples: Array
    """int16, at `RATE_HZ`."""
    intervals: list[tuple[float, float, str]]
    """Start and end in seconds, and the class. Pauses are left out."""
    scores: dict[str, int]


class _User(NamedTuple):
    timbres: Array
    """(areas, cosines)"""
    rough_timbre: Array
    brush_timbre: Array
    room_timbre: Array
    tap_timbre: Array
    room_level: float
    strokes_hz: float
    area_weights: Array
    """The expected fraction of time on each area."""
    roughness: float
    thoroughness: float
    """From 0 to 1. Higher values give longer sessions and more coverage."""


def simulate_session(
    user: int, take: int, seconds: float = 94.0, seed: int = 0
) -> SimulatedSession:
    """Simulate one session. `seconds` is the mean duration over users and takes."""
    profile, rng = _draw_user(user, seed), np.random.default_rng([seed, 2, user, take])
    brush = profile.brush_timbre + _draw_timbre(rng, 0.15)
    length = seconds * (0.4 + profile.thoroughness) * rng.uniform(0.75, 1.25)
    times = rng.dirichlet(14 * profile.area_weights) * length * (1 - _PAUSE_FRACTION)
    roughness = np.clip(profile.roughness + rng.normal(0, 0.25, len(AREAS)), 0, 1)
    coverage = np.clip(profile.thoroughness + rng.normal(0, 0.25, len(AREAS)), 0.05, 1)
    bouts = [
        (area, time / count, bool(rng.random() < roughness[area]))
        for area, time in enumerate(times)
        for count in [int(np.ceil(time / 5))]
        for _ in range(count if time > 0.5 else 0)
    ]
    pauses = rng.dirichlet(np.full(len(bouts) + 1, 0.3)) * length * _PAUSE_FRACTION
    sounds, intervals = [_generate_pause(rng, profile, 0.5 + pauses[-1])], []
    for index, pause in zip(rng.permutation(len(bouts)), pauses, strict=False):
        area, time, rough = bouts[index]
        timbre = (
            profile.timbres[area] + brush + rough * profile.rough_timbre + _draw_timbre(rng, 0.2)
        )
        start = sum(map(len, sounds)) / RATE_HZ
        sounds.append(
            _generate_strokes(rng, timbre, time, profile.strokes_hz, rough, coverage[area])
        )
        stroke = ("_fine", "_rough")[rough] if AREAS[area].endswith("outer") else ""
        intervals.append((start, start + len(sounds[-1]) / RATE_HZ, AREAS[area] + stroke))
        if pause > 0.4:
            sounds.append(_generate_pause(rng, profile, pause))
    signal = np.concatenate(sounds)
    # The room noise repeats every 7 s, which is much longer than a frame.
    signal += profile.room_level * np.resize(
        _generate_noise(rng, profile.room_timbre, 7.0), len(signal)
    )
    samples = np.clip(signal * 600 * rng.lognormal(0, 0.2), -32767, 32767).astype(np.int16)

    scores = {}
    for area, name in enumerate(AREAS):
        time_fraction = min(times[area] / (0.27 * seconds), 1)
        rough_time = sum(time for bout_area, time, rough in bouts if bout_area == area and rough)
        qualities = {
            "coverage": np.sqrt(coverage[area] * time_fraction),
            "stroke": (1 - rough_time / times[area]) * min(3 * time_fraction, 1),
            "duration": time_fraction**1.5,
        }
        for criterion, quality in qualities.items():
            mark = 2 * quality + rng.normal(0, 0.25)
            scores[f"{name}_{criterion}"] = int(np.clip(round(mark), 0, 2))
    return SimulatedSession(samples, intervals, scores)


def _draw_user(user: int, seed: int) -> _User:
    population_rng, rng = np.random.default_rng([seed, 0]), np.random.default_rng([seed, 1, user])
    back, outer, rough, tap = (
        _draw_timbre(population_rng, size) for size in (0.35, 0.28, 0.15, 0.8)
    )
    brushes = [_draw_timbre(population_rng, 0.4) for _ in range(_BRUSH_COUNT)]
    base_timbres = np.array([0 * back, outer, back, back + outer])
    distortion = np.eye(_COSINE_COUNT) + rng.normal(0, 0.12, (_COSINE_COUNT, _COSINE_COUNT))
    return _User(
        timbres=base_timbres @ distortion + [_draw_timbre(rng, 0.14) for _ in AREAS],
        rough_timbre=rough + _draw_timbre(rng, 0.1),
        brush_timbre=brushes[rng.integers(_BRUSH_COUNT)] + _draw_timbre(rng, 0.3),
        room_timbre=_draw_timbre(rng, 0.6),
        tap_timbre=tap + _draw_timbre(rng, 0.4),
        room_level=rng.uniform(0.1, 0.4),
        strokes_hz=rng.uniform(3.5, 5.0),
        area_weights=rng.dirichlet([4, 6, 4, 7]) + 0.03,
        roughness=rng.uniform(0.1, 0.8),
        thoroughness=rng.uniform(0.2, 1.0),
    )


def _draw_timbre(rng: np.random.Generator, size: float) -> Array:
    return rng.normal(0, size, _COSINE_COUNT) / np.sqrt(1 + np.arange(_COSINE_COUNT))


def _generate_noise(rng: np.random.Generator, timbre: Array, seconds: float) -> Array:
    from scipy.fft import irfft, next_fast_len

    count = round(seconds * RATE_HZ)
    size = 2 * next_fast_len(count // 2 + 1, real=True)
    mel_positions = np.linspace(0, 1, 128)
    gains = np.exp(np.cos(np.pi * np.outer(mel_positions, np.arange(_COSINE_COUNT))) @ timbre)
    frequency_hz = 700 * np.expm1(mel_positions * np.log1p(RATE_HZ / 2 / 700))
    spectrum = rng.standard_normal(size + 2, np.float32).view(np.complex64)
    spectrum *= np.interp(np.fft.rfftfreq(size, 1 / RATE_HZ), frequency_hz, gains).astype(
        np.float32
    )
    noise: Array = irfft(spectrum, norm="ortho")[:count]
    return noise


def _generate_strokes(
    rng: np.random.Generator,
    timbre: Array,
    seconds: float,
    frequency_hz: float,
    rough: bool,
    coverage: float,
) -> Array:
    """Generate one bout. `rough` slows and deepens the modulation, and `coverage` adds drift."""
    noise = _generate_noise(rng, timbre, seconds)
    time = np.arange(len(noise), dtype=np.float32) / RATE_HZ
    frequency_hz *= rng.uniform(0.85, 1.15) * (0.75 if rough else 1)
    depth = rng.uniform(0.45, 0.8) if rough else rng.uniform(0.3, 0.6)
    modulation = 1 + depth * np.sin(2 * np.pi * frequency_hz * time)
    drift = np.exp(0.7 * float(coverage) * np.sin(2.5 * time + rng.uniform(0, 2 * np.pi)))
    sound: Array = noise * modulation * drift
    return sound


def _generate_pause(rng: np.random.Generator, profile: _User, seconds: float) -> Array:
    """Generate near-silence, or the noise of a running tap."""
    return _generate_noise(rng, profile.tap_timbre, seconds) * (
        0.8 if rng.random() < 0.35 else 0.05
    )
