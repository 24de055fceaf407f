"""The released commit that the CT benchmarks compare with. It needs this repository's history."""

import compileall
import subprocess
from pathlib import Path

COMMIT = "c7cadd9"
_ROOT = Path(__file__).parents[1]


def get_versions() -> dict[str, Path]:
    """The `PYTHONPATH` of the release and of this checkout. The release keeps its compiled code."""
    directory = _ROOT / "build" / COMMIT
    if not (directory / "voxmill").exists():
        archive = subprocess.check_output(["git", "archive", COMMIT, "voxmill"], cwd=_ROOT)
        directory.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x"], input=archive, cwd=directory, check=True)
    versions = {COMMIT: directory, "now": _ROOT}
    # An installed package has its bytecode, whatever PYTHONDONTWRITEBYTECODE says.
    for root in versions.values():
        compileall.compile_dir(root / "voxmill", quiet=1)
    return versions
