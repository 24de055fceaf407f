"""Writes the table of the `features` commands, with its parts read and encoded in parallel."""

import uuid
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from voxmill.jobs.pipeline import TablePart
from voxmill.jobs.plan import Lazy, Planner, Steps, Task
from voxmill.storage.outputs.table_fragments import (
    Fragments,
    assemble_fragments,
    encode_fragments,
    remove_fragments,
)
from voxmill.storage.outputs.tables import Chunk, write_table
from voxmill.storage.store import Stage

FEATURE_TABLES = ("features.csv", "features.parquet")

# One task reads and compresses on this many threads, so Parquet fragments pay only with more.
_PARQUET_WRITER_THREADS = 2
_FRAGMENTS = Stage("table-fragments", 1)


def write_feature_table(planner: Planner, path: Path, parts: Sequence[TablePart]) -> Steps[None]:
    """Write `parts` to one Parquet or CSV file, in order."""
    max_serial_threads = 1 if path.suffix == ".csv" else _PARQUET_WRITER_THREADS
    if len(parts) == 1 or planner.capacity.thread_count <= max_serial_threads:
        yield from planner.call("write table", write_table, path, _chain_parts(parts))
        return
    # Unique, because another job with the same store deletes its fragments when it ends.
    entry = planner.get_entry(_FRAGMENTS, uuid.uuid4().hex)
    batches = planner.split_into_batches(parts)

    def plan_batch(index: int) -> Steps[Fragments]:
        arguments = entry, index, _chain_parts(batches[index]), path.suffix == ".csv"
        return planner.call("encode table", encode_fragments, *arguments)

    cleanup = Task("clean up", remove_fragments, entry)
    try:
        fragments = yield from planner.fork("table parts", range(len(batches)), plan_batch)
        yield from planner.call("write table", assemble_fragments, path, entry, fragments)
    # Not `finally`, since a generator that is being closed cannot yield.
    except Exception:
        yield from planner.compute(cleanup)
        raise
    yield from planner.compute(cleanup)


def _chain_parts(parts: Sequence[TablePart]) -> Lazy[Iterable[Chunk]]:
    return Lazy(chain.from_iterable, parts)
