"""Decodes audio in chunks from any format that FFmpeg supports, and writes WAV."""

import io
import itertools
import wave
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxmill.errors import InputError
from voxmill.storage.audio import truncation
from voxmill.storage.audio.timelines import MAX_DURATION_S, Timeline
from voxmill.storage.filesystem import open_file, translate_read_errors
from voxmill.storage.hashed_files import VerifiedFile
from voxmill.storage.notes import add_note
from voxmill.storage.outputs.atomic import write_atomically

AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".amr", ".caf"),
    *(".aif", ".aiff", ".wma", ".3gp", ".3gpp", ".3g2", ".mp4", ".m4v", ".mov", ".mkv"),
    *(".webm", ".avi", ".mka", ".m4b", ".m4r", ".aifc", ".au", ".snd", ".w64", ".rf64", ".bwf"),
    *(".wave", ".wv", ".ape", ".tta", ".ac3", ".eac3", ".mp2", ".awb", ".3ga", ".spx", ".weba"),
    *(".ogv", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv", ".asf", ".flv", ".mxf"),
)
"""The suffixes that a directory is searched for. An explicitly named file may have any."""

RATE_RANGE_HZ = (1000, 1_000_000)

# Decoders disagree by this much on where a compressed file ends.
_MAX_MISSING_S = 0.15
# Channels that correlate below this are wired with opposite polarity.
_INVERTED_CORRELATION = -0.5
# Audio that is skipped at the start shifts all later samples relative to their labels.
_MAX_SKIPPED_S = 0.15
_CHUNK_SAMPLES = 1 << 16
_READ_BYTES = 1 << 17
# Floating-point files may go past full scale, but not by this much.
_MAX_AMPLITUDE = 1e6


def read_sample_rate(path: Path) -> int:
    with open_audio(path) as audio:
        return audio.rate_hz


def read_audio(path: Path, rate_hz: int) -> Iterator[NDArray[np.float32]]:
    with open_audio(path) as audio:
        yield from audio.decode(rate_hz)


@dataclass(frozen=True)
class AudioFile:
    path: Path
    track: Any
    is_rf64: bool

    @property
    def rate_hz(self) -> int:
        return int(self.track.codec_context.sample_rate)

    def decode(self, rate_hz: int) -> Iterator[NDArray[np.float32]]:
        """Yield the mean of the channels on the container's timeline, with full scale at 1."""
        import av

        path = self.path
        # Concatenated streams can change their sample rate or channel layout.
        for frame_format, frames in itertools.groupby(
            _decode_frames(path, self.track, self.is_rf64), _get_format
        ):
            if frame_format is None:
                sample_count = round(sum(frames) * rate_hz)
                for start in range(0, sample_count, _CHUNK_SAMPLES):
                    yield np.zeros(min(_CHUNK_SAMPLES, sample_count - start), np.float32)
                continue
            resampler = av.AudioResampler("flt", rate=rate_hz, frame_size=_CHUNK_SAMPLES)
            mixer = _Downmixer()
            for frame in itertools.chain(frames, [None]):
                for chunk in resampler.resample(frame):
                    channels = chunk.to_ndarray().reshape(chunk.samples, -1)
                    if not np.abs(channels).max() < _MAX_AMPLITUDE:
                        raise InputError(path, "has samples that are NaN or out of range")
                    yield mixer.downmix(channels)


def write_wav(path: Path, samples: NDArray[np.int16], rate_hz: int) -> None:
    with write_atomically(path) as temporary_path, wave.open(str(temporary_path), "wb") as file:
        file.setparams((1, 2, rate_hz, len(samples), "NONE", ""))
        file.writeframes(samples.tobytes())


class _Downmixer:
    """Averages channels, inverting any whose running correlation with the loudest is negative."""

    def __init__(self) -> None:
        self._products: Any = 0.0

    def downmix(self, channels: NDArray[Any]) -> NDArray[np.float32]:
        if channels.shape[1] == 1:
            return channels[:, 0]
        self._products = self._products + (channels.T @ channels).astype(float)
        energies = self._products.diagonal()
        loudest = energies.argmax()
        is_opposite = self._products[loudest] < _INVERTED_CORRELATION * np.sqrt(
            energies * energies[loudest]
        )
        channel_signs = zip(channels.T, is_opposite != is_opposite[0], strict=True)
        total = sum(-channel if is_inverted else channel for channel, is_inverted in channel_signs)
        return np.asarray(total / channels.shape[1], np.float32)


