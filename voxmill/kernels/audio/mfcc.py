"""Mel-frequency cepstral coefficients with deltas and accelerations, as HTK defines them."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta
from numpy.lib.stride_tricks import sliding_window_view

from voxmill.errors import ParameterError
from voxmill.kernels.arrays import Array
from voxmill.limits import Fraction
from voxmill.validation import validate_fields

FULL_SCALE = 32768
"""The amplitude of full scale. HTK's energy floor of 1 assumes 16-bit samples."""

_LIFTER = 22
# A block's spectra fit in the CPU cache.
_FRAMES_PER_BLOCK = 128


@dataclass(frozen=True)
class Mfcc:
    """Parameters of the MFCC features.

    Parameters
    ----------
    rate_hz : int
        Sample rate to which recordings are resampled, in Hz.
    window_ms : float
        Length of a frame, in ms.
    hop_ms : float
        Step between frames, in ms. At most `window_ms`.
    cepstra : int
        Number of cepstral coefficients, without the energy term.
    bands : int
        Number of mel bands. More than `cepstra`.
    preemphasis : float
        Pre-emphasis coefficient, from 0 to 1.
    energy : {"log", "c0"}
        The term after the cepstra: the raw frame's log energy, or the zeroth coefficient.

    Examples
    --------
    >>> config = Mfcc(window_ms=25, hop_ms=10)
    >>> config.window, config.hop, len(config.names())
    (400, 160, 39)
    """

    rate_hz: Annotated[int, Meta(ge=1_000, le=384_000)] = 16_000
    window_ms: Annotated[float, Meta(ge=5, le=1_000)] = 50.0
    hop_ms: Annotated[float, Meta(ge=1, le=1_000)] = 25.0
    cepstra: Annotated[int, Meta(ge=1, le=128)] = 12
    bands: Annotated[int, Meta(ge=2, le=512)] = 26
    preemphasis: Fraction = 0.97
    energy: Literal["log", "c0"] = "log"

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.hop_ms > self.window_ms:
            raise ParameterError(
                f"hop_ms must be at most window_ms ({self.window_ms:g}), got {self.hop_ms}"
            )
        if self.bands <= self.cepstra:
            raise ParameterError(f"bands must exceed cepstra ({self.cepstra}), got {self.bands}")

    @property
    def window(self) -> int:
        """The frame length, in samples."""
        return round(self.window_ms * self.rate_hz / 1000)

    @property
    def hop(self) -> int:
        """The step between frames, in samples."""
        return round(self.hop_ms * self.rate_hz / 1000)

    @property
    def fft_size(self) -> int:
        return 1 << (self.window - 1).bit_length()

    @property
    def hop_s(self) -> float:
        return self.hop / self.rate_hz

    def names(self) -> list[str]:
        """Return the column names: the static features, their deltas and their accelerations."""
        static = [*(f"c{order + 1}" for order in range(self.cepstra)), "energy"]
        return [kind + name for kind in ("", "delta_", "acceleration_") for name in static]

    def compute_decibels(self, features: Array) -> Array:
        """Return the level of each row of `features`, in dB above an arbitrary reference."""
        per_log_power = 1 if self.energy == "log" else math.sqrt(2 * self.bands)
        return np.asarray(features[:, self.cepstra] * (10 / math.log(10) / per_log_power))

    def compute_centres_s(self, frames: Array) -> Array:
        """Return the centre time, in seconds, of the frames with these indices."""
        return np.asarray((frames * self.hop + self.window / 2) / self.rate_hz)


