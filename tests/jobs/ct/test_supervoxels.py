from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from pyarrow import csv, parquet

from tests.jobs.files import AFFINE, SPACING, assert_same_grid, count_tasks, read_image, write_image
from tests.storage.ct.dicom_writer import PATIENT_NAME, write_series
from voxmill import ct
from voxmill.errors import InputError, NothingDoneError
from voxmill.kernels.volume.gabor import gabor
from voxmill.kernels.volume.hog import hog
from voxmill.kernels.volume.phantoms import phantom
from voxmill.kernels.volume.regions import histogram, position
from voxmill.kernels.volume.sift import sift
from voxmill.kernels.volume.supervoxels import supervoxels

SCAN = np.maximum(phantom(0)[0], -1024)


@pytest.fixture(scope="module")
def expected():
    return supervoxels(SCAN, SPACING)


@pytest.mark.parametrize(
    ("name", "orientation"),
    [("a.nii.gz", "RAS"), ("a.nii", "SRA"), ("a.nrrd", "LIP"), ("a.mha", "LPI")],
)
def test_every_format_and_axis_order_gives_the_same_supervoxels(
    name, orientation, expected, tmp_path, options
):
    scan = write_image(tmp_path / name, SCAN, orientation, origin=(-80, 7, 300))
    ct.supervoxels(scan, tmp_path / "out.nii.gz", **options)
    assert_same_grid(tmp_path / "out.nii.gz", scan)
    assert np.array_equal(read_image(tmp_path / "out.nii.gz"), expected)


def test_dicom_gives_the_same_and_leaves_no_patient_name_in_the_store(expected, tmp_path, options):
    write_series(tmp_path / "series", SCAN, AFFINE)
    ct.supervoxels(tmp_path / "series", tmp_path / "out.nii", **options)
    assert np.array_equal(read_image(tmp_path / "out.nii"), expected)
    stored = b"".join(path.read_bytes() for path in options["store"].rglob("*") if path.is_file())
    assert PATIENT_NAME.encode() not in stored


@pytest.mark.parametrize(
    ("chunk", "cached_count"), [((20, 50, 31), 10**9), ((56, 25, 88), 0), ((1, 72, 88), 10**5)]
)
def test_any_chunk_shape_gives_the_same_labels_on_all_workers(
    chunk, cached_count, expected, tmp_path, options, monkeypatch
):
    monkeypatch.setattr("voxmill.jobs.ct.slic.CACHED_SAMPLES_PER_THREAD", cached_count)
    scan = write_image(tmp_path / "a.nii", SCAN)
    # Dask would keep tasks this short on the worker that stored the scan in the same graph.
    ct.supervoxels(scan, tmp_path / "coarse.nii", ct.Slic(size_mm=60, iterations=1), **options)
    with count_tasks(options["client"]) as task_counts:
        ct.supervoxels(scan, tmp_path / "out.nii", chunk=chunk, **options)
    assert np.array_equal(read_image(tmp_path / "out.nii"), expected)
    assert len(task_counts["ct move centres"]) == 2


def test_without_a_client_a_job_starts_its_own_cluster(expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "a.nii", SCAN)
    assert ct.supervoxels("a.nii", "out.nii", chunk=(32, 40, 88)).outputs == [tmp_path / "out.nii"]
    assert np.array_equal(read_image("out.nii"), expected)
    assert Path("voxmill-store/voxmill-store.json").exists()


def test_a_real_dicom_series_gets_the_in_memory_supervoxels_on_its_own_grid(
    data, tmp_path, options
):
    directory = data / "ct/lung-dicom/ct"
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))
    sitk.WriteImage(image, tmp_path / "itk.mha")
    ct.supervoxels(directory, tmp_path / "out.nii", **options)
    assert_same_grid(tmp_path / "out.nii", tmp_path / "itk.mha")
    in_memory = supervoxels(sitk.GetArrayFromImage(image), image.GetSpacing()[::-1])
    assert np.array_equal(read_image(tmp_path / "out.nii"), in_memory)


