"""Evenly spread directions, from the faces of regular solids."""

import math

import numpy as np

from voxmill.kernels.arrays import Array

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def _list_cyclic_permutations(short: float, long: float) -> list[Array]:
    return [np.roll((0, sign * short, long), shift) for shift in range(3) for sign in (1, -1)]


_AXES = {
    "cube": list(np.eye(3)),
    "dodecahedron": _list_cyclic_permutations(1, _GOLDEN_RATIO),
    "icosahedron": [np.array((z, y, 1)) for z in (1, -1) for y in (1, -1)]
    + _list_cyclic_permutations(_GOLDEN_RATIO, 1 / _GOLDEN_RATIO),
}


def face_axes(solid: str) -> Array:
    """Return one unit normal for each pair of opposite faces of a regular polyhedron.

    Parameters
    ----------
    solid : {"cube", "dodecahedron", "icosahedron"}
        The polyhedron.

    Returns
    -------
    (faces / 2, 3) float64 array
        Unit vectors (z, y, x).

    Examples
    --------
    >>> face_axes("icosahedron").shape
    (10, 3)
    """
    axes = np.array(_AXES[solid], np.float64)
    return np.asarray(axes / np.linalg.norm(axes, axis=1, keepdims=True))
