"""The content-addressed store of intermediate results."""

from voxmill.storage.store.entries import (
    DEFAULT_STORE,
    Entry,
    Record,
    Stage,
    Store,
    digest,
    to_json_value,
)

__all__ = ["DEFAULT_STORE", "Entry", "Record", "Stage", "Store", "digest", "to_json_value"]