def test_finished_work_is_reused_and_stale_work_is_not(expected, tmp_path, options):
    scan, out = write_image(tmp_path / "a.nii", SCAN), tmp_path / "out.nii"

    def get_modification_times():
        return {
            (path, path.stat().st_mtime_ns) for path in options["store"].glob("*/*/finished.json")
        }

    def list_computed_stages(slic=ct.Slic()):
        before = get_modification_times()
        ct.supervoxels(scan, out, slic, **options)
        return {path.parts[-3] for path, _ in get_modification_times() - before}

    assert len(list_computed_stages()) == 2
    assert list_computed_stages() == set()
    assert list_computed_stages(ct.Slic(size_mm=9)) == {"supervoxels"}
    write_image(scan, SCAN[::-1])
    assert len(list_computed_stages()) == 2
    assert not np.array_equal(read_image(out), expected)


def test_damaged_chunks_are_rebuilt(expected, tmp_path, options):
    scan, out = write_image(tmp_path / "a.nii", SCAN), tmp_path / "out.nii"
    ct.supervoxels(scan, out, **options)
    chunks = list(options["store"].rglob("c.1.0.0"))
    assert len(chunks) == 2
    for chunk in chunks:
        chunk.write_bytes(bytes(chunk.stat().st_size))
    assert ct.supervoxels(scan, out, **options).failures == {}
    assert np.array_equal(read_image(out), expected)


def test_a_truncated_scan_leaves_no_output_and_nothing_finished(tmp_path, options):
    scan = write_image(tmp_path / "a.nii.gz", SCAN)
    scan.write_bytes(scan.read_bytes()[:-9000])
    with pytest.raises(NothingDoneError, match=r"a\.nii\.gz: .*truncated"):
        ct.supervoxels(scan, tmp_path / "out" / "a.nii.gz", **options)
    assert not (tmp_path / "out").exists()
    assert not list(options["store"].rglob("finished.json"))


def test_an_input_is_never_overwritten(tmp_path, options):
    scan = write_image(tmp_path / "a.nii", SCAN)
    with pytest.raises(InputError, match="would be overwritten"):
        ct.supervoxels(scan, scan, **options)


def test_features_are_the_kernels_on_the_whole_scan_for_any_chunks(expected, tmp_path, client):
    scan = write_image(tmp_path / "a.nii", SCAN, "RAI", origin=(10, 20, 30))
    tables = []
    for index, chunk in enumerate([None, (30, 40, 50)]):
        outcome = ct.features(
            scan, tmp_path, client=client, store=tmp_path / str(index), chunk=chunk
        )
        tables.append(parquet.read_table(outcome.outputs[0]))
    assert tables[0].equals(tables[1])

    ids = tables[0]["supervoxel"].to_numpy()
    assert (np.diff(ids) > 0).all()
    is_inside = np.isin(expected, ids)
    assert is_inside[phantom(0)[1] > 0].all()
    assert not is_inside[:, 0].any()
    regions = np.where(is_inside, np.searchsorted(ids, expected), -1).astype(np.int32)
    positions = position(regions, len(ids), SPACING)
    centres = positions[:, :3] / SPACING + (np.array(SCAN.shape) - 1) / 2
    points = np.rint(centres).astype(int)
    whole = [
        positions,
        histogram(SCAN, regions, len(ids)),
        sift(SCAN, SPACING, points),
        hog(SCAN, SPACING, points),
        gabor(SCAN, SPACING, regions, len(ids)),
    ]
    columns = np.column_stack(tables[0].columns[2:])
    np.testing.assert_allclose(
        columns[:, :3], (centres * SPACING)[:, ::-1] + (10, 20, 30), atol=1e-3
    )
    assert np.array_equal(columns[:, 3:], np.hstack(whole))


def test_many_small_scans_use_all_workers_and_a_bad_one_fails_alone(phantoms, tmp_path, options):
    (tmp_path / "broken.nii").write_text("not a scan")
    with count_tasks(options["client"]) as task_counts:
        outcome = ct.features(
            [tmp_path / "broken.nii", phantoms], tmp_path, ["histogram"], csv=True, **options
        )
    assert list(outcome.failures) == ["broken"]
    assert len(task_counts["ct features"]) == 2
    table = csv.read_csv(tmp_path / "features.csv")
    assert table["case"].unique().to_pylist() == [f"phantom_0{seed}" for seed in range(4)]
    assert table.column_names[5:] == ct.Histogram().names()
