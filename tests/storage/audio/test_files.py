"""Reading audio, label tracks and data sets."""

import struct
import wave

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from praatio import textgrid

from voxmill.errors import InputError
from voxmill.storage.audio.audio_files import read_audio, read_sample_rate, write_wav
from voxmill.storage.audio.datasets import find_recordings, read_datasets
from voxmill.storage.audio.intervals import Interval
from voxmill.storage.audio.label_tracks import read_labels, write_labels


def make_tone(rate, seconds=2):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate, dtype=np.float32)


def encode_audio(path, codec, rate, layout, samples=None, video=False, **options):
    with av.open(str(path), "w", options=options) as container:
        video_stream = container.add_stream("mpeg4", width=32, height=32) if video else None
        audio_stream = container.add_stream(codec, rate=rate, layout=layout) if codec else None
        if video_stream:
            container.mux([*video_stream.encode(av.VideoFrame(32, 32)), *video_stream.encode()])
        if audio_stream:
            mono = make_tone(rate) if samples is None else samples
            packed = np.repeat(mono, audio_stream.codec_context.layout.nb_channels)[None]
            frame = av.AudioFrame.from_ndarray(packed, "flt", layout)
            frame.sample_rate, frame.pts = rate, 0
            container.mux([*audio_stream.encode(frame), *audio_stream.encode()])
    return path


def assert_matches_tone(path):
    samples = np.concatenate(list(read_audio(path, 16_000)))
    assert len(samples) / 16_000 == pytest.approx(2, abs=0.15)
    middle = samples[8000:24_000]
    assert np.abs(np.fft.rfft(middle)).argmax() == 440
    assert middle.std() == pytest.approx(0.5 / np.sqrt(2), rel=0.1)


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.wav", "pcm_s24le", 96_000, "5.1"),
        ("b.WAV", "pcm_u8", 11_025, "mono"),
        ("a.flac", "flac", 44_100, "stereo"),
        ("a.mp3", "mp3", 22_050, "stereo"),
        ("a.ogg", "libopus", 48_000, "mono"),
        ("a.m4a", "aac", 44_100, "stereo"),
        ("a.3gp", "aac", 8000, "mono"),
        ("a.caf", "alac", 32_000, "mono"),
        ("video.mp4", "aac", 48_000, "stereo"),
    ],
)
def test_every_format_gives_the_same_tone(tmp_path, name, codec, rate, layout):
    path = encode_audio(tmp_path / name, codec, rate, layout, video="video" in name)
    assert read_sample_rate(path) == rate
    assert_matches_tone(path)


@pytest.mark.parametrize("channels", [3, 9, 16])
def test_channels_that_have_no_layout_are_averaged(tmp_path, channels):
    gains = np.linspace(0.2, 1.8, channels)
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((channels, 2, 44_100, 0, "NONE", ""))
        file.writeframes((np.outer(make_tone(44_100), gains) * 32768).astype(np.int16).tobytes())
    assert_matches_tone(tmp_path / "a.wav")


def test_wav_at_the_requested_rate_is_exact_with_any_suffix(tmp_path):
    samples = np.random.default_rng(0).integers(-32768, 32768, 150_001, np.int16)
    write_wav(tmp_path / "12:30 Zähne %d.wav", samples, 16_000)
    read = np.concatenate(list(read_audio(tmp_path / "12:30 Zähne %d.wav", 16_000)))
    np.testing.assert_array_equal(read * 32768, samples)


def test_phone_recordings_have_their_declared_duration(data):
    paths = sorted((data / "audio/phone").glob("*.m4a"))
    assert paths
    for path in paths:
        with av.open(str(path)) as container:
            seconds = container.duration / av.time_base
        assert sum(map(len, read_audio(path, 16_000))) / 16_000 == pytest.approx(seconds, abs=0.1)


def test_amr_from_older_phones_is_read(tmp_path):
    # PyAV has no encoder for it. Any 31 bytes after this header are a frame of 20 ms.
    frames = [b"\x3c" + np.random.default_rng(seed).bytes(31) for seed in range(50)]
    (tmp_path / "a.amr").write_bytes(b"#!AMR\n" + b"".join(frames))
    assert sum(map(len, read_audio(tmp_path / "a.amr", 16_000))) == 16_000


def test_trailing_bytes_after_an_mp3_are_skipped(tmp_path):
    path = encode_audio(tmp_path / "a.mp3", "mp3", 44_100, "mono")
    path.write_bytes(path.read_bytes() + b"LYRICSBEGIN" + bytes(range(200)) * 9)
    assert_matches_tone(path)


