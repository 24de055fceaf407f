"""The software versions of a cluster's processes. Tasks are pickled by name, so they must match."""

import functools
import importlib.metadata
import pkgutil
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

import voxmill

if TYPE_CHECKING:
    from distributed import Client

type Versions = dict[str, str]
"""By package name. A plain dict, so that any version of voxmill can read another's."""

_LIBRARIES = ("distributed", "numpy", "scipy", "numba", "scikit-learn", "zarr", "pyarrow", "av")
# A call that needs only the standard library, for a process that lacks this module.
_VERSION_QUERY = (pkgutil.resolve_name, "voxmill:__version__")


@functools.cache
def get_versions() -> Versions:
    """Return this process's versions. They are cached, since an upgrade does not affect it."""
    # Installs from different commits can have the same version number.
    package, source_hash = Path(voxmill.__file__).parent, xxhash.xxh32()
    for file in sorted(package.rglob("*.py"), key=lambda file: file.parts):
        source_hash.update(file.read_bytes().replace(b"\r\n", b"\n"))
    libraries = {name: _get_library_version(name) for name in _LIBRARIES}
    build = f"{voxmill.__version__}+{source_hash.hexdigest()}"
    return {"voxmill": build, "python": platform.python_version(), **libraries}


def get_scheduler_versions(client: "Client") -> Versions:
    """Return the scheduler's versions, which are incomplete if it has another voxmill or none."""
    try:
        return dict(client.run_on_scheduler(get_versions))
    except (ImportError, AttributeError):
        try:
            return _parse_version_response(client.run_on_scheduler(*_VERSION_QUERY))
        except ImportError:
            return {}


def get_worker_versions(client: "Client", workers: Sequence[str]) -> dict[str, Versions]:
    """Return the versions of those `workers` that respond, by address."""
    responses = client.run(get_versions, workers=list(workers), on_error="return")
    versions = {worker: value for worker, value in responses.items() if isinstance(value, dict)}
    if others := [
        worker for worker, value in responses.items() if not isinstance(value, dict | OSError)
    ]:
        responses = client.run(*_VERSION_QUERY, workers=others, on_error="return")
        versions |= {worker: _parse_version_response(value) for worker, value in responses.items()}
    return versions


def find_mismatch(actual: Versions) -> str | None:
    """Return why a process with the `actual` versions cannot run this client's tasks, or None."""
    expected = get_versions()
    if "voxmill" not in actual:
        return f"has no voxmill: install {expected['voxmill']} there, and restart it"
    if actual["voxmill"] != expected["voxmill"]:
        return (
            f"has voxmill {actual['voxmill']} and the client {expected['voxmill']}: "
            "install the same version, and restart it"
        )
    if actual["python"].split(".")[:2] != expected["python"].split(".")[:2]:
        return (
            f"has Python {actual['python']} and the client {expected['python']}: "
            "Dask needs the same minor version"
        )
    if missing := [name for name in _LIBRARIES if expected[name] and not actual[name]]:
        return f"has no {', '.join(missing)}: install voxmill there with its dependencies"
    return None


def list_version_differences(processes: Sequence[Versions]) -> list[str]:
    """Name the libraries that occur in several versions, whose rounding may differ."""
    differences = []
    for name in _LIBRARIES:
        distinct = sorted({versions[name] for versions in processes if versions.get(name)})
        if len(distinct) > 1:
            differences.append(f"{name} {' and '.join(distinct)}")
    return differences


def _get_library_version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _parse_version_response(response: Any) -> Versions:
    return {"voxmill": response} if isinstance(response, str) else {}
