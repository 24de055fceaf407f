"""The files in an output directory: which a command writes, and marking those of earlier runs."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from voxmill.jobs.plan import Planner, Steps, Task
from voxmill.storage.outputs.stale import LISTING_FILE, STALE_SUFFIX, mark_stale_files

log = logging.getLogger("voxmill")


def expand_templates(
    directory: Path, templates: Sequence[str], case_names: Iterable[str]
) -> tuple[list[Path], list[Path]]:
    """Return the paths of the templates without "{}", and those of the others for each case."""
    per_case = [template for template in templates if "{}" in template]
    return (
        [directory / template for template in templates if template not in per_case],
        [directory / template.format(name) for name in case_names for template in per_case],
    )


def mark_stale_outputs(
    planner: Planner,
    directory: Path,
    templates: Sequence[str],
    written: Collection[Path],
    sources: Mapping[str, Path] | None = None,
) -> Steps[None]:
    """Run `mark_stale_files` after a job has written its outputs, and log the result."""
    arguments = directory, templates, written, sources, set(planner.failures)
    renamed, listed = yield from planner.compute(Task("mark outputs", mark_stale_files, *arguments))
    for names, action in [
        (renamed, f"are outdated, and were renamed to *{STALE_SUFFIX}"),
        (listed, f"were not replaced, and are listed in {LISTING_FILE}"),
    ]:
        if names:
            example = directory / names[0]
            log.warning(
                "%d output(s) of earlier runs, such as %s, %s.", len(names), example, action
            )
