"""Feature tables that several tasks encode."""

import numpy as np
import pytest
from pyarrow import parquet

from voxmill import store
from voxmill.errors import InputError
from voxmill.jobs.feature_table import write_feature_table
from voxmill.jobs.plan import Lazy
from voxmill.jobs.runner import open_runner
from voxmill.storage.filesystem import to_path
from voxmill.storage.outputs.table_fragments import encode_fragments
from voxmill.storage.outputs.tables import write_table
from voxmill.storage.store import Stage, Store

FILE_NAMES = ["features.csv", "features.parquet"]


@pytest.fixture(autouse=True)
def use_fragments_on_two_workers(monkeypatch):
    monkeypatch.setattr("voxmill.jobs.feature_table._PARQUET_WRITER_THREADS", 1)


def create_chunk(row_count):
    values = np.random.default_rng(row_count).integers(0, 9, (300, row_count))
    columns = {f"-f{index}": column.astype(np.float32) for index, column in enumerate(values)}
    return {"case": np.full(row_count, f"=case {row_count}"), **columns}


def write_parts(options, path, parts):
    """Each part lists the row counts of its chunks."""
    with open_runner(**options) as runner:
        lazy_parts = [Lazy(map, create_chunk, row_counts) for row_counts in parts]
        runner.run(write_feature_table(runner.planner, path, lazy_parts))
        return {bar.name: bar.total for bar in runner.planner.progress.tasks.get_bars()}


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize("parts", [[[], [0], [7000, 3], [9000]], [[0], [0]]])
def test_file_equals_that_of_one_task(name, parts, tmp_path, options):
    task_counts = write_parts(options, tmp_path / name, parts)
    write_table(
        tmp_path / "serial" / name, [create_chunk(count) for part in parts for count in part]
    )
    assert task_counts["encode table"] == len(parts)
    assert (tmp_path / name).read_bytes() == (tmp_path / "serial" / name).read_bytes()
    assert not list(options["store"].glob("table-fragments/*"))


def test_row_groups_have_a_fixed_size_and_keep_the_order(tmp_path):
    row_count = 1_200_000
    chunks = np.array_split(np.arange(row_count), 100)
    write_table(tmp_path / "rows.parquet", (dict.fromkeys("abcd", chunk) for chunk in chunks))
    file = parquet.ParquetFile(tmp_path / "rows.parquet")
    sizes = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
    assert sizes == [2**19, 2**19, row_count - 2**20]
    assert np.array_equal(file.read()["a"], np.arange(row_count))


def test_formulas_are_escaped_in_every_part(tmp_path, options):
    write_parts(options, tmp_path / "features.csv", [[1], [2]])
    text = (tmp_path / "features.csv").read_text()
    assert len(text.splitlines()) == 4 and '"=' not in text and '"-' not in text


@pytest.mark.parametrize("name", FILE_NAMES)
def test_users_file_is_not_overwritten(name, tmp_path, options):
    (tmp_path / name).write_text("notes")
    with pytest.raises(InputError, match="would be overwritten"):
        write_parts(options, tmp_path / name, [[1], [2]])
    assert (tmp_path / name).read_text() == "notes"
    assert not list(options["store"].glob("table-fragments/*"))


@pytest.mark.parametrize("name", FILE_NAMES)
def test_output_and_store_on_s3(name, s3, client, tmp_path):
    chunks, path = [create_chunk(1), create_chunk(2)], to_path(f"{s3}/out/{name}")
    write_parts({"client": client, "store": f"{s3}/store"}, path, [[1], [2]])
    write_table(tmp_path / name, chunks)
    assert path.read_bytes() == (tmp_path / name).read_bytes()
    assert not store.usage(f"{s3}/store")


def test_fragments_of_an_interrupted_job_are_pruned(tmp_path):
    (local_store := Store.from_location(tmp_path)).initialize()
    entry = local_store.get_entry(Stage("table-fragments", 1))
    encode_fragments(entry, 0, [create_chunk(1)], is_csv=True)
    assert store.prune(tmp_path, stages=["unfinished"])["unfinished"].results == 1
    assert not list(tmp_path.rglob("*.fragment"))
