"""Label tracks as Audacity, Raven and ELAN export them."""

import itertools

import numpy as np
import pytest

from voxmill.errors import InputError
from voxmill.storage.audio.datasets import find_recordings, read_datasets
from voxmill.storage.audio.label_tracks import read_labels
from voxmill.storage.notes import collect_notes

INTERVALS = [(0.25, 4.0, "front inner"), (61.5, 70.125, "7")]
ELAN_FORMATS = {
    "hh:mm:ss.ms": lambda time_s: f"00:{int(time_s // 60):02}:{time_s % 60:06.3f}",
    "ss.msec": lambda time_s: str(float(time_s)),
    "msec": lambda time_s: str(round(time_s * 1000)),
}
FORMAT_SETS = [names for n in (1, 2, 3) for names in itertools.combinations(ELAN_FORMATS, n)]


@pytest.fixture
def read_rows(tmp_path):
    def read(rows, *arguments):
        text = (
            rows
            if isinstance(rows, str)
            else "".join("\t".join(map(str, row)) + "\n" for row in rows)
        )
        (tmp_path / "labels.txt").write_text(text)
        return [interval[:3] for interval in read_labels(tmp_path / "labels.txt", *arguments)]

    return read


def test_point_labels_are_skipped_with_a_note(read_rows):
    with collect_notes() as notes:
        assert read_rows([INTERVALS[0], (2, 2, "cough"), (9, 9, "door"), INTERVALS[1]]) == INTERVALS
    assert [note.text for note in notes] == ["2 point label(s) are skipped, the first in row 2"]


def format_raven(*columns):
    header = ["Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)"]
    return [[*header, *columns]] + [
        [number, view, 1, start_s, end_s, 0.0, *[label] * len(columns)]
        for number, (start_s, end_s, label) in enumerate(INTERVALS, 1)
        for view in ("Waveform 1", "Spectrogram 1")
    ]


def test_raven_label_column_is_found_or_asked_for(read_rows):
    assert read_rows(format_raven("Notes", "Annotation")) == INTERVALS
    assert read_rows(format_raven("Brushed Area")) == INTERVALS
    with pytest.raises(InputError, match=r"\(area, notes\): name one in .* tier"):
        read_rows(format_raven("Area", "Notes"))
    assert read_rows(format_raven("Area", "Notes"), "Area") == INTERVALS


def test_raven_table_of_several_files_is_split_by_file_offset(read_rows):
    header = ["Begin Time (s)", "End Time (s)", "Annotation", "Begin Path", "File Offset (s)"]
    rows = [header, [1, 2, "other", "C:\\day 1\\a.wav", 1]]
    rows += [[100 + start, 100 + end, label, "C:\\b.wav", start] for start, end, label in INTERVALS]
    assert read_rows(rows, "", "b.wav") == INTERVALS
    with pytest.raises(InputError, match="none is named 'c'"):
        read_rows(rows, "", "c.wav")
    with pytest.raises(InputError, match="File Offset"):
        read_rows([row[:-1] for row in rows], "", "b.wav")


def format_times(times_s, formats):
    return [ELAN_FORMATS[name](time_s) for time_s in times_s for name in formats]


@pytest.mark.parametrize("formats", FORMAT_SETS)
@pytest.mark.parametrize(("participant", "time_count"), [([""], 3), (["12"], 2), ([], 3)])
def test_elan_row_per_annotation(read_rows, formats, participant, time_count):
    rows = [['"#file:///a.eaf -- Friday, March 1, 2024"'], []]
    for tier, (start_s, end_s, label) in itertools.product(["area", "speech"], INTERVALS):
        times = format_times([start_s, end_s, end_s - start_s][:time_count], formats)
        rows.append([tier, *participant, *times, label if tier == "area" else "words"])
    assert read_rows(rows, "area") == read_rows(rows[:4]) == INTERVALS
    resaved = "Session 1\n" + "".join(";".join(row) + "\n" for row in rows[2:])
    assert read_rows(resaved, "area") == INTERVALS
    with pytest.raises(InputError, match=r"several tiers .*\(area, speech\)"):
        read_rows(rows)


@pytest.mark.parametrize("formats", FORMAT_SETS)
@pytest.mark.parametrize("second", ["End Time", "Duration"])
def test_elan_column_per_tier(read_rows, formats, second):
    header = [f"{time} - {name}" for time in ("Begin Time", second) for name in formats]
    rows = [[*header, "default", "Brushed Area", "File"]]
    for start_s, end_s, label in INTERVALS:
        times = format_times([start_s, end_s - start_s * (second == "Duration")], formats)
        rows.append([*times, "", label, "a.eaf"])
    assert read_rows(rows) == read_rows(rows, "Brushed Area") == INTERVALS


def test_eaf_with_a_dependent_tier_and_time_origins(read_rows):
    def format_tier(name, tag, attributes):
        annotations = (
            f'<ANNOTATION><{tag} ANNOTATION_ID="{name}{index}" {attributes.format(index)}>'
            f"<ANNOTATION_VALUE>{interval[2]}</ANNOTATION_VALUE></{tag}></ANNOTATION>"
            for index, interval in enumerate(INTERVALS)
        )
        return f'<TIER TIER_ID="{name}">{"".join(annotations)}</TIER>'

    slots = (
        f'<TIME_SLOT TIME_SLOT_ID="{edge}{index}" TIME_VALUE="{round(time_s * 1000) - 200}"/>'
        for index, interval in enumerate(INTERVALS)
        for edge, time_s in zip("se", interval[:2], strict=True)
    )
    text = (
        '<?xml version="1.0" encoding="UTF-8"?><ANNOTATION_DOCUMENT><HEADER>'
        '<MEDIA_DESCRIPTOR MEDIA_URL="file:///day%201.wav" TIME_ORIGIN="200"/>'
        '<MEDIA_DESCRIPTOR MEDIA_URL="file:///camera.mp4"/>'
        f"</HEADER><TIME_ORDER>{''.join(slots)}</TIME_ORDER>"
        + format_tier("a", "ALIGNABLE_ANNOTATION", 'TIME_SLOT_REF1="s{0}" TIME_SLOT_REF2="e{0}"')
        + format_tier("b", "REF_ANNOTATION", 'ANNOTATION_REF="a{0}"')
        + "</ANNOTATION_DOCUMENT>"
    )
    assert read_rows(text, "a", "day 1.wav") == read_rows(text, "b", "day 1.wav") == INTERVALS
    np.testing.assert_allclose(read_rows(text, "a", "camera.mp4")[0][:2], [0.05, 3.8])
    with pytest.raises(InputError, match="different time origins"):
        read_rows(text, "a", "other.wav")
    with pytest.raises(InputError, match="damaged ELAN file"):
        read_rows(text[:-30])


def test_skipped_files_of_a_directory_are_named(tmp_path):
    for name in ("a.wav", "a.txt", "b.au", "c.xyz"):
        (tmp_path / name).touch()
    (tmp_path / "set.csv").write_text("file,user,labels\na.wav,ann,a.txt\n")
    with collect_notes() as notes:
        assert [recording.name for recording in find_recordings([tmp_path])] == ["a", "b"]
        read_datasets([tmp_path], [], 2)
    assert "skipped: a.txt, c.xyz, set.csv." in notes[0].text
    assert "skipped: b.au, c.xyz." in notes[1].text
