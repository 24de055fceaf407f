"""Bulk parsing, and its agreement with parsing cell by cell."""

import pytest

from voxmill.errors import InputError
from voxmill.storage.tables.bulk_parsing import parse_regular_rows
from voxmill.storage.tables.numeric import find_numeric_table


def read_columns(text):
    table = find_numeric_table("a.csv", {"": text}, lambda header: "a" in header)
    return table.read((0, 1), None).tolist()


@pytest.mark.parametrize("terminator", [b"\n", b",\r\n"])
def test_times_of_day_are_parsed_in_bulk(terminator):
    body = b"1.5, 0:00:59.5" + terminator + b"2.5, 0:01:01" + terminator
    values = parse_regular_rows(body, 2, (1, 0), ",", ".", time_column=1)
    assert values.tolist() == [[59.5, 61], [1.5, 2.5]]


def test_value_after_a_trailing_separator_is_refused():
    with pytest.raises(InputError, match="row 3: 3 cells for 2 columns"):
        read_columns('a,b\n"1",2,\n3,4,5\n')


def test_quoted_cell_may_span_lines():
    assert read_columns('a,b,c\n1,2,"x\ny"\n3,4,z\nEnd\n') == [[1, 3], [2, 4]]


def test_unclosed_quote_does_not_drop_rows():
    with pytest.raises(InputError, match="row 3: a closing quote is missing"):
        read_columns('a,b,c\n1,2,x\n3,4,"y\n5,6,z\n')
