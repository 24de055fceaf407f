"""Decoded samples follow the container's timestamps."""

from fractions import Fraction

import av
import numpy as np
import pytest

from voxmill.errors import InputError
from voxmill.storage.audio.audio_files import read_audio
from voxmill.storage.notes import collect_notes

RATE_HZ, BLOCK_SIZE = 48_000, 960


def write_container(path, codec, spans, video_start_s=None, rate_hz=RATE_HZ):
    """Write `spans` of (start_s, end_s, stamp offset in s) from 9 s with a tone from 7 to 8 s."""
    time_s = np.arange(9 * rate_hz) / rate_hz
    samples = (0.5 * np.sin(2 * np.pi * 700 * time_s) * (abs(time_s - 7.5) < 0.5)).astype("f4")
    with av.open(path, "w") as container:
        audio = container.add_stream(codec, rate=rate_hz, layout="mono", bit_rate=64_000)
        if video_start_s is not None:
            video = container.add_stream("mpeg4", rate=1, width=16, height=16)
            for second in range(9):
                frame = av.VideoFrame(16, 16)
                frame.pts = video_start_s + second
                container.mux(video.encode(frame))
            container.mux(video.encode())
        for start_s, end_s, offset_s in spans:
            for index in range(round(start_s * rate_hz), round(end_s * rate_hz), BLOCK_SIZE):
                block = samples[None, index : index + BLOCK_SIZE]
                frame = av.AudioFrame.from_ndarray(block, "flt", "mono")
                frame.sample_rate, frame.time_base = rate_hz, Fraction(1, rate_hz)
                frame.pts = index + round(offset_s * rate_hz)
                container.mux(audio.encode(frame))
        container.mux(audio.encode())
    return path


def decode_audio(path):
    """Return the duration and the tone's onset in seconds, and the notes."""
    with collect_notes() as notes:
        samples = np.concatenate(list(read_audio(path, 16_000)))
    return len(samples) / 16_000, np.argmax(abs(samples) > 0.2) / 16_000, notes


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mkv", "aac"),
        ("a.mka", "pcm_s16le"),
        ("a.webm", "libopus"),
        ("a.m4a", "aac"),
        ("a.ts", "mp2"),
        ("a.flv", "aac"),
        ("a.ogg", "libopus"),
    ],
)
def test_gaps_are_filled_with_silence(tmp_path, name, codec):
    path = write_container(tmp_path / name, codec, [(0, 1, 0), (1.5, 3, 0), (6, 9, 0)])
    duration_s, onset_s, (note,) = decode_audio(path)
    assert (duration_s, onset_s) == pytest.approx((9, 7), abs=0.05)
    assert "2 gap(s)" in note.text


@pytest.mark.parametrize(
    ("name", "video_start_s", "offset_s"),
    [("a.mp4", 0, 0), ("a.mov", 0, 0), ("a.mkv", None, 0), ("a.ts", 500, 500)],
)
def test_late_audio_keeps_its_offset(tmp_path, name, video_start_s, offset_s):
    path = write_container(tmp_path / name, "aac", [(2.5, 9, offset_s)], video_start_s)
    assert decode_audio(path)[:2] == pytest.approx((9, 7), abs=0.05)


@pytest.mark.parametrize(
    ("name", "codec", "rate_hz"),
    [
        ("a.ogg", "libopus", 48_000),
        ("a.ogg", "flac", 8000),
        ("a.avi", "mp3", 44_100),
        ("a.mkv", "mp3", 16_000),
        ("a.mpg", "mp2", 44_100),
        ("a.3gp", "aac", 8000),
        ("a.m4a", "alac", 8000),
        ("a.ac3", "ac3", 44_100),
    ],
)
def test_continuous_audio_is_not_corrected(tmp_path, name, codec, rate_hz):
    duration_s, onset_s, notes = decode_audio(
        write_container(tmp_path / name, codec, [(0, 9, 0)], None, rate_hz)
    )
    assert (duration_s, onset_s) == pytest.approx((9, 7), abs=0.1)
    assert notes == []


@pytest.mark.parametrize(("name", "codec"), [("a.ogg", "libopus"), ("a.ts", "mp2")])
def test_concatenated_streams_follow_one_another(tmp_path, name, codec):
    parts = [
        write_container(tmp_path / name, codec, [span]).read_bytes()
        for span in [(0, 4, 0), (4, 9, -4)]
    ]
    (tmp_path / name).write_bytes(b"".join(parts))
    assert decode_audio(tmp_path / name)[:2] == pytest.approx((9, 7), abs=0.1)


def write_fast_clock(path, excess):
    """Each second holds `excess` seconds more samples than its stamps allow."""
    with av.open(path, "w") as container:
        audio = container.add_stream("pcm_s16le", rate=RATE_HZ, layout="mono")
        for index in range(0, 20 * RATE_HZ, BLOCK_SIZE):
            packet = av.Packet(bytes(2 * BLOCK_SIZE))
            packet.stream, packet.time_base = audio, Fraction(1, RATE_HZ)
            packet.pts = packet.dts = round(index / (1 + excess))
            container.mux(packet)
    return path


def test_clock_drift_is_corrected_and_contradiction_is_refused(tmp_path):
    duration_s, _, (note,) = decode_audio(write_fast_clock(tmp_path / "a.mka", 0.02))
    assert duration_s == pytest.approx(20 / 1.02, abs=0.06)
    assert "dropped" in note.text
    with pytest.raises(InputError, match=r"time stamps span 10\.\d s and its samples 20\.0 s"):
        decode_audio(write_fast_clock(tmp_path / "b.mka", 1))


def test_gap_beyond_the_duration_limit_is_refused(tmp_path):
    path = write_container(tmp_path / "a.mka", "pcm_s16le", [(0, 1, 0), (1, 2, 90_000)])
    with pytest.raises(InputError, match="limit of 24 hours"):
        decode_audio(path)
