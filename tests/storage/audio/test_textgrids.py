"""The cases in which praatio alone would return wrong intervals, or none."""

import pytest
from praatio import textgrid

from voxmill.errors import InputError
from voxmill.storage.audio.label_tracks import read_labels

INTERVALS = [(0.25, 1.0, "upper"), (1.0, 2.5, 'a "b"'), (3.0, 4.0, "item [2]")]


@pytest.fixture(params=["short_textgrid", "long_textgrid"])
def path(request, tmp_path):
    grid = textgrid.Textgrid()
    grid.addTier(textgrid.PointTier("events", [(0.5, "click")], 0, 4))
    grid.addTier(textgrid.IntervalTier("area", INTERVALS, 0, 4))
    grid.save(str(tmp_path / "a.TextGrid"), request.param, includeBlankSpaces=True)
    return tmp_path / "a.TextGrid"


def read_intervals(path):
    return [interval[:3] for interval in read_labels(path)]


@pytest.mark.parametrize("terminator", ["\n", "\r\n", "\r", " \n\n"])
def test_line_terminators_are_irrelevant(path, terminator):
    path.write_text(terminator.join(path.read_text().splitlines()), newline="")
    assert read_intervals(path) == INTERVALS


def test_time_with_an_exponent_is_read(path):
    path.write_text(path.read_text().replace("0.25", "5e-05"))
    assert read_intervals(path) == [(5e-5, 1.0, "upper"), *INTERVALS[1:]]


def test_negative_time_keeps_its_sign(path):
    path.write_text(path.read_text().replace("0.25", "-0.25"))
    with pytest.raises(InputError, match=r"runs from -0\.25 to 1 s"):
        read_labels(path)


def test_truncation_at_any_offset_is_refused(path):
    text = path.read_text().rstrip()
    for length in range(text.index("Object"), len(text)):
        path.write_text(text[:length])
        with pytest.raises(InputError, match="not a complete TextGrid"):
            read_labels(path)
