"""Every kind of table, kept as .xlsx."""

import datetime

import numpy as np
import openpyxl
import pytest

from voxmill.errors import InputError
from voxmill.storage.audio.datasets import read_datasets
from voxmill.storage.audio.label_tracks import read_labels
from voxmill.storage.force.calibrations import read_calibration
from voxmill.storage.force.datasets import RecordingSource, find_recordings
from voxmill.storage.force.recordings import read_recording
from voxmill.storage.tables.reader import read_table

HEADER = ["time", "Fx", "Fy", "Fz", "Tx", "Ty", "Tz"]


def create_workbook(**sheets):
    workbook_file = openpyxl.Workbook()
    workbook_file.remove(workbook_file.active)
    for name, rows in sheets.items():
        sheet = workbook_file.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return workbook_file


def save_workbook(workbook_file, path):
    workbook_file.save(path)
    return path


def test_cells_are_read_as_the_sheet_shows_them(tmp_path):
    cells = ["007", 7, 7.0, 3.6, "NA", True, datetime.date(2024, 3, 1), 'a, "b"; c', "two\nlines"]
    rows = [["Study 4, by site"], [], [None, " Case "], *([None, cell] for cell in cells)]
    workbook_file = create_workbook(Notes=[["Ask Ann"]], Cases=rows)
    workbook_file["Cases"]["B5"].number_format = "000"
    workbook_file["Cases"]["F6"] = workbook_file["Cases"]["F20"] = "a remark"
    actual = read_table(save_workbook(workbook_file, tmp_path / "set.xlsx"), ["case"])
    displayed = ["007", "007", "7", "3.6", "NA", "TRUE", "2024-03-01", 'a, "b"; c', "two lines"]
    assert [(row.number, row.get_text("case")) for row in actual] == list(enumerate(displayed, 4))


def test_two_matching_sheets_are_refused_until_one_is_hidden(tmp_path):
    workbook_file = create_workbook(Old=[["file"], ["a"]], New=[["file"], ["b"]])
    with pytest.raises(InputError, match="sheets 'Old', 'New' each have a matching table: hide"):
        read_table(save_workbook(workbook_file, tmp_path / "set.xlsx"), ["file"])
    workbook_file.active, workbook_file["Old"].sheet_state = 1, "hidden"
    assert (
        read_table(save_workbook(workbook_file, tmp_path / "set.xlsx"), ["file"])[0].get_text(
            "file"
        )
        == "b"
    )


def test_merged_cell_fills_its_rows_and_a_formula_needs_a_cached_value(tmp_path):
    rows = [["a", 36, "p1"], ["b", 11], ["c", 47, "=A4"], ["d", 21, "#REF!"], ["e", 21]]
    workbook_file = create_workbook(Cases=[["file", "tooth", "group"], *rows])
    workbook_file["Cases"].merge_cells("C2:C3")
    cases = find_recordings(
        [save_workbook(workbook_file, tmp_path / "set.xlsx")], RecordingSource(""), True
    ).cases
    assert [(case.label, case.group) for case in cases if not case.error] == [
        *(("lower_molar", "p1"), ("upper_incisor", "p1"), ("upper_incisor", ""))
    ]
    assert "row 4: the group cell is #UNCOMPUTED!" in cases[2].error
    assert "row 5: the group cell is #REF!" in cases[3].error


def test_text_table_takes_precedence_over_a_workbook(tmp_path):
    columns = ["file", "user", "labels", "label"]
    save_workbook(create_workbook(Cases=[columns, ["book", 7, "x", "y"]]), tmp_path / "set.xlsx")
    (tmp_path / "~$set.xlsx").write_bytes(b"\x03Ann" + bytes(160))
    for name in ("book", "export"):
        assert read_datasets([tmp_path], [], 2)[0].name == name
        assert find_recordings([tmp_path], RecordingSource(""), True).cases[0].name == name
        (tmp_path / "set.csv").write_text(",".join(columns) + "\nexport,7,x,y\n")


def test_workbooks_are_recordings_only_where_nothing_else_is(tmp_path):
    save_workbook(create_workbook(Run=[HEADER]), tmp_path / "a.xlsx")
    for expected in "ab":
        assert [c.name for c in find_recordings([tmp_path], RecordingSource(""), False).cases] == [
            expected
        ]
        (tmp_path / "b.csv").write_text(",".join(HEADER))


@pytest.mark.parametrize("start", [0.0, datetime.datetime(2024, 3, 1, 23, 59, 59)])
def test_a_recording(tmp_path, start):
    step = datetime.timedelta(seconds=0.05) if start else 0.05
    wrench = np.random.default_rng(0).normal(0, 5, (9, 6))
    rows = [[start + n * step, *row] for n, row in enumerate(wrench.tolist())]
    workbook_file = create_workbook(Gains=[[1, 2, 3]] * 3, Run=[["Sensor 7"], HEADER, *rows])
    time_s, values = read_recording(str(save_workbook(workbook_file, tmp_path / "run.xlsx"))).wrench
    np.testing.assert_allclose(time_s, np.arange(9) / 20, atol=1e-6)
    np.testing.assert_allclose(values, wrench.T, rtol=1e-14)


@pytest.mark.parametrize("above", [[], [["Start", "End", "Label"]]])
def test_a_label_track(tmp_path, above):
    workbook_file = create_workbook(Labels=[*above, [0, 1.5, "a, b"], [1.5, 3, 7]], Empty=[])
    actual = read_labels(save_workbook(workbook_file, tmp_path / "labels.xlsx"))
    assert [interval[:3] for interval in actual] == [(0, 1.5, "a, b"), (1.5, 3, "7")]


def test_a_calibration(tmp_path):
    workbook_file = create_workbook(
        Matrix=[[1, 0, 0, 0.125], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    )
    actual = read_calibration(str(save_workbook(workbook_file, tmp_path / "sensor.xlsx")))
    assert actual.wrench.offset_m.tolist() == [0.125, 0, 0]


def test_damage_is_named_or_changes_nothing(tmp_path):
    path = save_workbook(create_workbook(Cases=[["file"], ["a"]]), tmp_path / "set.xlsx")
    whole = path.read_bytes()
    flipped = [whole[:offset] + b"?" + whole[offset + 1 :] for offset in range(4, len(whole), 131)]
    refused = 0
    for content in [whole[:-30], b"\xd0\xcf\x11\xe0" + bytes(999), *flipped]:
        path.write_bytes(content)
        try:
            assert read_table(path, ["file"])[0].get_text("file") == "a"
        except InputError:
            refused += 1
    assert refused > 10