def test_damage_at_the_start_does_not_shift_the_samples(tmp_path):
    m4a = encode_audio(
        tmp_path / "a.m4a", "aac", 16_000, "mono", make_tone(16_000, 30)
    ).read_bytes()
    start, deleted_count = m4a.index(b"mdat") + 4, len(m4a) // 35
    (tmp_path / "a.m4a").write_bytes(
        m4a[:start] + bytes(deleted_count) + m4a[start + deleted_count :]
    )
    with pytest.raises(InputError, match=r"damaged at 0\.0 s"):
        list(read_audio(tmp_path / "a.m4a", 16_000))


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.wav", "pcm_s16le", {}),
        ("a.wav", "pcm_s16le", {"rf64": "always"}),
        ("a.aiff", "pcm_s16be", {}),
        ("a.caf", "pcm_s16le", {}),
        ("a.avi", "pcm_s16le", {}),
        ("a.flac", "flac", {}),
        ("a.mp3", "mp3", {}),
        ("a.mp3", "mp3", {"write_xing": "0"}),
        ("a.ogg", "libopus", {}),
        ("a.webm", "libopus", {}),
        ("a.aac", "aac", {}),
        ("a.m4a", "aac", {"movflags": "faststart"}),
        ("a.m4a", "aac", {"movflags": "empty_moov", "frag_duration": "3000000"}),
    ],
)
def test_truncated_file_is_refused(tmp_path, name, codec, options):
    noise = np.random.default_rng(0).normal(0, 0.1, 8 * 8000).astype(np.float32)
    path = encode_audio(tmp_path / name, codec, 8000, "mono", noise, **options)
    assert sum(map(len, read_audio(path, 8000))) == pytest.approx(len(noise), rel=0.03)
    whole = path.read_bytes()
    for fraction in (0.51, 0.96):
        path.write_bytes(whole[: int(fraction * len(whole))])
        with pytest.raises(InputError, match=f"{name}: is truncated"):
            list(read_audio(path, 8000))


@pytest.mark.parametrize("length", [0, 2**32 - 1, 2**31, 2**31 - 1, 0x7FFF_F000, 0x7FFF_0000, 8000])
def test_wav_with_a_missing_or_too_small_length(tmp_path, length):
    write_wav(tmp_path / "a.wav", (make_tone(16_000) * 32768).astype(np.int16), 16_000)
    with (tmp_path / "a.wav").open("r+b") as file:
        for offset, value in ((4, min(length + 36, 2**32 - 1)), (40, length)):
            file.seek(offset)
            file.write(struct.pack("<I", value))
    assert_matches_tone(tmp_path / "a.wav")


def test_a_tag_that_is_not_utf_8_is_ignored(tmp_path):
    path = encode_audio(tmp_path / "a.wav", "pcm_s16le", 16_000, "mono")
    content = path.read_bytes()
    assert b"Lavf" in content
    path.write_bytes(content.replace(b"Lavf", b"Z\xe4h\xff", 1))
    assert_matches_tone(path)


def test_unterminated_streams_and_trailing_tags(tmp_path):
    assert_matches_tone(encode_audio(tmp_path / "a.webm", "libopus", 48_000, "mono", live="1"))
    ogg = encode_audio(
        tmp_path / "a.ogg", "libopus", 48_000, "mono", make_tone(48_000, 3)
    ).read_bytes()
    (tmp_path / "a.ogg").write_bytes(ogg[: ogg.rindex(b"OggS", 0, ogg.rindex(b"OggS"))])
    assert_matches_tone(tmp_path / "a.ogg")
    tags = {"pcm_s16le": b"iXML" + struct.pack("<I", 9000), "aac": b"\0\0\x30\x0aSEFH"}
    for name, (codec, tag) in zip(("a.wav", "a.m4a"), tags.items(), strict=True):
        path = encode_audio(tmp_path / name, codec, 8000, "mono")
        path.write_bytes(path.read_bytes() + tag + b"x" * 9000)
        assert_matches_tone(path)


