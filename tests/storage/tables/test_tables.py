import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from voxmill.errors import InputError
from voxmill.storage.tables.reader import read_table

CLEAN = "case,image,not_contoured\n007,scans/Müller é.nii,a b\nNA,2.nii,\n"
EXPECTED = [("007", "scans/Müller é.nii", "a b"), ("NA", "2.nii", "")]


def read(tmp_path, content):
    path = tmp_path / "cases.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(path, ["case", "image"], ["not_contoured"])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n\n,,,,\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("case,image,not_contoured", ' Case,"IMAGE", Not contoured'),
        CLEAN.replace("2.nii,", "2.nii"),
        CLEAN.replace("007", '="007"'),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("NA", "case,image,not_contoured\nNA"),
        "Study 4, exported today\n\n" + CLEAN.replace(",", ";"),
    ],
)
def test_forms_that_spreadsheets_and_people_produce(tmp_path, content):
    rows = read(tmp_path, content)
    assert [
        (r.get_text("case"), r.get_text("image"), r.get_text("not_contoured")) for r in rows
    ] == EXPECTED


def test_cells_round_trip_with_any_separator(tmp_path):
    cell = st.text("ab07 ,;\"'|", min_size=1).map(lambda text: text.strip() or "x")

    @given(st.lists(st.tuples(cell, cell), max_size=4), st.sampled_from(",;\t|"), st.booleans())
    def check(records, separator, quote_all):
        text = io.StringIO()
        quoting = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
        csv.writer(text, delimiter=separator, quoting=quoting).writerows(
            [("case", "image"), *records]
        )
        rows = read(tmp_path, text.getvalue())
        assert [(row.get_text("case"), row.get_text("image")) for row in rows] == records

    check()


def test_paths_are_relative_to_the_table(tmp_path):
    (row,) = read(tmp_path, "case,image\n1,scans\\a.nii\n")
    assert row.get_path("image") == tmp_path / "scans" / "a.nii"


@pytest.mark.parametrize(("listed", "stored"), [("é", "e\u0301"), ("e\u0301", "é"), ("é", "é")])
def test_path_is_found_in_nfc_or_nfd(tmp_path, listed, stored):
    (tmp_path / f"{stored} 1.nii").write_text("scan")
    assert (
        read(tmp_path, f"case,image\n1,{listed} 1.nii\n")[0].get_path("image").read_text() == "scan"
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header row names the column"),
        ("case,picture\n1,2\n", "no header row names the column.* case, image: row 1 lacks image"),
        ("case,image,Image\n", "row 1: two columns are named image"),
        ("title\ncase,image\n\n1,a,b\n", "row 4: 3 cells under 2 columns"),
        ('case,image\n1,"a\n2,b\n', "row 2: .*closing quote"),
        ('case,image,notes\n1,a,"oops\n2,b,\n', "row 2: .*closing quote"),
        (bytes(range(256)) * 4, "not a text file"),
    ],
)
def test_errors_name_the_file_and_the_row(tmp_path, content, cause):
    with pytest.raises(InputError, match=rf"cases\.csv: {cause}"):
        read(tmp_path, content)
