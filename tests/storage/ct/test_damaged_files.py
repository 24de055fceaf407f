"""Every CT reader on damaged bytes, and on headers that declare too large a size."""

import json
import struct
import subprocess
import sys

import nibabel
import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

from tests.jobs.files import AFFINE, write_image
from tests.storage.ct.dicom_writer import write_rtstruct, write_seg, write_series
from tests.storage.ct.reading import read_labels, read_whole
from tests.storage.ct.test_dicom_labels import make_square
from voxmill.errors import InputError
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.ct.labels.slicer import Organ, write_segments

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LABELS = (np.random.default_rng(0).random((3, 5, 7)) < 0.5).astype(np.uint8)
SCANS = ["a.nii", "a.nrrd", "a.mha", "ct/0001.dcm"]
NAMED = ["a.seg.nrrd", "seg.dcm", "rs.dcm", "rs-delimited.dcm"]


@pytest.fixture
def files(tmp_path):
    for name in SCANS[:3]:
        write_image(tmp_path / name, LABELS)
    write_seg(tmp_path / "seg.dcm", write_series(tmp_path / "ct", LABELS, AFFINE), LABELS, "a")
    grid, organs = Grid(LABELS.shape, AFFINE), [Organ(1, "a", (0, 0, 0))]
    write_segments(tmp_path / "a.seg.nrrd", grid, np.uint8, [LABELS], organs)
    contours = {"a": [make_square(z, 1, 1, 3, AFFINE) for z in range(3)]}
    dataset = pydicom.dcmread(write_rtstruct(tmp_path / "rs.dcm", contours))
    for element in dataset.iterall():
        element.is_undefined_length = element.VR == "SQ"
    dataset.save_as(tmp_path / "rs-delimited.dcm")
    return tmp_path


def read_file(directory, name):
    if name in SCANS:
        return read_whole(directory / name.partition("/")[0])
    return read_labels(directory / name, directory / "a.nii", {"a": 1})


@pytest.mark.parametrize("name", NAMED)
def test_truncated_labels_are_refused_unless_nothing_is_lost(files, name):
    content, whole = (files / name).read_bytes(), read_file(files, name)
    assert whole.any()
    for length in range(0, len(content), 11):
        (files / name).write_bytes(content[:length])
        try:
            np.testing.assert_array_equal(read_file(files, name), whole)
        except InputError as error:
            assert name in error.path


@pytest.mark.parametrize("name", SCANS + NAMED)
def test_corruption_gives_voxels_or_an_input_error_without_output(files, name, capfd):
    content = (files / name).read_bytes()
    bytes_ = st.sampled_from(b"\0\xff\x7f 9-e.\n\\")

    @settings(max_examples=40)
    @given(st.randoms(use_true_random=True), st.lists(bytes_, min_size=1, max_size=3))
    def check(random, values):
        damaged = bytearray(content)
        for value in values:
            damaged[random.randrange(len(content))] = value
        (files / name).write_bytes(damaged)
        try:
            assert np.isfinite(read_file(files, name)).all()
        except InputError as error:
            assert str(files) in error.path

    check()
    assert capfd.readouterr().err == ""


LIMITED_SCRIPT = """
import json, resource, sys, tracemalloc
import nibabel, psutil, pydicom, SimpleITK
from pathlib import Path
from tests.storage.ct.reading import read_labels, read_whole
from voxmill.errors import InputError
import voxmill.storage.ct.labels.dicom_files

cap = psutil.Process().memory_info().vms + 2**28
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
tracemalloc.start()
causes = {}
for path in sorted(Path(sys.argv[1]).iterdir()):
    try:
        read_labels(path, Path(sys.argv[2]), {"a": 1}) if "seg" in path.name else read_whole(path)
    except InputError as error:
        causes[path.name] = error.cause
print(json.dumps([causes, tracemalloc.get_traced_memory()[1]]))
"""


def test_oversized_headers_are_refused_before_allocation(files, data):
    """30,000 voxels a side are beyond the limits. 2,000 are within them, but not in the file."""
    directory = files / "claims"
    directory.mkdir()
    for side in 30_000, 2_000:
        header = nibabel.load(files / "a.nii").header
        header.set_data_shape([side] * 3)
        (directory / f"{side}.nii").write_bytes(header.binaryblock + bytes(99))
        with nibabel.openers.Opener(directory / f"{side}.nii.gz", "wb") as stream:
            stream.write(header.binaryblock + bytes(99))
        for name in "a.nrrd", "a.mha", "a.seg.nrrd":
            content = (files / name).read_bytes().replace(b"7 5 3", b"%d %d %d" % ((side,) * 3))
            (directory / f"{side}{name}").write_bytes(content)
        layered = (data / "ct/formats/slicer/SegmentationOverlapping.seg.nrrd").read_bytes()
        layered = layered.replace(b"sizes: 2 ", b"sizes: %d " % side).replace(b"=ribs", b"=a")
        (directory / f"{side}layers.seg.nrrd").write_bytes(layered)
        for name, path, packed in [
            ("plain", files / "ct/0001.dcm", False),
            ("packed", files / "ct/0001.dcm", True),
            ("frames", data / "ct/formats/multiframe/eCT_Supplemental.dcm", True),
            ("seg", files / "seg.dcm", False),
        ]:
            dataset = pydicom.dcmread(path)
            if packed:
                dataset.compress(uid.RLELossless)
            if name == "frames":
                dataset.NumberOfFrames = side**2 if side > 2_000 else side
            elif name != "packed" or side > 2_000:
                dataset.Rows = dataset.Columns = side
            else:
                continue  # A single compressed slice within the limits may well be this small.
            dataset.save_as(directory / f"{side}{name}.dcm")

    for suffix, marker, offset, size in [
        ("50", b"\xff\xc0", 5, ">HH"),
        ("70", b"\xff\xc3", 5, ">HH"),
        ("80", b"\xff\xf7", 5, ">HH"),
        ("90", b"\xff\x51", 6, ">II"),
    ]:
        (path,) = data.glob(f"ct/formats/transfer-syntaxes/*.4.{suffix}.dcm")
        content = bytearray(path.read_bytes())
        start = content.index(marker, content.index(pydicom.dcmread(path).PixelData))
        struct.pack_into(size, content, start + offset, 12_000, 12_000)
        (directory / f"jpeg{suffix}.dcm").write_bytes(content)

    command = [sys.executable, "-c", LIMITED_SCRIPT, directory, files / "a.nii"]
    causes, peak_bytes = json.loads(
        subprocess.check_output(command, cwd=__file__.rpartition("tests")[0])
    )
    assert sorted(causes) == sorted(path.name for path in directory.iterdir())
    for name, cause in causes.items():
        expected = ["the limits are"] if "30000" in name else ["truncated", "declares", "2 frames"]
        expected += ["claims 144,000,000 pixels"] * ("jpeg" in name)
        assert any(words in cause for words in expected), name
    assert peak_bytes < 2**24
