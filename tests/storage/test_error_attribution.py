"""A bug in voxmill propagates as itself, and only a damaged file is reported as damaged."""

import io
import json
import zipfile

import numpy as np
import openpyxl
import pydicom
import pytest

from tests.jobs.files import AFFINE, write_image
from tests.storage.ct.dicom_writer import write_rtstruct, write_seg, write_series
from tests.storage.ct.reading import read_labels, read_whole
from tests.storage.ct.test_dicom_labels import make_square
from voxmill.errors import InputError
from voxmill.storage.force.calibrations import read_calibration
from voxmill.storage.model_files import pack_model, unpack_model
from voxmill.storage.store import Stage, Store
from voxmill.storage.store.arrays import StoredArray
from voxmill.storage.tables.workbooks import read_sheets

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LABELS = (np.random.default_rng(0).random((3, 5, 7)) < 0.5).astype(np.uint8)


@pytest.fixture
def directory(tmp_path):
    """One valid synthetic file of each format."""
    for name in ("a.nii", "a.nrrd", "a.mha"):
        write_image(tmp_path / name, LABELS)
    write_seg(tmp_path / "seg.dcm", write_series(tmp_path / "ct", LABELS, AFFINE), LABELS, "a")
    write_rtstruct(tmp_path / "rs.dcm", {"a": [make_square(z, 1, 1, 3, AFFINE) for z in range(3)]})
    workbook = openpyxl.Workbook()
    workbook.active.append(["case", 1])
    workbook.save(tmp_path / "a.xlsx")
    (tmp_path / "a.json").write_text('{"tooth_to_sensor_mm": [1, 2, 3]}')
    (tmp_path / "a.model").write_bytes(pack_model("test", {}, {"weights": LABELS}))
    return tmp_path


def read_file(path):
    if path.name in ("seg.dcm", "rs.dcm"):
        return read_labels(path, path.parent / "a.nii", {"a": 1})
    match path.suffix:
        case ".xlsx":
            return read_sheets(path.read_bytes(), path)
        case ".json":
            return read_calibration(str(path))
        case ".model":
            return unpack_model(path.read_bytes(), path, "test", lambda _, arrays: arrays)
    return read_whole(path)


@pytest.mark.parametrize(
    ("name", "function", "error_type"),
    [
        ("a.xlsx", "tables.workbooks.csv.writer", ValueError),
        ("a.xlsx", "tables.workbooks._format_cell", KeyError),
        ("ct", "ct.images.dicom_slices.read_frame_count", TypeError),
        ("ct", "ct.images.dicom_slices.read_frame_geometry", ValueError),
        ("rs.dcm", "ct.labels.rtstruct.fill_contours", IndexError),
        ("seg.dcm", "ct.labels.dicom_seg.encode_plane", AttributeError),
        ("a.nii", "ct.images.nifti.read_grid", ValueError),
        ("a.nrrd", "ct.images.text_headers._locate_data", KeyError),
        ("a.mha", "ct.images.text_headers._locate_data", ValueError),
        ("a.json", "force.calibrations._validate_transform", TypeError),
        ("a.model", "model_files._parse_array", ValueError),
    ],
)
def test_bug_propagates(directory, monkeypatch, name, function, error_type):
    def raise_bug(*_, **__):
        raise error_type("injected bug")

    read_file(directory / name)
    monkeypatch.setattr(f"voxmill.storage.{function}", raise_bug)
    with pytest.raises(error_type, match="injected bug"):
        read_file(directory / name)


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("a.xlsx", b"PK\x05\x06", b"PK\0\0", "is damaged"),
        ("a.nrrd", b"encoding:", b"encodin:", "header is damaged"),
        ("a.mha", b"NDims = 3", b"NDims = x", "header is damaged"),
        ("a.json", b"[1, 2, 3]", b"[1, 2, {}]", "not a calibration"),
        ("a.json", b"]}", b'], "pose": 7}', "not a calibration"),
        ("a.model", b"PK\x05\x06", b"PK\0\0", "damaged"),
    ],
)
def test_damaged_file_is_reported(directory, name, old, new, expected):
    path = directory / name
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(InputError, match=expected):
        read_file(path)


def test_malformed_sheet_in_valid_archive_is_reported(directory):
    with (
        zipfile.ZipFile(directory / "a.xlsx") as source,
        zipfile.ZipFile(content := io.BytesIO(), "w") as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"<v>1</v>", b"<v>one</v>"))
    with pytest.raises(InputError, match="is damaged"):
        read_sheets(content.getvalue(), "a.xlsx")


@pytest.mark.parametrize(
    ("keyword", "value"),
    [("Rows", None), ("Rows", [5, 5]), ("PixelSpacing", 1), ("RescaleSlope", [1, 1])],
)
def test_malformed_dicom_value_is_reported(directory, keyword, value):
    dataset = pydicom.dcmread(path := directory / "ct/0001.dcm")
    setattr(dataset, keyword, value)
    dataset.save_as(path)
    with pytest.raises(InputError, match="header is damaged"):
        read_whole(directory / "ct")


def test_failure_to_build_a_model_is_not_reported_as_damage():
    content = pack_model("test", {"size": 1}, {})
    with pytest.raises(InputError, match=r"raised TypeError.*voxmill bug") as raised:
        unpack_model(content, "a.model", "test", lambda description, _: json.loads(description))
    assert "damaged" not in str(raised.value)
    assert isinstance(raised.value.__cause__, TypeError)


def test_writing_the_wrong_shape_does_not_invalidate_a_stored_array(tmp_path):
    entry = Store.from_location(tmp_path).get_entry(Stage("test", 1))
    array = StoredArray(entry, LABELS.shape, "uint8", LABELS.shape)
    array.create()
    array.write((), LABELS)
    entry.write_record({"complete": True})
    with pytest.raises(ValueError, match="broadcast"):
        array.write((), LABELS.T)
    assert entry.read_record() == {"complete": True}