def _decode_frames(path: Path, track: Any, is_rf64: bool) -> Iterator[Any]:
    """Yield frames, and between them the seconds of any gap in their time stamps.

    Tags at either end of an MP3 look like damage, and are skipped. Other damage is refused.
    """
    import av

    seconds, skipped_s, is_damaged = 0.0, 0.0, False
    timeline, last_packet = Timeline(path, track.container), None
    for packet in track.container.demux(track):
        last_packet = packet if packet.size else last_packet
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            skipped_s += float((packet.duration or 0) * track.time_base)
            is_damaged = seconds > 0 or skipped_s > _MAX_SKIPPED_S
            continue
        if is_damaged and frames and packet.size:
            raise InputError(path, f"cannot be decoded as audio: damaged at {seconds:.1f} s")
        for frame in frames:
            gap_s = timeline.place_frame(frame)
            _check_length(path, seconds := timeline.position_s)
            if gap_s:
                yield gap_s
            if gap_s is not None:
                yield frame
    timeline.report_corrections()

    formats = set(track.container.format.name.split(","))
    is_exact = formats & {"mp4", "flac", "au"} or is_rf64
    # A phone that drops audio leaves a gap at the end of an MP4's timeline.
    min_s = _get_declared_s(track) * (0.95 if "mp4" in formats else 1) - _MAX_MISSING_S
    if is_exact and seconds < min_s:
        raise _make_truncation_error(
            path, f"it has {seconds:.1f} of {_get_declared_s(track):.1f} s"
        )
    rate_hz = track.codec_context.sample_rate
    if (
        formats & {"mp3", "aac"}
        and last_packet
        and truncation.is_partial_frame(bytes(last_packet), rate_hz)
    ):
        raise _make_truncation_error(path, f"it ends within a frame, at {seconds:.1f} s")


def _get_declared_s(track: Any) -> float:
    return float((track.duration or 0) * track.time_base)


def _check_length(path: Path, seconds: float) -> None:
    if seconds > MAX_DURATION_S:
        raise InputError(
            path, f"lasts longer than the limit of {MAX_DURATION_S // 3600} hours: split it"
        )


def _make_truncation_error(path: Path, evidence: str) -> InputError:
    return InputError(path, f"is truncated: {evidence}. Copy it again, or re-encode the remainder")


def _get_format(frame: Any) -> tuple[int, str, str] | None:
    if isinstance(frame, float):
        return None
    return frame.sample_rate, frame.layout.name, frame.format.name


@contextmanager
def open_audio(path: Path, expected_hash: str | None = None) -> Iterator[AudioFile]:
    """With `expected_hash`, raise `InputChangedError` rather than decode any other content."""
    import av

    with translate_read_errors(path), open_file(path) as source:
        file = (
            io.BufferedReader(VerifiedFile(path, source, expected_hash))
            if expected_hash
            else source
        )
        if not file.read(1):
            raise InputError(path, "the file is empty")
        if missing := truncation.count_missing_bytes(file):
            raise _make_truncation_error(path, f"at least {missing:,} bytes are missing")
        # FFmpeg accepts a playlist as input, which must not make it open other files or URLs.
        options = {"protocol_whitelist": "none"}
        if path.suffix.lower() == ".wav":
            # Otherwise packets are so small that the per-packet overhead in Python dominates.
            options |= {"max_size": str(2 * _CHUNK_SAMPLES), "max_probe_packets": "1"}
        if truncation.exceeds_declared_length(file):
            options["ignore_length"] = "1"
        is_rf64 = truncation.is_rf64(file)
        file.seek(0)
        try:
            with av.open(file, "r", options=options, buffer_size=_READ_BYTES) as container:
                yield AudioFile(path, _select_track(path, container), is_rf64)
        except av.FFmpegError as error:
            raise InputError(path, f"cannot be decoded as audio: {error.strerror}") from None


def _select_track(path: Path, container: Any) -> Any:
    if not container.streams.audio:
        raise InputError(path, "has no audio track")
    track, *other_tracks = container.streams.audio
    if other_tracks:
        add_note(path, f"has {len(other_tracks) + 1} audio tracks, of which the first is read")
    if track.codec_context is None or not (rate_hz := track.codec_context.sample_rate):
        raise InputError(path, "cannot be decoded as audio: its codec is unknown")
    low, high = RATE_RANGE_HZ
    if not low <= rate_hz <= high:
        raise InputError(path, f"the sample rate is {rate_hz:,} Hz; expected {low:,} to {high:,}")
    _check_length(path, _get_declared_s(track))
    return track