def compute_mfcc(chunks: Iterable[Array], config: Mfcc = Mfcc()) -> tuple[Array, Array]:
    """Compute the MFCC features of a mono signal, which is streamed in chunks.

    There is no padding, so a signal shorter than one window has no frames.

    Parameters
    ----------
    chunks : iterable of 1D arrays
        Consecutive parts of the signal, at `config.rate_hz` and scaled to `FULL_SCALE`.
    config : Mfcc
        Frame size and coefficients.

    Returns
    -------
    features : (frames, 3 * (cepstra + 1)) float32 array
        In the order of `config.names()`.
    silent : (frames,) bool array
        Whether each frame is digital silence.

    Examples
    --------
    >>> compute_mfcc([np.zeros(16_000)])[0].shape
    (39, 39)
    """
    padded = np.zeros((_FRAMES_PER_BLOCK, config.fft_size), np.float32)
    blocks = [
        _compute_static_features(samples, config, padded)
        for samples in _split_blocks(chunks, config)
    ]
    if not blocks:
        return np.empty((0, len(config.names())), np.float32), np.empty(0, bool)
    static, silent = map(np.concatenate, zip(*blocks, strict=True))
    deltas = _compute_deltas(static)
    return np.hstack([static, deltas, _compute_deltas(deltas)]), silent


def _split_blocks(chunks: Iterable[Array], config: Mfcc) -> Iterator[Array]:
    """Yield blocks of whole frames, whose boundaries do not depend on those of `chunks`."""
    step = _FRAMES_PER_BLOCK * config.hop
    length = step - config.hop + config.window
    buffer = np.empty(0, np.float32)
    for chunk in chunks:
        buffer = np.concatenate([buffer, chunk], dtype=np.float32)
        while len(buffer) >= length:
            yield buffer[:length]
            buffer = buffer[step:]
    if len(buffer) >= config.window:
        yield buffer


def _compute_static_features(samples: Array, config: Mfcc, padded: Array) -> tuple[Array, Array]:
    """Return the static features and the silence mask. `padded` is zero-padded scratch."""
    from scipy.fft import rfft

    taper, triangles, cosines = _build_tables(config)
    window, hop, emphasis = config.window, config.hop, np.float32(config.preemphasis)
    raw = sliding_window_view(samples, window)[::hop]
    emphasised = samples.copy()
    emphasised[1:] -= emphasis * samples[:-1]
    frames = padded[: len(raw)]
    np.multiply(sliding_window_view(emphasised, window)[::hop], taper, out=frames[:, :window])
    # HTK emphasises each frame by itself, which changes only its first sample.
    frames[:, 0] = raw[:, 0] * (1 - emphasis) * taper[0]
    parts = rfft(frames).view(np.float32)
    np.square(parts, out=parts)
    power = parts[:, ::2] + parts[:, 1::2]
    static = np.log(np.maximum(power @ triangles, 1)) @ cosines
    energy = np.vecdot(raw, raw)
    if config.energy == "log":
        static[:, -1] = np.log(np.maximum(energy, 1))
    return static, energy < 1


@functools.cache
def _build_tables(config: Mfcc) -> tuple[Array, Array, Array]:
    """The taper, the mel triangles (bins, bands) and the liftered cosines (bands, cepstra + 1)."""
    size, bands = config.fft_size, config.bands
    mel = np.log1p(np.fft.rfftfreq(size, 1 / config.rate_hz) / 700)
    band_position = mel / mel[-1] * (bands + 1)
    triangles = np.maximum(0, 1 - np.abs(band_position[:, None] - np.arange(1, bands + 1)))
    orders = np.roll(np.arange(config.cepstra + 1), -1)
    cosines = np.sqrt(2 / bands) * np.cos(np.pi / bands * np.outer(np.arange(bands) + 0.5, orders))
    cosines *= 1 + _LIFTER / 2 * np.sin(np.pi * orders / _LIFTER)
    taper = np.hamming(config.window)
    return taper.astype(np.float32), triangles.astype(np.float32), cosines.astype(np.float32)


def _compute_deltas(values: Array) -> Array:
    """Regression over two frames on either side, with the edges repeated."""
    padded = np.pad(values, ((2, 2), (0, 0)), "edge")
    deltas: Array = (padded[3:-1] - padded[1:-3] + 2 * (padded[4:] - padded[:-4])) / 10
    return deltas
