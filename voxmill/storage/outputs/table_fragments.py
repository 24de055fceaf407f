"""Lets several workers encode one table, through temporary fragments in the store.

CSV fragments are concatenated as bytes. pyarrow cannot concatenate Parquet row groups, so those
fragments are Arrow streams, which the assembling worker only has to compress.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from voxmill.storage.filesystem import is_local
from voxmill.storage.outputs.ownership import write_output
from voxmill.storage.outputs.tables import (
    Chunk,
    convert_chunks,
    split_into_row_groups,
    write_arrow_tables,
)
from voxmill.storage.store import Entry


class Fragments(NamedTuple):
    """The names in the store of consecutive fragments, and the header line if they are CSV."""

    names: list[str]
    header: bytes


def encode_fragments(entry: Entry, index: int, chunks: Iterable[Chunk], is_csv: bool) -> Fragments:
    """Write a file to `entry` for each row group of `chunks`. `index` is unique to this call."""
    names, header = [], b""
    for group_index, group in enumerate(split_into_row_groups(convert_chunks(chunks, is_csv))):
        names.append(f"{entry.name}/{index}-{group_index}.fragment")
        entry.store.write_bytes(names[-1], _encode_csv(group) if is_csv else _encode_arrow(group))
        if is_csv and not header:
            header = _encode_csv(group.slice(0, 0), include_header=True)
    return Fragments(names, header)


def assemble_fragments(path: Path, entry: Entry, batches: Sequence[Fragments]) -> None:
    """Write the file that `write_table` would, holding one fragment in memory at a time."""
    import pyarrow

    contents = (entry.store.read_bytes(name) for batch in batches for name in batch.names)
    if path.suffix == ".csv":
        with write_output(path) as temporary_path, temporary_path.open("wb") as stream:
            stream.write(next(batch.header for batch in batches if batch.header))
            stream.writelines(contents)
    else:
        write_arrow_tables(path, (pyarrow.ipc.open_stream(data).read_all() for data in contents))


def remove_fragments(entry: Entry) -> None:
    """Delete the files of `entry`. Pruning deletes those that an interrupted job leaves."""
    filesystem, directory = entry.store.resolve_path(entry.name)
    with suppress(OSError):
        # `rm` would expand the path as a glob.
        for path in filesystem.find(directory):
            filesystem.rm_file(path)
        if is_local(entry.store.url):
            filesystem.rmdir(directory)


def _encode_csv(table: Any, include_header: bool = False) -> bytes:
    import pyarrow.csv

    sink = pyarrow.BufferOutputStream()
    pyarrow.csv.write_csv(table, sink, pyarrow.csv.WriteOptions(include_header=include_header))
    return bytes(sink.getvalue())


def _encode_arrow(table: Any) -> bytes:
    import pyarrow

    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())
