"""Stores the features of many recordings in one entry, a pack, and finds them by recording.

An entry for each recording would take more time and disk than its features do. Packs are
immutable. A sharded index maps a recording's key to its pack and row. The index is only a hint: if
an update is lost or a pack is pruned, those recordings are computed again.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from voxmill.jobs.plan import Planner, Steps, read_record
from voxmill.kernels.arrays import Array
from voxmill.storage.store import Entry, Record, Stage
from voxmill.storage.store.arrays import StoredArray

PACKS = Stage("force-features", 5)
_INDEX = Stage("force-feature-index", 1, (PACKS,))

type _Shard = dict[str, tuple[str, int]]
"""The name of a pack's entry and a row in it, by the recording's key."""


class StoredRow(NamedTuple):
    """A recording's features in a pack, and its item of the pack's record."""

    pack: StoredArray
    row: int
    result: Record


@dataclass(frozen=True)
class RowSelection:
    """Rows of any packs in any order, in a form that is cheap to send to a worker."""

    shape: tuple[int, int]
    parts: Sequence[tuple[StoredArray, Array]]
    """For each pack, (2, n): positions in the selection, and rows in the pack."""

    @classmethod
    def from_rows(cls, rows: Sequence[StoredRow]) -> Self:
        packs = {stored.pack.entry.name: stored.pack for stored in rows}
        pairs = defaultdict(list)
        for position, stored in enumerate(rows):
            pairs[stored.pack.entry.name].append((position, stored.row))
        parts = [(pack, np.array(pairs[name]).T) for name, pack in packs.items()]
        return cls((len(rows), rows[0].pack.shape[1]), parts)

    def read(self) -> Array:
        values = np.empty(self.shape, np.float32)
        for pack, (positions, rows) in self.parts:
            values[positions] = pack.read()[rows]
        return values


@dataclass(frozen=True)
class PackStore:
    """The packs of one way to compute features."""

    planner: Planner
    config_key: str
    """A hash of everything but the recording that determines its features."""
    feature_count: int

    def get_pack(self, keys: Sequence[str]) -> StoredArray:
        """Return the array for the recordings with these keys, in this order."""
        return self._get_array(self.planner.get_entry(PACKS, keys), len(keys))

    def find_rows(self, keys: Iterable[str]) -> Steps[dict[str, StoredRow]]:
        """Return the rows that the store has, by key."""
        planner = self.planner
        shards = [(self._get_shard(prefix), group) for prefix, group in _group_by_prefix(keys)]
        hits = yield from planner.map("look up", _search_shard, shards, is_query=True)
        locations = {key: location for shard in hits for key, location in shard.items()}
        names = sorted({name for name, _ in locations.values()})
        entries = [Entry(planner.store, name) for name in names]
        records = yield from planner.map("look up", read_record, entries, is_query=True)
        rows = {
            entry.name: list_rows(self._get_array(entry, len(record["recordings"])), record)
            for entry, record in zip(entries, records, strict=True)
            if record
        }
        return {key: rows[name][row] for key, (name, row) in locations.items() if name in rows}

    def index_rows(self, rows: Mapping[str, StoredRow]) -> Steps[None]:
        """Let `find_rows` find these rows by their keys."""
        updates = [
            (self._get_shard(prefix), {k: (rows[k].pack.entry.name, rows[k].row) for k in group})
            for prefix, group in _group_by_prefix(rows)
        ]
        yield from self.planner.map("index features", _update_shard, updates)

    def _get_shard(self, prefix: str) -> Entry:
        return self.planner.get_entry(_INDEX, self.config_key, prefix)

    def _get_array(self, entry: Entry, row_count: int) -> StoredArray:
        shape = row_count, self.feature_count
        return StoredArray(entry, shape, "float32", shape)


def list_rows(pack: StoredArray, record: Record) -> list[StoredRow]:
    """Return every row of a pack, from its record."""
    return [StoredRow(pack, row, result) for row, result in enumerate(record["recordings"])]


def _group_by_prefix(keys: Iterable[str]) -> list[tuple[str, list[str]]]:
    """A key's first hexadecimal digit selects one of 16 shards."""
    groups = defaultdict(list)
    for key in keys:
        groups[key[0]].append(key)
    return sorted(groups.items())


def _read_shard(entry: Entry) -> _Shard:
    record = entry.read_record() or {}
    return {key: (name, row) for name, rows in record.items() for key, row in rows.items()}


def _search_shard(query: tuple[Entry, Sequence[str]]) -> _Shard:
    entry, keys = query
    shard = _read_shard(entry)
    return {key: shard[key] for key in keys if key in shard}


def _update_shard(update: tuple[Entry, _Shard]) -> None:
    entry, locations = update
    record: Record = defaultdict(dict)
    for key, (name, row) in (_read_shard(entry) | locations).items():
        record[name][key] = row
    entry.write_record(record)
