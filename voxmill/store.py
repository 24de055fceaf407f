"""The store's size, and pruning it: `from voxmill import store`."""

from voxmill.jobs.pruning import prune, usage

__all__ = ["prune", "usage"]
