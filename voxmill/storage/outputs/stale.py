"""Marks the outputs of earlier runs that the current run did not write.

An unmodified output that is known to be outdated gets the suffix `.stale`. Any other is kept,
since a directory may be filled by one command per case, and is listed in `earlier-outputs.csv`.
"""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from voxmill.errors import InputError
from voxmill.storage.filesystem import (
    find_matches,
    is_local,
    read_fingerprints,
    resolve_relative_path,
)
from voxmill.storage.outputs.atomic import write_atomically
from voxmill.storage.outputs.ownership import (
    is_recorded,
    is_unmodified,
    remove_output,
    write_output,
)
from voxmill.storage.outputs.status import STATE_DIRECTORY
from voxmill.storage.outputs.tables import write_table

STALE_SUFFIX = ".stale"
LISTING_FILE = "earlier-outputs.csv"


class StaleOutputs(NamedTuple):
    """Paths relative to the output directory."""

    renamed: list[str]
    listed: list[str]


def mark_stale_files(
    directory: Path,
    templates: Sequence[str],
    written: Collection[Path],
    sources: Mapping[str, Path] | None,
    failed_cases: Collection[str],
) -> StaleOutputs:
    """Rename or list voxmill's files in `directory` that match `templates` and are not `written`.

    A template is a glob in which `{}` stands for a case's name. `sources` maps this run's cases to
    their inputs. It is None if the outputs are only valid together, as an evaluation's are.
    """
    manifest_path = directory / STATE_DIRECTORY / "outputs.json"
    manifest = _read_manifest(manifest_path)
    original = json.dumps(manifest)
    inputs, reasons = manifest["inputs"], manifest["earlier"]
    succeeded = {case: path for case, path in (sources or {}).items() if case not in failed_cases}
    current, result = set(map(str, written)), StaleOutputs([], [])
    for case, name in _find_outputs(directory, templates):
        path = directory / name
        reasons.pop(name, None)
        if str(path) in current or not is_recorded(path):
            continue
        if sources is None or case in succeeded:
            reason, is_outdated = "the last run superseded it", True
        elif case in inputs and (change := _detect_change(manifest_path, *inputs[case])):
            reason, is_outdated = change
        elif case in failed_cases:
            reason, is_outdated = "its case failed in the last run", False
        else:
            reason, is_outdated = "the last run did not write it", False
        if is_outdated and _rename_as_stale(path):
            result.renamed.append(name)
        else:
            reasons[name] = reason
            result.listed.append(name)
    for case, path in succeeded.items():
        inputs[case] = [_get_input_paths(path, manifest_path), _read_fingerprint(path)]
    for name in [name for name in reasons if not (directory / name).exists()]:
        del reasons[name]
    if json.dumps(manifest) != original:
        with write_atomically(manifest_path) as temporary_path:
            temporary_path.write_text(json.dumps(manifest))
    write_listing(directory, dict(sorted(reasons.items())))
    return result


def _read_manifest(path: Path) -> dict[str, dict[str, Any]]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):
        return {"inputs": {}, "earlier": {}}


def write_listing(directory: Path, reasons: Mapping[str, str]) -> None:
    """Write why each relative path is not current, or remove the listing if there is none."""
    path = directory / LISTING_FILE
    if not reasons:
        remove_output(path)
        return
    # An edited listing is kept, and does not fail a job that has finished.
    with suppress(InputError):
        write_table(path, [{"file": list(reasons), "reason": list(reasons.values())}])


def _find_outputs(directory: Path, templates: Sequence[str]) -> Iterator[tuple[str | None, str]]:
    """Yield the case and the relative path of each file that matches a template."""
    for template in templates:
        expression = re.escape(template).replace(r"\{\}", "([^/]+)").replace(r"\*", "[^/]*")
        for path in find_matches(directory, template.format("*")):
            name = "/".join(path.parts[-template.count("/") - 1 :])
            if match := re.fullmatch(expression, name):
                yield next(iter(match.groups()), None), name


def _rename_as_stale(path: Path) -> bool:
    """Return False if `path`, or an older stale copy of it, was edited."""
    if not is_unmodified(path):
        return False
    try:
        with (
            write_output(path.with_name(path.name + STALE_SUFFIX)) as temporary_path,
            path.open("rb") as source,
            temporary_path.open("wb") as destination,
        ):
            shutil.copyfileobj(source, destination)
    except InputError:
        return False
    remove_output(path)
    return True


def _get_input_paths(path: Path, manifest_path: Path) -> list[str]:
    """An absolute path survives moving the outputs, and a relative one moving the inputs too."""
    if is_local(path) and is_local(manifest_path):
        resolved = path.resolve()
        return [str(resolved), os.path.relpath(resolved, manifest_path.parent.resolve())]
    return [str(path)]


def _detect_change(
    manifest_path: Path, input_paths: list[str], expected: list[Any] | None
) -> tuple[str, bool] | None:
    """Return how an input has changed and whether its outputs are certainly outdated, or None."""
    paths = [
        Path(text) if text.startswith("/") else resolve_relative_path(manifest_path, text)
        for text in input_paths
    ]
    fingerprints = [_read_fingerprint(path) for path in paths]
    if expected in fingerprints:
        return None
    # Copying a local file changes its modification time (an int), but never an ETag (a str).
    if expected and any(
        size == expected[0] and isinstance(version, int)
        for size, version in filter(None, fingerprints)
    ):
        return "its input has the same size, but another modification time", False
    return "its input has changed or is missing", True


def _read_fingerprint(path: Path) -> list[Any] | None:
    try:
        (fingerprint,) = read_fingerprints([path])
    except OSError:
        return None
    return [fingerprint.size, fingerprint.version]
