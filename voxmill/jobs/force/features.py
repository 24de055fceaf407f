"""Plans the features of recordings: hash the files, look the rows up, and compute the missing."""

import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from voxmill.errors import InputError
from voxmill.jobs.failures import CaseFailure, drop_failures
from voxmill.jobs.force.config import Recipe
from voxmill.jobs.force.packs import PackStore, RowSelection, StoredRow, list_rows
from voxmill.jobs.force.recordings import RecordingMetadata, compute_rows
from voxmill.jobs.pipeline import Listing, TablePart
from voxmill.jobs.plan import Lazy, Planner, Steps, Task
from voxmill.kernels.arrays import Array
from voxmill.storage.filesystem import is_local, read_fingerprints, to_path
from voxmill.storage.force.datasets import Case, RecordingSource
from voxmill.storage.force.recordings import Reading
from voxmill.storage.notes import Note, format_notes
from voxmill.storage.store import Store, digest
from voxmill.storage.text_files import get_code_page, read_bytes

# A task costs as much as a few recordings. Batches depend on the count and never on the cluster, so
# that an interrupted job finds the packs that it had not indexed yet.
_BATCH_COUNT, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 16, 16, 512
_CELLS_PER_TABLE_PART = 1 << 19
_MEMORY_PER_FILE_BYTE = 4
# Its items in the pack's record and in the index.
_STORED_BYTES_PER_RECORDING = 150


class FeatureRow(NamedTuple):
    """A recording whose features are in the store."""

    case: Case
    key: str
    """A hash of everything that determines its features."""
    metadata: RecordingMetadata
    stored: StoredRow


class _Fingerprint(NamedTuple):
    key: str
    hashes: Sequence[str]
    """Of the files in the source's `list_paths()`."""
    size_bytes: int


def compute_features(
    planner: Planner,
    listing: Listing[Case],
    reading: Reading,
    recipe: Recipe,
    output_bytes_per_cell: int = 0,
) -> Steps[tuple[list[FeatureRow], list[str]]]:
    """Return the rows of the cases that can be read, in order, and the notes that it logged.

    `output_bytes_per_cell` adds the feature table to a dry run's estimate of disk space.
    """
    planner.log_notes(listing.details.notes)
    cases = listing.cases
    if not reading.pose:
        cases = [case._replace(source=case.source._replace(pose="")) for case in cases]
    planner.failures.update({case.name: case.error for case in cases if case.error})
    recipe = recipe.reset_classifier()
    packs = PackStore(planner, digest(reading, recipe, get_code_page()), len(recipe.features))
    extractor = _FeatureExtractor(planner, packs, reading, recipe, 4 + output_bytes_per_cell)
    cases = yield from extractor.hash_cases([case for case in cases if not case.error])
    fingerprints = extractor.fingerprints
    stored = yield from packs.find_rows(fingerprints[case.name].key for case in cases)
    missing = [case for case in cases if fingerprints[case.name].key not in stored]
    computed = yield from extractor.compute_packs(split_into_batches(missing))
    yield from packs.index_rows(computed)
    stored |= computed

    outcomes: list[FeatureRow | CaseFailure] = []
    notes = []
    for case in (case for case in cases if case.name not in planner.failures):
        key, paths = fingerprints[case.name].key, case.source.list_paths()
        result = stored[key].result
        if "error" in result:
            outcomes.append(_create_failure(case, *result["error"]))
        else:
            metadata = RecordingMetadata(*result["metadata"])
            outcomes.append(FeatureRow(case, key, metadata, stored[key]))
            notes += [Note(paths[index], text) for index, text in result["notes"]]
    rows, lines = drop_failures(planner, outcomes), [*listing.details.notes, *format_notes(notes)]
    planner.log_notes(lines)
    return rows, lines


def select_rows(rows: Sequence[FeatureRow]) -> RowSelection:
    """Return what a task needs to read the features of `rows`."""
    return RowSelection.from_rows([row.stored for row in rows])