@pytest.mark.parametrize("gains", [(1, -1), (-0.5, 1.5), (1, 1, -1, -1)])
def test_channels_of_opposite_polarity_do_not_cancel(tmp_path, gains):
    audio_stream = np.outer(np.r_[np.zeros(100_000), make_tone(16_000)], gains)
    noise_floor = np.random.default_rng(0).normal(0, 1e-3, audio_stream.shape)
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((len(gains), 2, 16_000, 0, "NONE", ""))
        file.writeframes(((audio_stream + noise_floor) * 32768).astype(np.int16).tobytes())
    samples = np.concatenate(list(read_audio(tmp_path / "a.wav", 16_000)))
    np.testing.assert_allclose(samples[100_000:], np.sign(gains[0]) * make_tone(16_000), atol=0.01)


def test_files_without_usable_audio_are_named(tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.m4a").write_text("not sound " * 50)
    encode_audio(tmp_path / "mute.mp4", None, 0, "", video=True)
    encode_audio(
        tmp_path / "nan.wav", "pcm_f32le", 16_000, "mono", np.full(900, np.nan, np.float32)
    )
    flac = encode_audio(tmp_path / "half.flac", "flac", 44_100, "mono").read_bytes()
    (tmp_path / "half.flac").write_bytes(flac[: len(flac) // 2])
    m4a = encode_audio(tmp_path / "hole.m4a", "aac", 44_100, "mono").read_bytes()
    (tmp_path / "hole.m4a").write_bytes(m4a[:6000] + bytes(2000) + m4a[8000:])
    causes = {
        "half.flac": "truncated",
        "hole.m4a": "damaged at",
        "empty.wav": "is empty",
        "text.m4a": "cannot be decoded",
        "mute.mp4": "no audio track",
        "nan.wav": "NaN or out of range",
        "absent.wav": "no such file",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            list(read_audio(tmp_path / name, 16_000))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("0.5\t1.25\tback inner\n\\\t100\t900\n61\t62\tZähne\n70\t70\t\n", "utf-8"),
        ("61,000000\t62,000000\tZähne\r\n0,500000\t1,250000\tback inner\r\n", "cp1252"),
        ("0.5 1.25 back inner\n61 62 Zähne", "utf-16"),
        ('0.5,1.25,"back inner"\n\n61,62,Zähne,\n', "utf-8-sig"),
        ("Session 1\nLabel;Start (s);End (s)\nback inner;0,5;1,25\nZähne;1:01;1:02\n", "utf-8"),
        (
            "Ann's labels\nMade 1/2/24, at noon\n\n0.5\t1.25\tback inner\n61\t62\tZa\u0308hne",
            "utf-8",
        ),
        ("start (ms);end (ms);label\n500,0;1.250,0;back inner\n61.000,0;62.000,0;Zähne", "utf-8"),
        ("start,end,label\nms,ms,-\n500,1250,back inner\n61000,62000,Zähne", "utf-8"),
        ("0.500000\t1,25\tback inner\n61\t62\tZähne", "utf-8"),
        ("onset,offset,class,note\n5e-1,1.25,back inner,x\n0:01:01.0,62,Zähne,\n", "utf-8"),
    ],
)
def test_label_tracks_as_tools_and_people_write_them(tmp_path, text, encoding):
    (tmp_path / "labels").write_bytes(text.encode(encoding))
    actual = [item[:3] for item in read_labels(tmp_path / "labels")]
    assert actual == [(0.5, 1.25, "back inner"), (61, 62, "Zähne")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0\t2\ta\n\n1.5\t3\tb\n", "row 3: starts at 1.5 s and overlaps row 1"),
        ("start,end,label\n0,1,a\n3,2,b\n", "row 3: 'b' runs from 3 to 2"),
        ("1\t1\tpoint\n", "has only point labels"),
        ("-1\t1\ta\n", "row 1: 'a' runs from -1"),
        ("0\t1\ta\n1\tnan\tb\n", "row 2: .* got 'nan'"),
        ("0\t1\tdog\t0.9\n", "row 1: .* more cells"),
        ('0,1,"a, b"\n1,5,2,25,dog\n', "row 2: .* more cells"),
        ("0\t1\n1\t2\n", "has no labelled interval"),
        ("0\t512\ta\n512\t1,162\tb\n", "the comma in 1,162 could mark"),
        ("\t1\ta\n1\t2\tb\n", "row 1: .* got ''"),
        ("start_min end_min what\n1 2 b\n", "row 1: .* got 'start_min"),
        ("", "has no labelled interval"),
        ("#DIV/0!\t1\ta\n", "row 1: .* got '#DIV/0!'"),
        ('File type = "ooTextFile"\n"TextGrid" 0 1 <exists> 1 "IntervalTier"', "not a complete"),
    ],
)
def test_invalid_label_tracks_name_the_row(tmp_path, text, message):
    (tmp_path / "labels.txt").write_text(text)
    with pytest.raises(InputError, match=f"labels.txt: {message}"):
        read_labels(tmp_path / "labels.txt")


labels = st.text('aé田 ,;#!=<1"', min_size=1, max_size=6).map(lambda text: f"a{text}z".split())


@given(st.lists(st.tuples(st.integers(0, 9999), st.integers(1, 9999), labels), min_size=1))
def test_track_round_trips_through_audacity_and_textgrid_formats(tmp_path_factory, runs):
    intervals, end = [], 0
    for gap, length, words in runs:
        intervals.append(((end + gap) / 1000, (end := end + gap + length) / 1000, " ".join(words)))
    path = tmp_path_factory.getbasetemp() / "track"
    write_labels(path, [Interval(*item) for item in intervals])
    assert [item[:3] for item in read_labels(path)] == intervals
    grid = textgrid.Textgrid()
    grid.addTier(textgrid.IntervalTier("area", intervals, 0, end / 1000))
    for format_string in ("short_textgrid", "long_textgrid"):
        grid.save(str(path), format_string, includeBlankSpaces=True)
        assert [item[:3] for item in read_labels(path)] == intervals


@pytest.mark.parametrize(
    "text",
    [
        "0.5\t1.25\ta\n\\\t100\t900\n1:01\t62\tb\n",
        "start,end,label\n0.5,1.25,a\n61,62,b\n",
        '"ooTextFile" "TextGrid" 0 9 <exists> 1 "IntervalTier" "x" 0 9 2 0 1 "a" 1 9 "b"'.replace(
            " ", "\n"
        ),
    ],
)
@given(st.integers(0, 80), st.integers(0, 4), st.text('\n\t ,;:"-.e9', max_size=4))
def test_a_damaged_track_is_refused_or_in_order(
    tmp_path_factory, text, offset, deleted_count, insertion
):
    path = tmp_path_factory.getbasetemp() / "track"
    path.write_text(text[:offset] + insertion + text[offset + deleted_count :])
    try:
        assert all(0 <= item.start_s < item.end_s < np.inf for item in read_labels(path))
    except InputError as error:
        assert error.path == str(path)


@pytest.mark.parametrize("name", ["mary", "bobby_words", "bobby_phones_elan"])
def test_textgrids_are_read_as_praatio_reads_them(data, name):
    path = data / f"audio/textgrid/{name}.TextGrid"
    tiers = textgrid.openTextgrid(str(path), includeEmptyIntervals=False).tiers
    for tier in (item for item in tiers if item.tierType == "IntervalTier"):
        assert [item[:3] for item in read_labels(path, tier.name)] == list(map(tuple, tier.entries))
    assert read_labels(path) == read_labels(path, tiers[0].name)
    with pytest.raises(InputError, match=f"no interval tier 'area', only: {tiers[0].name}"):
        read_labels(path, "area")


def test_invalid_row_fails_only_its_recording(tmp_path):
    rows = ["a.wav;Ann;a.txt;1,5", "b.wav;ann;b.txt;NA", "c.wav;x;c.txt;3", "d.wav;;d.txt;1"]
    rows += ["a.wav;y;e.txt;1", ";y;f.txt;1", "g.wav;y;;-1"]
    (tmp_path / "set.csv").write_text("\n".join(["File;User;Labels;Mark", *rows]))
    actual = read_datasets([tmp_path], ["mark"], 2)
    assert [(item.user, item.scores) for item in actual[:2]] == [
        ("ann", {"mark": 1.5}),
        ("ann", {}),
    ]
    assert [item.error and item.error.cause[:22] for item in actual] == [
        *(None, None, "row 4: mark is '3'; ex", "row 5: the user cell i"),
        *("row 6: the file is alr", "row 7: the file cell i", "row 8: mark is '-1'; e"),
    ]
    assert len({item.name for item in actual}) == len(rows)


def test_directories_are_searched_and_colliding_names_are_disambiguated(tmp_path):
    for name in ["ann/day.m4a", "ann/._day.m4a", "ann/day.txt", "bob/day.MOV", "void/notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    actual = find_recordings([tmp_path, tmp_path / "ann/day.m4a", tmp_path / "void"])
    assert [item.name for item in actual] == ["ann_day", "bob_day", "void"]
    assert "contains no audio" in str(actual[-1].error)
