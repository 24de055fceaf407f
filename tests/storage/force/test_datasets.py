import pytest

from voxmill.errors import InputError
from voxmill.storage.force.datasets import RecordingSource, find_recordings
from voxmill.storage.force.teeth import CLASSES, is_same_jaw, is_same_or_adjacent, parse_tooth
from voxmill.storage.notes import collect_notes

RECORDING = "File,run 1\ntime,Fx,Fy,Fz,Tx,Ty,Tz\n"


def test_every_fdi_number_has_its_class_and_side():
    kinds = ["incisor", "incisor", "cuspid", "bicuspid", "bicuspid", "molar", "molar"]
    quadrants = [("upper", "right"), ("upper", "left"), ("lower", "left"), ("lower", "right")]
    for quadrant, (jaw, side) in enumerate(quadrants, 1):
        for position, kind in enumerate(kinds, 1):
            assert parse_tooth(f"{quadrant}{position}") == (f"{jaw}_{kind}", side)
            assert parse_tooth(f"{jaw[0].upper()}{position}") == (f"{jaw}_{kind}", "")
    assert {parse_tooth(text) for text in ("3.6", "36.0", "ll6")} == {("lower_molar", "left")}


@pytest.mark.parametrize("text", ["6", "19", "10", "55", "U0", "38", "molar", "116"])
def test_unknown_teeth_are_refused(text):
    with pytest.raises(ValueError, match=text):
        parse_tooth(text)


def test_neighbours_share_a_jaw():
    assert [c for c in CLASSES if is_same_or_adjacent("upper_molar", c)] == list(CLASSES[2:4])
    assert [c for c in CLASSES if is_same_jaw("lower_cuspid", c)] == list(CLASSES[4:])


def test_a_bad_row_fails_alone_and_a_side_never_comes_from_the_tooth(tmp_path):
    table = tmp_path / "set.csv"
    table.write_text("File;Tooth;Side\na.csv;26;L\nb.csv;26;\nc.csv;99;R\nd.csv;11;up\n;11;\n")
    listing = find_recordings([table], RecordingSource(""), require_labels=True)
    assert [case.source.side for case in listing.cases[:2]] == ["left", ""]
    assert listing.notes == [
        f"{table}: row 3: tooth 26 is on the left; without a side it is not mirrored"
    ]
    causes = [
        "row 4: c.csv: unknown tooth '99'",
        "row 5: d.csv: the side is 'up'",
        "row 6: the file",
    ]
    for case, cause in zip(listing.cases[2:], causes, strict=True):
        assert case.error.startswith(f"{table}: {cause}")
    assert not find_recordings([table], RecordingSource(""), require_labels=False).cases[2].error


def test_na_is_a_name_except_in_optional_columns(tmp_path):
    (tmp_path / "set.csv").write_text("file,label,group,side,pose,calibration\nNA,NA,NA,NA,NA,-\n")
    (case,) = find_recordings([tmp_path], RecordingSource(""), require_labels=True).cases
    assert case == ("NA", "NA", RecordingSource(str(tmp_path / "NA")), "NA", "NA", "")


def test_directories_are_searched_and_a_table_replaces_its_subtree(tmp_path):
    for name in ("a/1.csv", "b/1.dat", "b/README.txt", "b/._1.dat", "c/2.csv", "c/2_pose.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(RECORDING)
    (tmp_path / "c/list.csv").write_text("file,pose\n2.csv,2_pose.csv\n")
    (tmp_path / "predictions.csv").write_text("file,predicted\nold.csv,x\n")
    cases = find_recordings([tmp_path], RecordingSource(""), require_labels=False).cases
    poses = {case.name: case.source.pose for case in cases}
    assert poses == {"a_1": "", "b_1": "", "2": str(tmp_path / "c/2_pose.csv")}


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        (["file,group\na.csv,1\n"], "no tooth or label column"),
        (["file,tooth\n"], "lists no recordings"),
        (["time,Fx\n0,1\n"], "no header row names the column.* file"),
        (["file,tooth\na.csv,11\n", "file,label\nb.csv,x\n"], "has a label column, unlike"),
    ],
)
def test_tables_without_usable_labels_are_refused(tmp_path, tables, cause):
    paths = [tmp_path / f"{number}.csv" for number in range(len(tables))]
    for path, text in zip(paths, tables, strict=True):
        path.write_text(text)
    with pytest.raises(InputError, match=cause):
        find_recordings(paths, RecordingSource(""), require_labels=True)


def test_pose_and_calibration_files_are_not_recordings(tmp_path):
    paths = [tmp_path / name for name in ("run.csv", "pose.csv", "sensor.txt")]
    for path in paths:
        path.write_text(RECORDING)
    cases = find_recordings(
        [tmp_path], RecordingSource("", *map(str, paths[1:])), require_labels=False
    ).cases
    assert [case.source for case in cases] == [RecordingSource(*map(str, paths))]


def list_teeth(directory, rows, numbering=None):
    lines = (f"{index}.csv,{row}\n" for index, row in enumerate(rows))
    (directory / "set.csv").write_text("file,tooth,side\n" + "".join(lines))
    with collect_notes() as notes:
        return find_recordings(
            [directory / "set.csv"], RecordingSource(""), True, numbering
        ).cases, notes


def test_universal_numbers_map_to_their_classes(tmp_path):
    cases, _ = list_teeth(tmp_path, range(1, 34), "universal")
    half = ["", "molar", "molar", "bicuspid", "bicuspid", "cuspid", "incisor", "incisor"]
    expected = [
        kind and f"{jaw}_{kind}" for jaw in ("upper", "lower") for kind in half + half[::-1]
    ]
    assert [case.label for case in cases] == [*expected, ""]
    assert "third molar" in cases[16].error
    assert "Universal number" in cases[32].error
    sides = [parse_tooth(text, "universal").side for text in ("8", "#9", "24", "25.0")]
    assert sides == ["right", "left", "left", "right"]


@pytest.mark.parametrize(
    "rows", [range(1, 33), [14, 21, 30], ["#14", "#31"], ["14,left", "31,right", "22,left"]]
)
def test_table_of_universal_numbers_is_refused_as_a_whole(tmp_path, rows):
    with pytest.raises(InputError, match=r"Universal .* --tooth-numbering universal"):
        list_teeth(tmp_path, rows)
    assert len(list_teeth(tmp_path, rows, "fdi")[0]) == len(rows)


def test_typo_among_fdi_numbers_fails_alone_and_ambiguity_is_noted(tmp_path):
    cases, notes = list_teeth(tmp_path, [36, 46, 6, 14])
    assert ([bool(case.error) for case in cases], notes) == ([False, False, True, False], [])
    assert "read as FDI" in list_teeth(tmp_path, [14, 26])[1][0].text


@pytest.mark.parametrize(
    ("table", "skipped"),
    [
        ("", "README.txt, c.xlsx, d.bag"),
        ("file\na.csv\n", "README.txt, b.lvm, c.xlsx, d.bag, more/e.mat"),
    ],
)
def test_skipped_files_of_a_directory_are_named(tmp_path, table, skipped):
    (tmp_path / "more").mkdir()
    for name in ("a.csv", "b.lvm", "c.xlsx", "d.bag", "more/e.mat", "README.txt", ".DS_Store"):
        (tmp_path / name).write_text(RECORDING)
    if table:
        (tmp_path / "set.csv").write_text(table)
    with collect_notes() as notes:
        find_recordings([tmp_path], RecordingSource(""), require_labels=False)
    assert [note.text.partition("skipped: ")[2].partition(". To")[0] for note in notes] == [skipped]
