"""CT jobs on files as hospitals have them. The scans are synthetic phantoms."""

import json
import logging
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import ngff_zarr
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import slicerio
from scipy import ndimage

from tests.jobs.files import assert_same_grid, compute_dice, read_image, write_image
from tests.storage.ct.dicom_writer import PATIENT_NAME, write_rtstruct, write_seg, write_series
from tests.storage.ct.reading import read_labels, read_whole
from voxmill import ct
from voxmill.cli.main import main
from voxmill.errors import NothingDoneError, ParameterError
from voxmill.jobs.ct.dataset import load_dataset
from voxmill.jobs.runner import open_runner
from voxmill.kernels.volume.phantoms import ORGAN_NAMES, phantom
from voxmill.storage.ct.datasets import read_datasets
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.ct.labels.slicer import Organ, write_segments
from voxmill.storage.filesystem import to_path

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SPACING = (8.0, 6.0, 6.0)
AFFINE = np.diag([*SPACING, 1])[[2, 1, 0, 3]]
RECIPE = ct.Plain(slic=ct.Slic(size_mm=16), forest=ct.Forest(trees=6))
SCAN, LABELS = phantom(0, spacing_mm=SPACING)
NAMES = ORGAN_NAMES | {1: "Leber \u00e4"}


def write_dataset(directory, rows, columns="image,labels"):
    directory.mkdir(exist_ok=True)
    (directory / "dataset.json").write_text(
        json.dumps({"labels": {n: i for i, n in NAMES.items()}})
    )
    (directory / "cases.csv").write_text("\n".join([columns, *rows]))
    return directory


def trace_contours(mask):
    """A contour around each run of voxels in a row."""
    for z, y in np.argwhere(mask.any(axis=2)):
        for left, right in np.flatnonzero(np.diff(mask[z, y], prepend=0, append=0)).reshape(-1, 2):
            corners = [(y, left), (y, right), (y + 1, right), (y + 1, left)]
            yield [(AFFINE @ (z, row - 0.5, column - 0.5, 1))[:3] for row, column in corners]


