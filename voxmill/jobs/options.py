"""What every public function takes and returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, cast

from voxmill.errors import ParameterError
from voxmill.storage.filesystem import to_path

if TYPE_CHECKING:
    from distributed import Client

Paths = str | Path | Sequence[str | Path]

OPTIONS_DOC = """
Other Parameters
----------------
client : distributed.Client, optional
    The cluster. By default the current client or, if there is none, threads in this process.
store : str or Path, default "voxmill-store"
    The directory or URL where finished work is kept and reused.
device : {"auto", "cpu", "gpu"}, default "auto"
    "auto" uses GPUs where workers have them. Only CT has GPU kernels.
chunk : sequence of int, optional
    The maximum shape (z, y, x) of one CT task, in voxels. It changes no result.
progress : bool, default True
    Show progress bars if standard error is a terminal.

Returns
-------
Outcome
    The files that were written, the message of each failed case, and the device.
"""


class Options(TypedDict, total=False):
    """Where and how a job runs, as `OPTIONS_DOC` describes. Only `device` can change a result."""

    client: "Client | None"
    store: str | Path
    device: str
    chunk: Sequence[int] | None
    progress: bool
    status: tuple[str, str | Path] | None
    """The job's name, and the directory of the status file that `voxmill status` reads."""
    started_at: float | None
    """When the command began. It is refused if another has written to its output since."""


@dataclass(frozen=True)
class Outcome:
    """The result of a job.

    Parameters
    ----------
    outputs : list of Path
        The files that it wrote.
    failures : dict of str to str
        The message of each failed case, by the case's name.
    device : {"cpu", "gpu", "gpu+cpu"}
        What ran its kernels.
    """

    outputs: list[Path]
    failures: dict[str, str] = field(default_factory=dict)
    device: str = "cpu"


def resolve_paths(paths: Paths) -> list[Path]:
    """Return absolute paths or URLs, since workers have their own working directory."""
    if not paths:
        raise ParameterError("expected at least one path, got none")
    is_single = isinstance(paths, str) or not isinstance(paths, Iterable)
    return list(map(to_path, cast(Sequence[str | Path], [paths] if is_single else paths)))
