"""Synthetic scans of a simple trunk, with organ labels, for the demo and the tests."""

from collections.abc import Iterable, Sequence

import numpy as np

from voxmill.kernels.arrays import Array

# Centre (z, y, x) and radii in mm, and HU. Later organs cover earlier ones.
_ORGANS = {
    "liver": ((-5, -8, -42), (38, 42, 42), 60),
    "spleen": ((0, 18, 62), (24, 22, 16), 50),
    "lung_right": ((62, 0, -48), (44, 44, 32), -820),
    "lung_left": ((62, 0, 48), (44, 44, 32), -820),
    "kidney_right": ((-52, 30, -44), (26, 15, 17), 35),
    "kidney_left": ((-46, 30, 44), (26, 15, 17), 35),
    "spine": ((0, 44, 0), (400, 15, 17), 450),
}
ORGAN_NAMES = dict(enumerate(_ORGANS, 1))


def phantom(
    seed: int, shape: Sequence[int] = (56, 72, 88), spacing_mm: Sequence[float] = (4.0, 3.0, 3.0)
) -> tuple[Array, Array]:
    """Generate a synthetic CT scan of a trunk, and its organ labels.

    The solid organs differ from the surrounding tissue by about the noise's standard deviation.

    Parameters
    ----------
    seed : int
        Seed for the size, position and deformation of the trunk and organs, and for the noise.
    shape : sequence of 3 ints
        Number of voxels along the axes, which run superior, posterior and left.
    spacing_mm : sequence of 3 floats
        Voxel spacing along those axes, in mm.

    Returns
    -------
    scan : int16 array
        Intensities, in HU.
    labels : uint8 array
        The keys of `ORGAN_NAMES`, and 0 for the background.

    Examples
    --------
    >>> scan, labels = phantom(seed=0)
    >>> scan.shape, ORGAN_NAMES[int(labels.max())]
    ((56, 72, 88), 'spine')
    """
    rng = np.random.default_rng(seed)
    axes = [(np.arange(n) - (n - 1) / 2) * step for n, step in zip(shape, spacing_mm, strict=True)]
    mesh = np.meshgrid(*axes, indexing="ij", sparse=True)
    coordinates = [
        (mesh[axis] + rng.normal(0, 5)) * rng.uniform(0.9, 1.1)
        + 4 * np.sin(mesh[(axis + 1) % 3] / 25 + rng.uniform(0, 7))
        for axis in range(3)
    ]

    def compute_ellipsoid_mask(centre: Iterable[float], radii: Iterable[float]) -> Array:
        terms = (
            ((position - c) / r) ** 2
            for position, c, r in zip(coordinates, centre, radii, strict=True)
        )
        return np.asarray(sum(terms)) <= 1

    scan = np.full(tuple(shape), -1000.0)
    scan[compute_ellipsoid_mask((0, 0, 0), (900, 82, 108))] = -100
    trunk = compute_ellipsoid_mask((0, 0, 0), (900, 72, 97))
    scan[trunk] = 10
    labels = np.zeros(scan.shape, np.uint8)
    for label, (centre, radii, hu) in enumerate(_ORGANS.values(), 1):
        organ = trunk & compute_ellipsoid_mask(
            centre + rng.normal(0, 3, 3), radii * rng.uniform(0.85, 1.15, 3)
        )
        scan[organ], labels[organ] = hu + rng.normal(0, 5), label
    return np.rint(scan + rng.normal(0, 20, scan.shape)).astype(np.int16), labels