def select_slices(mask, count):
    """Select `count` slices around the widest, since each is a file to write and read."""
    start = max(0, mask.sum(axis=(1, 2)).argmax() - count // 2)
    return slice(start, start + count)


def create_editor(**elements):
    return lambda dataset, index: dataset.update(elements)


@pytest.fixture(scope="module")
def options(client, tmp_path_factory):
    return {"client": client, "store": tmp_path_factory.mktemp("store")}


@pytest.fixture(scope="module")
def label_formats(tmp_path_factory):
    """One patient, with the same labels in every form."""
    directory = tmp_path_factory.mktemp("forms")
    slices = write_series(directory / "ct", SCAN, AFFINE)
    write_image(directory / "s1/ct.nii.gz", SCAN, "RAS", SPACING)
    write_image(directory / "map.nii.gz", LABELS, spacing=SPACING)
    # As scripts do: floats, saved under a header of whole numbers.
    plain = nibabel.load(directory / "map.nii.gz")
    floats = nibabel.Nifti1Image(plain.get_fdata(), plain.affine, dtype=np.uint8)
    floats.to_filename(directory / "floats.nii")
    assert (nibabel.load(directory / "floats.nii").get_fdata() % 1).any()
    for label, name in NAMES.items():
        mask = (label == LABELS).astype(np.uint8)
        write_image(directory / f"s1/segmentations/{name}.nii.gz", mask, "RAS", SPACING)
    organs = [Organ(9 - label, name.upper(), (0, 0, 0)) for label, name in NAMES.items()]
    values = np.where(LABELS, 9 - LABELS, 0)
    write_segments(directory / "a.seg.nrrd", Grid(SCAN.shape, AFFINE), np.uint8, [values], organs)
    write_seg(
        directory / "seg.dcm", slices, LABELS, NAMES.values(), specific_character_set="ISO_IR 192"
    )
    contours = {name: list(trace_contours(label == LABELS)) for label, name in NAMES.items()}
    write_rtstruct(directory / "ct/rs.dcm", contours | {"PTV": contours["spleen"][:9]})
    return directory


@pytest.fixture(scope="module")
def model(label_formats, options):
    table = write_dataset(label_formats, ["ct,map.nii.gz"])
    return ct.train(table, label_formats / "model", RECIPE, **options).outputs[0]


@pytest.mark.parametrize(
    "row",
    [
        "ct,ct",
        "ct,seg.dcm",
        "s1/ct.nii.gz,floats.nii",
        "s1/ct.nii.gz,a.seg.nrrd",
        "ct,s1/segmentations",
    ],
)
def test_every_form_of_labels_gives_the_same_model(row, label_formats, model, tmp_path, options):
    ct.train(write_dataset(label_formats, [row]), tmp_path / "model", RECIPE, **options)
    assert (tmp_path / "model").read_bytes() == model.read_bytes()


def test_an_empty_mask_is_absence_and_a_missing_contour_is_unknown(
    label_formats, tmp_path, options
):
    for seed, name in enumerate("abc", 1):
        write_image(tmp_path / f"{name}.nii", phantom(seed, spacing_mm=SPACING)[0], spacing=SPACING)
    masks = shutil.copytree(label_formats / "s1/segmentations", tmp_path / "masks")
    write_image(masks / "spleen.nii.gz", np.zeros_like(LABELS), spacing=SPACING)
    (masks / "lung_left.nii.gz").unlink()
    write_rtstruct(tmp_path / "rs.dcm", {"Lung R": list(trace_contours(LABELS == 3)), "spleen": []})
    write_rtstruct(tmp_path / "other.dcm", {"Couch": list(trace_contours(LABELS == 2))})
    rows = ["a.nii,masks", "b.nii,rs.dcm", "c.nii,other.dcm"]
    listing = read_datasets([write_dataset(tmp_path, rows)])
    with open_runner(**options) as runner:
        cases = runner.run(load_dataset(runner.planner, listing.cases, listing, "hu")).cases
    assert "none of its structures (Couch) is an organ" in runner.planner.failures["c"]
    unknown = {case.name: case.not_contoured for case in cases}
    assert unknown == {"a": {4}, "b": NAMES.keys() - {3}}
    assert cases[0].labels.ids == (1, 3, 5, 6, 7)


def test_masks_that_swap_names_are_read_again(label_formats, tmp_path, options):
    directory = shutil.copytree(label_formats / "s1", tmp_path / "s1")
    ct.train(directory, tmp_path / "before", RECIPE, **options)
    left, right, temporary = (
        directory / f"segmentations/lung_{n}.nii.gz" for n in ("left", "right", "_")
    )
    left.rename(temporary), right.rename(left), temporary.rename(right)
    ct.train(directory, tmp_path / "after", RECIPE, **options)
    assert (tmp_path / "before").read_bytes() != (tmp_path / "after").read_bytes()


def test_series_and_gaps_are_part_of_what_is_stored(
    model, tmp_path, options, capsys, scheduler_address
):
    write_series(tmp_path / "in/p", SCAN[24:40], AFFINE)
    short = write_series(tmp_path / "in/p/b", SCAN[:20], AFFINE, edit=create_editor(SeriesNumber=3))
    for path in short[5:9]:
        path.unlink()
    write_image(tmp_path / "in/q.nii", SCAN[24:40], spacing=SPACING)

    def predict(**read_options):
        return ct.predict(
            tmp_path / "in", model, tmp_path / "out", **read_options, **options
        ).failures

    assert predict(series=2) == {}
    np.testing.assert_array_equal(*(read_image(tmp_path / f"out/{name}.nii.gz") for name in "pq"))
    assert read_image(tmp_path / "out/p.nii.gz").any()
    cluster_arguments = ["--scheduler", scheduler_address, "--store", str(options["store"])]
    command = ["ct", "supervoxels", str(tmp_path / "in/p"), "--out", str(tmp_path / "a.nii")]
    assert (
        main([*command, *cluster_arguments, "--series", "3", "--allow-gaps", "--size-mm", "16"])
        == 0
    )
    assert len(read_image(tmp_path / "a.nii")) == 20
    assert "--allow-gaps" in predict(series=3)["p"]
    assert "--series" in predict()["p"]


def test_inputs_of_one_name_each_get_their_own_outputs(model, tmp_path, options):
    names = ["x/A.nii", "x/A.nii.gz", "x/a.nii.gz", "X/a.nii.gz", "y/a_0000.mha", "x_a.nrrd"]
    for count, name in enumerate(names, 4):
        write_image(tmp_path / "in" / name, SCAN[:count], spacing=SPACING)
    ct.predict(tmp_path / "in", model, tmp_path / "out", export=["seg.nrrd"], **options)
    for pattern in "*.nii.gz", "seg-nrrd/*.seg.nrrd":
        written = list((tmp_path / "out").glob(pattern))
        assert len({path.name.casefold() for path in written}) == len(names)
        assert sorted(len(read_image(path)) for path in written) == list(range(4, 10))


def by_dcmqi(segmentation, like, directory):
    """The labels by their names, as dcmqi reads them, on the grid of another image."""
    directory.mkdir()
    program = Path(sys.executable).with_name("segimage2itkimage")
    arguments = ["--inputDICOM", segmentation, "--outputDirectory", directory]
    subprocess.run([program, *arguments], check=True, capture_output=True)
    labels, ids = 0, {name: label for label, name in NAMES.items()}
    for (segment,) in json.loads((directory / "meta.json").read_text())["segmentAttributes"]:
        image = sitk.ReadImage(directory / f"{segment['labelID']}.nrrd")
        image = sitk.Resample(image, sitk.ReadImage(like), interpolator=sitk.sitkNearestNeighbor)
        labels += ids[segment["SegmentLabel"]] * (sitk.GetArrayFromImage(image) > 0)
    return labels


def test_exports_read_back_in_other_software(label_formats, model, tmp_path, options, caplog):
    out, inputs = tmp_path / "out", [label_formats / "ct", label_formats / "s1"]
    outputs = ct.predict(inputs, model, out, export=("seg.nrrd", "dicom-seg"), **options).outputs
    assert {path.relative_to(out).as_posix() for path in outputs[2:-1]} == {
        "seg-nrrd/ct.seg.nrrd",
        "seg-nrrd/s1.seg.nrrd",
        "dicom-seg/ct.dcm",
    }
    assert "No DICOM-SEG for 1 scan(s) not in DICOM" in caplog.text
    expected = read_image(out / "ct.nii.gz")
    assert len(np.unique(expected)) > 5

    slicer = out / "seg-nrrd/s1.seg.nrrd"
    assert_same_grid(out / "s1.nii.gz", slicer)
    np.testing.assert_array_equal(read_image(slicer), expected)
    segments = slicerio.read_segmentation(str(slicer))["segments"]
    assert [item["labelValue"] for item in segments] == np.unique(expected)[1:].tolist()
    # pynrrd, which slicerio uses, drops letters beyond ASCII.
    assert all(item["name"] == NAMES[item["labelValue"]] for item in segments[1:])
    actual = by_dcmqi(out / "dicom-seg/ct.dcm", out / "ct.nii.gz", tmp_path / "dcmqi")
    np.testing.assert_array_equal(actual, expected)
    assert pydicom.dcmread(out / "dicom-seg/ct.dcm").PatientName == PATIENT_NAME

    slicer.write_bytes(slicer.read_bytes().replace(b"lung", b"Lung"))
    failures = ct.predict(inputs, model, out, export=["seg.nrrd"], **options).failures
    assert list(failures) == ["s1"] and "s1.seg.nrrd: was edited" in failures["s1"]
    with pytest.raises(ParameterError, match=r"one of seg\.nrrd, dicom-seg"):
        ct.predict(inputs, model, out, export=["stl"], **options)


def test_dicom_seg_of_tilted_uneven_multiframe_and_empty_scans(data, model, tmp_path, options):
    heights = [0, 1, 2, 4, 6, *range(8, len(SCAN))]
    positions = [(0, 6 * (z // 2), 8 * z) for z in heights]
    write_series(tmp_path / "in/tilted", SCAN[heights], AFFINE, positions=positions)
    write_series(tmp_path / "in/air", np.full((3, 9, 9), -1000), AFFINE)
    frames = data / "ct/formats/multiframe/eCT_Supplemental.dcm"
    inputs = {"tilted": tmp_path / "in/tilted", "air": tmp_path / "in/air", frames.stem: frames}
    outcome = ct.predict([*inputs.values()], model, tmp_path, "hu", export=["dicom-seg"], **options)
    assert not outcome.failures
    ids = {name: label for label, name in NAMES.items()}
    for name, scan in inputs.items():
        planes = heights if name == "tilted" else slice(None)
        actual = read_labels(tmp_path / f"dicom-seg/{name}.dcm", scan, ids)[planes]
        np.testing.assert_array_equal(actual, read_whole(tmp_path / f"{name}.nii.gz")[planes])
        assert actual.any() or name != "tilted"


@pytest.mark.parametrize("degrees", [0.3, 25])
def test_a_sheared_nifti_is_seen_upright_and_labelled_on_its_own_grid(
    degrees, model, tmp_path, options
):
    shear = np.tan(np.radians(degrees))
    to_upright = np.array([[1, shear * 6 / 8, 0, -shear * 3 * SCAN.shape[1] / 8], *np.eye(4)[1:]])
    scan, labels = (
        ndimage.affine_transform(
            voxels, to_upright, order=order, mode="grid-constant", cval=outside
        )
        for voxels, order, outside in [(SCAN, 1, -1000), (LABELS, 0, 0)]
    )
    ras = (np.diag([-1, -1, 1, 1]) @ AFFINE @ to_upright)[:, [2, 1, 0, 3]]
    nibabel.Nifti1Image(scan.T, ras).to_filename(tmp_path / "a.nii")
    options = options | {"store": tmp_path / "store"}
    ct.predict(tmp_path / "a.nii", model, tmp_path / "out", **options, chunk=(16, 128, 128))
    written = nibabel.load(tmp_path / "out/a.nii.gz")
    np.testing.assert_array_equal(written.affine, nibabel.load(tmp_path / "a.nii").affine)
    assert (
        min(compute_dice(np.asarray(written.dataobj).T, labels, label) for label in (1, 3, 4)) > 0.7
    )
    assert (tmp_path / "store/unsheared-scans").exists() == (degrees > 1)


def test_the_store_opens_in_an_ome_zarr_library(tmp_path, options):
    scan = write_image(tmp_path / "a.nii", SCAN, "RAI", SPACING, origin=(5, -70, 900))
    options = options | {"store": tmp_path / "store"}
    ct.supervoxels(scan, tmp_path / "ids.nii", RECIPE.slic, **options)
    (path,) = tmp_path.glob("store/scans/*/*.zarr")
    (image,) = ngff_zarr.from_ngff_zarr(str(path), validate=True).images
    np.testing.assert_array_equal(image.data, SCAN)
    assert image.scale == {"z": 8, "y": 6, "x": 6}
    assert image.translation == {"z": 900, "y": -70, "x": 5}


def test_no_patient_field_leaves_the_dicom_files(label_formats, tmp_path, client, caplog, capfd):
    secrets = {
        "PatientName": "Beeblebrox Zaphod",
        "PatientID": "ZB-424242",
        "PatientBirthDate": "19420301",
        "PatientAddress": "Betelgeuse Five",
        "AccessionNumber": "ACC-77123",
        "InstitutionName": "Milliways Clinic",
        "SeriesDescription": "Scan of Mr Beeblebrox",
        "FrameOfReferenceUID": "1.2.3.4242424242",
    }
    for seed, name in enumerate(["a", "b", "damaged", "two"]):
        scan, labels = phantom(seed, spacing_mm=SPACING) if seed < 2 else (SCAN, LABELS)
        near = select_slices(labels == 2, 16 if seed < 2 else 4)
        scan, labels = scan[near], labels[near]
        slices = write_series(tmp_path / "set" / name, scan, AFFINE, edit=create_editor(**secrets))
        write_seg(tmp_path / f"set/{name}/seg.dcm", slices, labels == 2, ["spleen"])
        secrets[f"{name} series"] = pydicom.dcmread(slices[0]).SeriesInstanceUID
        words = list(secrets.values())
        secrets.pop(f"{name} series")
    write_series(tmp_path / "set/two/more", SCAN[:4], AFFINE, edit=create_editor(**secrets))
    damaged = tmp_path / "set/damaged/0003.dcm"
    damaged.write_bytes(damaged.read_bytes().replace(b"6\\6", b"Zap"))
    table = write_dataset(tmp_path / "set", [f"{n},{n}" for n in ("a", "b", "damaged", "two")])
    capfd.readouterr(), caplog.clear()

    out = tmp_path / "out"
    options = {"client": client, "store": out / "store"}
    with caplog.at_level(logging.DEBUG, "voxmill"):
        assert len(ct.evaluate(table, out / "evaluation", RECIPE, **options).failures) == 2
        ct.train(table, out / "model", RECIPE, **options)
        ct.predict(table, out / "model", out, export=["seg.nrrd", "dicom-seg"], **options)
        with pytest.raises(NothingDoneError) as caught:
            ct.features(table / "damaged", out, **options)
    texts = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    with zipfile.ZipFile(out / "model") as archive:
        texts |= {name: archive.read(name) for name in archive.namelist()}
    logs = [caplog.text, capfd.readouterr(), client.get_worker_logs(), caught.value]
    texts["logs"] = "".join(map(str, logs)).encode()
    leaks = {
        name
        for name, text in texts.items()
        if any(word.encode() in text for word in [*words, "Beeblebrox", "'Zap'"])
    }
    assert leaks == {out / "dicom-seg/a.dcm", out / "dicom-seg/b.dcm"}


def test_data_sets_scans_and_outputs_may_be_on_s3(s3, label_formats, model, tmp_path, options):
    local, remote = tmp_path / "in", to_path(s3)
    shutil.copytree(label_formats / "s1", local / "s1")
    for name in "a.seg.nrrd", "ct/rs.dcm":
        shutil.copy(label_formats / name, local)
    (local / "ct").mkdir()
    lung = select_slices(LABELS == 3, 8)
    for file in sorted(label_formats.glob("ct/0*.dcm"))[lung]:
        shutil.copy(file, local / "ct")
    write_image(local / "detached.mhd", SCAN, spacing=SPACING)
    remote.fs.put(f"{write_dataset(local, ['s1/ct.nii.gz,rs.dcm'])}/", remote.path, recursive=True)
    options = options | {"store": tmp_path / "store"}
    ct.train(s3, tmp_path / "model", RECIPE, **options)
    assert (tmp_path / "model").read_bytes() == model.read_bytes()
    (case,) = read_datasets([remote / "s1"]).cases
    ids = {name: label for label, name in NAMES.items()}
    np.testing.assert_array_equal(read_labels(case.labels, remote / "detached.mhd", ids), LABELS)
    actual = read_labels(remote / "a.seg.nrrd", remote / "detached.mhd", {"SPLEEN": 1})
    np.testing.assert_array_equal(actual, LABELS == 2)
    np.testing.assert_array_equal(read_labels(remote / "rs.dcm", remote / "ct", ids), LABELS[lung])

    exports = {"export": ["seg.nrrd", "dicom-seg"]}
    outcome = ct.predict(
        [f"{s3}/ct", f"{s3}/s1", f"{s3}/gone.nii"], model, f"{s3}/out", **exports, **options
    )
    assert outcome.failures == {"gone": f"{s3}/gone.nii: no such file or directory"}
    ct.predict([local / "ct", local / "s1"], model, tmp_path / "out", **exports, **options)
    for name in "ct.nii.gz", "s1.nii.gz", "seg-nrrd/s1.seg.nrrd", "dicom-seg/ct.dcm", "organs.csv":
        assert (remote / "out" / name).read_bytes() == (tmp_path / "out" / name).read_bytes()
    actual = read_labels(remote / "out/dicom-seg/ct.dcm", remote / "ct", {"lung_right": 1})
    np.testing.assert_array_equal(actual, read_image(tmp_path / "out/ct.nii.gz") == 3)
    assert actual.any()


@pytest.mark.parametrize("syntax", [None, pydicom.uid.RLELossless])
def test_a_dicom_file_on_s3_takes_one_request_for_its_header_and_one_for_its_pixels(
    syntax, s3, tmp_path, monkeypatch
):
    voxels, remote = SCAN[:12].repeat(4, 1).repeat(4, 2), to_path(s3)
    for path in write_series(
        tmp_path, voxels, AFFINE, edit=syntax and (lambda d, _: d.compress(syntax))
    ):
        (remote / f"IM{path.stem}").write_bytes(path.read_bytes())
    requests, send = Counter(), type(remote.fs)._call_s3

    async def count_request(self, method, *args, **kwargs):
        requests[kwargs.get("Key", "listing").rpartition("/")[2]] += 1
        return await send(self, method, *args, **kwargs)

    monkeypatch.setattr(type(remote.fs), "_call_s3", count_request)
    np.testing.assert_array_equal(read_whole(s3), voxels)

    assert {requests[f"IM{index:04}"] for index in range(1, 12)} == {2}
    assert requests.total() < 2 * 12 + 10
