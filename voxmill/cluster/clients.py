"""The documented import path of `local_cluster`."""

from voxmill.cluster.client import local_cluster

__all__ = ["local_cluster"]
