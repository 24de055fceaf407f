"""Events that tasks report to the client. They travel with a task's result to its dependents."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

type Events = dict[Hashable, None]
"""An ordered set."""

_events: ContextVar[Events] = ContextVar("task_events")


@dataclass(frozen=True)
class StoreLookup:
    """A stored result was requested, and either found or not."""

    entry_name: str
    is_hit: bool


@dataclass(frozen=True)
class DeviceUse:
    """A result that could have fallen back to the CPU was computed on `device`."""

    device: str


@dataclass(frozen=True)
class LogMessage:
    """A message that the client logs once, at a `logging` level."""

    level: int
    text: str


def report_event(event: Hashable) -> None:
    """Attach `event` to the result of the running task. Outside a task it is discarded."""
    _events.get({})[event] = None


def get_events() -> Events:
    """Return the events of the running task and of its dependencies."""
    return _events.get({})


@contextmanager
def collect_events() -> Iterator[Events]:
    """Yield the set to which `report_event` adds within the block."""
    events: Events = {}
    token = _events.set(events)
    try:
        yield events
    finally:
        _events.reset(token)
