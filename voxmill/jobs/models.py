"""Models of any kind in the store, where every task finds them by name."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self

from voxmill.cluster.events import DeviceUse, get_events
from voxmill.errors import DamagedResultError, InputError
from voxmill.jobs.gpu_tasks import describe_devices
from voxmill.jobs.plan import Deferred, Planner, Steps, Task, read_record
from voxmill.storage.filesystem import translate_read_errors
from voxmill.storage.hashed_files import require_hash
from voxmill.storage.model_files import is_model_file
from voxmill.storage.outputs.atomic import write_atomically
from voxmill.storage.outputs.ownership import check_outputs
from voxmill.storage.store import Entry, Record, Stage, Store

_IMPORTED_MODELS = Stage("given-models", 1)
_FILE_NAME = "model.npz"


class Model(Protocol):
    """A trained model of plain arrays and JSON."""

    @property
    def metadata(self) -> Any:
        """The part that is small enough for the client, and that planning needs."""

    def to_bytes(self) -> bytes: ...

    @classmethod
    def from_bytes(cls, content: bytes, name: object) -> Self: ...


@dataclass(frozen=True)
class StoredModel[M: Model]:
    """What tasks receive in place of a model. Each worker reads the model once."""

    entry: Entry
    model_type: type[M]
    metadata: Any = field(default=None, compare=False)

    @property
    def key(self) -> str:
        return self.entry.name

    def load(self) -> M:
        """On a worker, return the model."""
        model: M = _load_cached(self)
        return model

    def save_as(self, path: Path) -> None:
        """On a worker, copy the model to a user's file."""
        content, _ = _read_model(self)
        with write_atomically(path) as draft:
            draft.write_bytes(content)
            check_model_output(path)


def get_or_train_model[M: Model](
    planner: Planner,
    entry: Entry,
    model_type: type[M],
    plan_training: Callable[[Planner], Steps[Deferred[M] | M]],
) -> Steps[StoredModel[M]]:
    """Return the model in `entry`. `plan_training` runs only if the store lacks it."""

    def plan_one(planner: Planner, _: Sequence[int]) -> Steps[list[Deferred[M] | M]]:
        return [(yield from plan_training(planner))]

    [model] = yield from get_or_train_models(planner, [entry], model_type, plan_one)
    return model


def get_or_train_models[M: Model](
    planner: Planner,
    entries: Sequence[Entry],
    model_type: type[M],
    plan_training: Callable[[Planner, Sequence[int]], Steps[Sequence[Deferred[M] | M]]],
) -> Steps[list[StoredModel[M]]]:
    """For models that share work. `plan_training` gets the indices of the missing entries."""
    stored = yield from planner.query("look up", _find_models, entries, model_type)
    if missing := [index for index in range(len(entries)) if index not in stored]:
        training_planner = planner.track_devices()
        models = yield from plan_training(training_planner, missing)
        devices = training_planner.devices_used
        planner.devices_used |= devices
        tasks = []
        for entry, model in zip((entries[index] for index in missing), models, strict=True):
            record = Task("store model", _store_trained, entry, model, devices, entry=entry)
            tasks.append(Task("load model", _open_model, entry, model_type, after=[record]))
        stored |= zip(missing, (yield from planner.compute_all(tasks)), strict=True)
    return [stored[index] for index in range(len(entries))]


def import_model[M: Model](
    planner: Planner, path: Path, model_type: type[M]
) -> Steps[StoredModel[M]]:
    """Copy a user's model to the store, so that training to the same path cannot disturb tasks."""
    entry, content_hash, metadata = yield from planner.query(
        "load model", _inspect_model_file, planner.store, path, model_type
    )
    yield from planner.persist(
        Task("store model", _store_imported, entry, path, content_hash, entry=entry)
    )
    return StoredModel(entry, model_type, metadata)


def check_model_output(path: Path) -> None:
    """Refuse `path` unless it is free or holds an older model."""
    if path.is_file() and path.stat().st_size and not is_model_file(path):
        raise InputError(path, "is not a model, and would be overwritten: choose another --out")
    check_outputs([path], [])


def _find_models[M: Model](
    entries: Sequence[Entry], model_type: type[M]
) -> dict[int, StoredModel[M]]:
    return {
        index: _open_model(entry, model_type)
        for index, entry in enumerate(entries)
        if read_record(entry) is not None
    }


def _open_model[M: Model](entry: Entry, model_type: type[M]) -> StoredModel[M]:
    return StoredModel(entry, model_type, StoredModel(entry, model_type).load().metadata)


def _store_trained(entry: Entry, model: Model, earlier_devices: set[str]) -> Record:
    entry.store.write_bytes(f"{entry.name}/{_FILE_NAME}", model.to_bytes())
    devices = {event.device for event in get_events() if isinstance(event, DeviceUse)}
    return {"device": describe_devices(devices | earlier_devices) or "cpu"}


def _inspect_model_file(
    store: Store, path: Path, model_type: type[Model]
) -> tuple[Entry, str, Any]:
    """Also invalidate a damaged copy in the store, which a case's own retry cannot replace."""
    with translate_read_errors(path):
        content_hash = store.hash_files([path])
    content = _read_unchanged(path, content_hash)
    entry = store.get_entry(_IMPORTED_MODELS, "cpu", model_type.__name__, content_hash)
    with suppress(FileNotFoundError):
        if store.read_bytes(f"{entry.name}/{_FILE_NAME}") != content:
            entry.invalidate()
    return entry, content_hash, model_type.from_bytes(content, path).metadata


def _store_imported(entry: Entry, path: Path, content_hash: str) -> Record:
    entry.store.write_bytes(f"{entry.name}/{_FILE_NAME}", _read_unchanged(path, content_hash))
    return {}


def _read_unchanged(path: Path, content_hash: str) -> bytes:
    with translate_read_errors(path):
        content = path.read_bytes()
    require_hash(path, content, content_hash)
    return content


@functools.lru_cache(maxsize=2)
def _load_cached(stored: StoredModel[Any]) -> Any:
    return _read_model(stored)[1]


def _read_model[M: Model](stored: StoredModel[M]) -> tuple[bytes, M]:
    name = f"{stored.key}/{_FILE_NAME}"
    try:
        content = stored.entry.store.read_bytes(name)
        return content, stored.model_type.from_bytes(content, name)
    except (FileNotFoundError, InputError) as error:
        stored.entry.invalidate()
        raise DamagedResultError(f"{stored.entry.store.url}: {error}") from None
