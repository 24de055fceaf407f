"""Notes about input files, which readers add on a worker and the client shows.

The path is separate from the text, so that a note can be cached without it.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

log = logging.getLogger("voxmill")

_MAX_REPEATED_LINES = 5


class Note(NamedTuple):
    path: str
    text: str

    def __str__(self) -> str:
        return f"{self.path}: {self.text}"


_collector: ContextVar[list[Note] | None] = ContextVar("note_collector", default=None)


@contextmanager
def collect_notes() -> Iterator[list[Note]]:
    """Yield the list to which `add_note` appends within the block."""
    notes: list[Note] = []
    token = _collector.set(notes)
    try:
        yield notes
    finally:
        _collector.reset(token)


def add_note(path: object, text: str) -> None:
    """Add a note to the innermost `collect_notes` block, if any. `text` must contain no path."""
    if (notes := _collector.get()) is not None:
        notes.append(Note(str(path), text))


def call_collecting_notes[T](function: Callable[..., T], *args: object) -> tuple[T, list[Note]]:
    with collect_notes() as notes:
        return function(*args), notes


def format_notes(notes: Iterable[Note]) -> list[str]:
    """Return a line for each distinct note, and one line for a text that many files share."""
    paths_by_text: dict[str, list[str]] = {}
    for path, text in dict.fromkeys(notes):
        paths_by_text.setdefault(text, []).append(path)
    lines = []
    for text, paths in paths_by_text.items():
        if len(paths) > _MAX_REPEATED_LINES:
            lines.append(f"{paths[0]} and {len(paths) - 1:,} other files: {text}")
        else:
            lines += [f"{path}: {text}" for path in paths]
    return lines


def log_notes(lines: Iterable[str]) -> None:
    for line in lines:
        log.warning("Note: %s", line)