def plan_table(rows: Sequence[FeatureRow], recipe: Recipe) -> list[TablePart]:
    """Return the feature table, without the columns that no recording has."""
    signals = {signal for row in rows for signal in row.metadata.signals}
    columns = {
        feature.name: index
        for index, feature in enumerate(recipe.features)
        if feature.required_signal in signals
    }
    return [
        Lazy(
            _read_table_part,
            np.array([(row.case.name, row.case.listed_path) for row in part]),
            select_rows(part),
            columns,
        )
        for part in itertools.batched(rows, _CELLS_PER_TABLE_PART // len(columns))
    ]


def split_into_batches[Item](items: Sequence[Item]) -> list[Sequence[Item]]:
    """Return batches of recordings that are each worth a task."""
    size = _get_batch_size(len(items))
    return [items[start : start + size] for start in range(0, len(items), size)]


@dataclass(frozen=True)
class _FeatureExtractor:
    planner: Planner
    packs: PackStore
    reading: Reading
    recipe: Recipe
    disk_bytes_per_cell: int
    fingerprints: dict[str, _Fingerprint] = field(default_factory=dict)
    """By case name."""

    def hash_cases(self, cases: Sequence[Case]) -> Steps[list[Case]]:
        """Record the fingerprints of the cases whose files can be read, and return those cases."""
        store, config_key = self.planner.store, self.packs.config_key
        tasks = [
            Task("force hash", _hash_sources, store, config_key, sources, is_query=True)
            for sources in _split_by_path([case.source for case in cases])
        ]
        results = itertools.chain.from_iterable((yield from self.planner.compute_all(tasks)))
        outcomes: list[Case | CaseFailure] = []
        for case, result in zip(cases, results, strict=True):
            if isinstance(result, _Fingerprint):
                self.fingerprints[case.name] = result
                outcomes.append(case)
            else:
                outcomes.append(_create_failure(case, *result))
        return drop_failures(self.planner, outcomes, "none")

    def compute_packs(
        self, batches: Sequence[Sequence[Case]], is_retry: bool = False
    ) -> Steps[dict[str, StoredRow]]:
        """Compute a pack for each batch, and return the rows by key."""
        plan_batch = partial(self._compute_pack, is_retry=is_retry)
        results = yield from self.planner.fork("batches", batches, plan_batch)
        return {key: row for rows in results for key, row in rows.items()}

    def _compute_pack(self, batch: Sequence[Case], is_retry: bool) -> Steps[dict[str, StoredRow]]:
        fingerprints = [self.fingerprints[case.name] for case in batch]
        keys = [fingerprint.key for fingerprint in fingerprints]
        sources, pack = [case.source for case in batch], self.packs.get_pack(keys)
        hashes: dict[str, str] = {}
        for source, fingerprint in zip(sources, fingerprints, strict=True):
            for path, content_hash in zip(source.list_paths(), fingerprint.hashes, strict=True):
                # A shared file that changed between two hashes must fail verification.
                is_consistent = hashes.get(path, content_hash) == content_hash
                hashes[path] = content_hash if is_consistent else ""
        file_bytes = max(fingerprint.size_bytes for fingerprint in fingerprints)
        row_bytes = self.disk_bytes_per_cell * pack.shape[1] + _STORED_BYTES_PER_RECORDING
        task = Task(
            "force features",
            compute_rows,
            *(pack, sources, hashes, self.reading, self.recipe),
            entry=pack.entry,
            memory_bytes=_MEMORY_PER_FILE_BYTE * file_bytes,
            disk_bytes=row_bytes * len(batch),
        )
        try:
            record = yield from self.planner.compute(task)
            return dict(zip(keys, list_rows(pack, record), strict=True))
        except Exception as error:
            failure = CaseFailure.from_error(batch[0].name, error)
        if is_retry:
            drop_failures(self.planner, [failure], "none")
            return {}
        # A recording crashed its worker, or a file has changed since it was hashed.
        cases = yield from self.hash_cases(batch)
        return (yield from self.compute_packs([[case] for case in cases], is_retry=True))


def _get_batch_size(count: int) -> int:
    return min(max(math.ceil(count / _BATCH_COUNT), _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)


def _split_by_path(sources: Sequence[RecordingSource]) -> list[list[RecordingSource]]:
    """End batches at paths that a checksum selects, so that one more file changes one batch.

    The store remembers hashes by batch, and reads a changed batch again.
    """
    mean_size = 1 << (_get_batch_size(len(sources)).bit_length() - 2)
    batches: list[list[RecordingSource]] = [[]]
    for source in sources:
        batches[-1].append(source)
        if zlib.crc32(source.file.encode(errors="replace")) % mean_size == 0:
            batches.append([])
    return list(filter(None, batches))


def _create_failure(case: Case, path_index: int, cause: str) -> CaseFailure:
    suffix = f" (needed by {case.source.file})" if path_index else ""
    return CaseFailure(case.name, f"{case.source.list_paths()[path_index]}: {cause}{suffix}")


def _hash_sources(
    store: Store, config_key: str, sources: Sequence[RecordingSource]
) -> list[_Fingerprint | tuple[int, str]]:
    """Return each source's fingerprint, or the index of an unreadable file and the cause."""
    paths = list(dict.fromkeys(path for source in sources for path in source.list_paths()))
    causes = {}
    try:
        hashes, size_bytes = _hash_files(store, paths)
    except (OSError, ValueError):
        causes = {path: cause for path in paths if (cause := _get_read_error(path))}
        hashes, size_bytes = _hash_files(store, [path for path in paths if path not in causes])

    def create_fingerprint(source: RecordingSource) -> _Fingerprint | tuple[int, str]:
        for index, path in enumerate(source.list_paths()):
            if path in causes:
                return index, causes[path]
        roles = [hashes.get(path) for path in (source.file, source.pose, source.calibration)]
        key = digest(config_key, roles, source.side)
        return _Fingerprint(key, list(filter(None, roles)), size_bytes)

    return list(map(create_fingerprint, sources))


def _hash_files(store: Store, paths: Sequence[str]) -> tuple[dict[str, str], int]:
    """Return the hashes by path, and the largest size among the first and the local files."""
    files = list(map(to_path, paths))
    hashes = dict(zip(paths, store.hash_each_file(files), strict=True))
    measured = files[:1] + list(filter(is_local, files[1:]))
    return hashes, max((item.size for item in read_fingerprints(measured)), default=0)


def _get_read_error(path: str) -> str | None:
    try:
        read_bytes(path)
    except InputError as error:
        return error.cause
    return None


def _read_table_part(
    names: Array, selection: RowSelection, columns: Mapping[str, int]
) -> Iterator[dict[str, Array]]:
    values = np.ascontiguousarray(selection.read().T)
    features = {name: values[index] for name, index in columns.items()}
    yield {"case": names[:, 0], "file": names[:, 1], **features}
