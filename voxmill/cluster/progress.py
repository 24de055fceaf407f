"""Counts a job's cases and tasks, and shows the counts as bars on standard error."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table


class Bar(NamedTuple):
    name: str
    done: int
    total: int
    suffix: str = ""


class ProgressCounter:
    """Done and total counts by name. Totals grow as work is submitted."""

    def __init__(self) -> None:
        self._done: Counter[str] = Counter()
        self._totals: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, name: str, done: int = 0, total: int = 0) -> None:
        with self._lock:
            self._done[name] += done
            self._totals[name] += total

    def get_bars(self) -> list[Bar]:
        with self._lock:
            return [Bar(name, self._done[name], total) for name, total in self._totals.items()]


@dataclass(frozen=True)
class JobProgress:
    """One job's counters. `stored` counts, by stage, the requested results that the store had."""

    cases: ProgressCounter = field(default_factory=ProgressCounter)
    tasks: ProgressCounter = field(default_factory=ProgressCounter)
    stored: ProgressCounter = field(default_factory=ProgressCounter)


@contextmanager
def show_progress(get_bars: Callable[[], Iterable[Bar]], is_enabled: bool = True) -> Iterator[None]:
    """Draw the bars four times a second, if standard error is a terminal."""

    def render_bars() -> Table:
        table = Table.grid(padding=(0, 1))
        for name, done, total, suffix in get_bars():
            bar = ProgressBar(max(total, 1), done, width=30)
            table.add_row(name, bar, f"{done}/{total}", suffix)
        return table

    console = Console(stderr=True, markup=False)
    if not (is_enabled and console.is_terminal):
        yield
        return
    with Live(console=console, get_renderable=render_bars, transient=True, redirect_stdout=False):
        yield
