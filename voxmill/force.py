"""`from voxmill import force`: the public name of `voxmill.jobs.force`."""

from voxmill.jobs.force import *  # noqa: F403
