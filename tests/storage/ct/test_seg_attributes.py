"""DICOM-SEG against PS3.3 C.8.20."""

import json
from contextlib import contextmanager

import numpy as np
import pydicom
import pytest
from pydicom.sr.codedict import codes

from tests.storage.ct.dicom_writer import make_code, write_seg, write_series
from tests.storage.ct.reading import read_labels
from tests.storage.ct.test_dicom import AFFINE, with_elements
from voxmill.errors import InputError
from voxmill.storage.ct.datasets import read_datasets
from voxmill.storage.ct.labels.readers import list_structure_entries

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LABELS = np.zeros((9, 5, 7), np.uint8)
LABELS[1:8:2, 1:3, 1:3], LABELS[3, 3:, 4:] = 1, 2


@contextmanager
def edit_segmentation(directory, kind="BINARY", names="ab", thickness_mm=2.5):
    """Write `LABELS` to seg.dcm and their scan to ct. Changes to the yielded data set are saved."""
    edit = with_elements(SliceThickness=thickness_mm)
    slices = write_series(directory / "ct", LABELS, AFFINE, edit=edit)
    dataset = pydicom.dcmread(write_seg(directory / "seg.dcm", slices, LABELS, names, kind))
    yield dataset
    dataset.save_as(directory / "seg.dcm")


def read_segments(directory, names="ab"):
    ids = {name: index for index, name in enumerate(names, 1)}
    return read_labels(directory / "seg.dcm", directory / "ct", ids)


def list_names(directory):
    return [entry.name for entry in list_structure_entries(directory / "seg.dcm", directory / "ct")]


@pytest.mark.parametrize("thickness_mm", [2.5, 5, 1])
@pytest.mark.parametrize(
    "removed", [["SpacingBetweenSlices"], ["SpacingBetweenSlices", "SliceThickness"]]
)
def test_omitted_frames_stay_empty(tmp_path, thickness_mm, removed):
    with edit_segmentation(tmp_path, thickness_mm=thickness_mm) as dataset:
        for keyword in removed:
            dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].pop(keyword, None)
    np.testing.assert_array_equal(read_segments(tmp_path), LABELS)


def test_frames_thicker_than_the_scans_slices_fill_them(tmp_path):
    with edit_segmentation(tmp_path) as dataset:
        measures = dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
        measures.pop("SpacingBetweenSlices", None)
        measures.SliceThickness = 5
    assert (read_segments(tmp_path) == 1).sum(axis=(1, 2)).tolist() == [4] * 8 + [0]


@pytest.mark.parametrize("in_anatomic_region", [False, True])
def test_laterality_separates_segments_with_one_label(tmp_path, in_anatomic_region):
    with edit_segmentation(tmp_path, names=["Kidney"] * 2) as dataset:
        sides = codes.SCT.Left, codes.SCT.Right
        for segment, side in zip(dataset.SegmentSequence, sides, strict=True):
            if in_anatomic_region:
                region = make_code(
                    codes.SCT.Kidney, AnatomicRegionModifierSequence=[make_code(side)]
                )
                segment.AnatomicRegionSequence = [region]
            else:
                property_type = segment.SegmentedPropertyTypeCodeSequence[0]
                property_type.SegmentedPropertyTypeModifierCodeSequence = [make_code(side)]
    (table := tmp_path / "cases.csv").write_text("image,labels\nct,seg.dcm\n")
    names = list(read_datasets([table]).label_names.values())
    assert names == ["Kidney left", "Kidney right"]
    np.testing.assert_array_equal(read_segments(tmp_path, names), LABELS)

    for labels, expected in [({"kidney": 4}, [4, 4]), ({"Kidney_R": 1, "Kidney_L": 2}, [2, 1])]:
        (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
        (case,) = read_datasets([table]).cases
        assert case.structures.ids == tuple(zip(names, expected, strict=True))


def test_property_type_separates_segments_with_one_label(tmp_path):
    with edit_segmentation(tmp_path, names=["Organ"] * 2) as dataset:
        types = codes.SCT.Liver, codes.SCT.Spleen
        for segment, code in zip(dataset.SegmentSequence, types, strict=True):
            segment.SegmentedPropertyTypeCodeSequence = [make_code(code)]
    np.testing.assert_array_equal(read_segments(tmp_path, ["Organ Liver", "Organ Spleen"]), LABELS)


def test_indistinguishable_segments_are_not_merged_by_default(tmp_path):
    with edit_segmentation(tmp_path, names="aa"), pytest.raises(InputError, match="2 structures"):
        read_segments(tmp_path, "a")


@pytest.mark.parametrize("marker", ["padding", "code", "label"])
def test_background_of_a_label_map_may_be_any_segment(tmp_path, marker):
    with edit_segmentation(tmp_path, "LABELMAP") as dataset:
        background, first, second = dataset.SegmentSequence
        background.SegmentNumber, first.SegmentNumber, second.SegmentNumber = 2, 0, 1
        dataset.PixelData = ((np.frombuffer(dataset.PixelData, np.uint8) + 2) % 3).tobytes()
        dataset.pop("PixelPaddingValue", None)
        if marker == "padding":
            dataset.add_new("PixelPaddingValue", "US", 2)
        if marker != "code":
            background.SegmentedPropertyTypeCodeSequence = [make_code(codes.SCT.Tissue)]
        if marker != "label":
            background.SegmentLabel = "Rest"
    assert list_names(tmp_path) == ["a", "b"]
    np.testing.assert_array_equal(read_segments(tmp_path), LABELS)


@pytest.mark.parametrize("kind", ["BINARY", "LABELMAP"])
@pytest.mark.parametrize(
    ("number", "cause"), [(7, "2, which is not described"), (1, "same Segment")]
)
def test_inconsistent_segment_numbers_are_refused(tmp_path, kind, number, cause):
    with edit_segmentation(tmp_path, kind) as dataset:
        dataset.SegmentSequence[-1].SegmentNumber = number
    with pytest.raises(InputError, match=cause):
        read_segments(tmp_path)


def test_fractional_segmentation_needs_its_maximum(tmp_path):
    with edit_segmentation(tmp_path, "FRACTIONAL") as dataset:
        del dataset.MaximumFractionalValue
    with pytest.raises(InputError, match="MaximumFractionalValue"):
        read_segments(tmp_path)


def test_binary_frames_padded_to_whole_bytes(tmp_path):
    with edit_segmentation(tmp_path) as dataset:
        bits = np.unpackbits(np.frombuffer(dataset.PixelData, np.uint8), bitorder="little")
        frames = bits[: dataset.NumberOfFrames * 35].reshape(-1, 35)
        dataset.PixelData = np.packbits(frames, axis=1, bitorder="little").tobytes()
    np.testing.assert_array_equal(read_segments(tmp_path), LABELS)
