"""`from voxmill import audio`: the public name of `voxmill.jobs.audio`."""

from voxmill.jobs.audio import *  # noqa: F403
