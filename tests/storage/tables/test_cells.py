"""Numbers, times and formulas in cells, and the parsers of rows of numbers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from voxmill.storage.tables import cells
from voxmill.storage.tables.numeric import find_numeric_table
from voxmill.storage.tables.short_decimals import parse_short_decimals

LOCALES = [(".", ""), (".", ","), (".", "'"), (",", ""), (",", "."), (",", "\N{NO-BREAK SPACE}")]


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from(LOCALES))
def test_numbers_of_any_locale(hundredths, locale):
    local = str.maketrans(dict(zip(".,", locale, strict=True)))
    written = [f"{value / 100:,.2f}".translate(local) for value in hundredths]
    mark = cells.detect_decimal_mark(written)
    assert [cells.parse_number(value, mark) for value in written] == [
        value / 100 for value in hundredths
    ]


@pytest.mark.parametrize(
    ("written", "mark"),
    [
        ("512 1,162 0,5", ","),
        ("512 1,162 0.5", "."),
        ("1,162 2,500", ","),
        ("1,162 1,000,000", "."),
    ],
)
def test_other_cells_disambiguate_a_comma(written, mark):
    assert cells.detect_decimal_mark(written.split()) == mark


def test_comma_among_integers_is_ambiguous():
    with pytest.raises(ValueError, match="1,162"):
        cells.detect_decimal_mark(["512", "1,162"])


@pytest.mark.parametrize("cell", ["1,5", "1_000", "12 34", "1.2.3", "(3)", "about 1", "", "-"])
def test_non_numbers_are_rejected(cell):
    with pytest.raises(ValueError, match="not a number"):
        cells.parse_number(cell)


@pytest.mark.parametrize(
    "timestamps",
    [
        ("2024-02-29T23:59:59.5Z", "2024-03-01T01:00:01+01:00"),
        ("29/02/2024 23:59:59.500", "01/03/2024 00:00:01.000"),
        ("2/29/2024 11:59:59.5 PM", "3/1/2024 12:00:01 AM"),
        ("29.02.2024 9:59:59,5", "29.02.2024 10:00:01,0"),
        ("1 Mar 2024 11:59:59.5 am", "1 Mar 2024 12:00:01 pm"),
        ("0:00:59.5", "0:01:01"),
    ],
)
def test_clock_times(timestamps):
    assert np.diff(list(cells.parse_timestamps(timestamps))) == 1.5


@pytest.mark.parametrize("timestamp", ["14:05:09:12", "1.3.2024 14:05:09:12"])
def test_a_fourth_part_of_a_time_is_not_taken_for_seconds(timestamp):
    with pytest.raises(ValueError, match="not a time"):
        list(cells.parse_timestamps([timestamp]))


def parse_text(text, width, columns, separator=",", mark="."):
    return parse_short_decimals(text.encode(), width, columns, separator, mark)


short_decimals = st.builds(
    lambda sign, digits, index, power: (
        f"{sign}{digits[:index]}.{digits[index:]}".rstrip(".") + power
    ),
    st.sampled_from(["", "-", "+"]),
    st.integers(0, 10**15).map(str),
    st.integers(0, 15),
    st.sampled_from(["", "", "e3", "E-06", "e+20"]),
)


@given(
    st.lists(
        st.tuples(short_decimals, st.sampled_from(["link", "7"]), short_decimals),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from([(",", "."), (", ", "."), (";", ","), ("\t", ","), ("  ", ".")]),
    st.sampled_from(["\n", "\r\n", " \n"]),
    st.booleans(),
)
def test_short_decimals_match_python_float(rows, marks, terminator, is_terminated):
    separator, mark = marks
    text = (
        terminator.join(separator.join(row).replace(".", mark) for row in rows)
        + terminator * is_terminated
    )
    expected = np.array([[float(row[column]) for row in rows] for column in (2, 0)])
    assert parse_text(text, 3, (2, 0), separator[0], mark).tobytes() == expected.tobytes()


@settings(max_examples=400)
@given(st.lists(st.sampled_from([*'19.,,-e\n\r "#', "9" * 9, "1,2\n", "e22"]), max_size=9))
def test_short_decimal_parser_is_correct_or_returns_none(fragments):
    text = "".join(fragments)
    if (values := parse_text(text, 2, (0, 1))) is not None:
        lines = [line.rstrip(", ").split(",") for line in text.splitlines()]
        assert values.T.tolist() == [list(map(float, line)) for line in lines]


@given(
    st.lists(st.lists(st.floats(-1e9, 1e9), min_size=3, max_size=3), min_size=1, max_size=4),
    st.sampled_from(["{!r}", "{:.4f}", "{:.18e}", '"{:.2f}"']),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), (" ", ".")]),
    st.sampled_from(["", "# a remark\n", "\n"]),
)
def test_bulk_and_cell_parsers_agree(rows, format_string, marks, between):
    separator, mark = marks
    written = [[format_string.format(value) for value in row] for row in [[0.5] * 3, *rows]]
    lines = [separator.join(row).replace(".", mark) + "\n" for row in [list("abc"), *written]]
    table = find_numeric_table("a.txt", {"": between.join(lines)}, lambda header: "a" in header)
    values = table.read((1, 2), None)
    assert values.T.tolist() == [[float(cell.strip('"')) for cell in row[1:]] for row in written]
