"""Disjoint sets that many threads can merge at once. The root of a set is its lowest index."""

from typing import Any

import numpy as np

from voxmill.kernels.loops import atomic_min, helper


@helper
def find_root(parents: Any, node: Any) -> Any:
    root = np.int32(node)
    while parents[np.uintp(root)] != root:
        root = parents[np.uintp(root)]
    return root


@helper
def merge_sets(parents: Any, first: Any, second: Any) -> None:
    a = find_root(parents, first)
    b = find_root(parents, second)
    while a != b:
        # Another thread may have linked the later root meanwhile: then follow its link.
        later = max(a, b)
        b = min(a, b)
        previous = atomic_min(parents, np.uintp(later), b)
        a = b if previous == later else previous
