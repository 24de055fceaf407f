"""Studies: `from voxmill import study`."""

from voxmill.jobs.status import follow, status, stop
from voxmill.jobs.study.detaching import detach
from voxmill.jobs.study.dry_run import dry_run
from voxmill.jobs.study.parsing import Study, read_study
from voxmill.jobs.study.running import run

__all__ = ["Study", "detach", "dry_run", "follow", "read_study", "run", "status", "stop"]
