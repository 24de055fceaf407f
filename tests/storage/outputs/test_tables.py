"""Escaping of formulas in written tables."""

import csv

from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from voxmill.storage.outputs.tables import write_table
from voxmill.storage.tables.reader import read_table


def test_csv_escapes_formulas_but_not_numbers(tmp_path):
    texts = ["=1+1", "+a", "-b", "@c", "\td", " =e", "f;=g", "-1", "+2.5", "a-b", None]
    columns = {"=name": texts, "value": [-1.5] * len(texts)}
    for name in ("out.csv", "out.parquet"):
        write_table(tmp_path / name, [columns] * 2)
    with (tmp_path / "out.csv").open() as file:
        header, *rows = csv.reader(file)
    safe = ["'=1+1", "'+a", "'-b", "'@c", "'\td", "' =e", "f;'=g", "-1", "+2.5", "a-b", ""]
    assert (header, rows) == (["'=name", "value"], [[text, "-1.5"] for text in safe] * 2)
    assert parquet.read_table(tmp_path / "out.parquet")["=name"].to_pylist() == texts * 2


@settings(max_examples=100)
@given(st.lists(st.text("=+-@';,\"a1", min_size=1, max_size=5), min_size=1, max_size=3))
def test_escaped_csv_round_trips(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "out.csv"
    write_table(path, [{"file": texts, "label": texts}])
    assert [row.get_text("file") for row in read_table(path, ["file"])] == texts
