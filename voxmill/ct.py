"""`from voxmill import ct`: the public name of `voxmill.jobs.ct`."""

from voxmill.jobs.ct import *  # noqa: F403
