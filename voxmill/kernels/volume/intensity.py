"""Detects whether a scan is in Hounsfield units, and rescales one that is not."""

from dataclasses import dataclass

import numpy as np

from voxmill.kernels.arrays import Array
from voxmill.kernels.volume.body import TISSUE_HU

_AIR_HU, _SOFT_TISSUE_HU = -1000, 30
_MAX_PADDING_FRACTION = 0.4


@dataclass(frozen=True)
class IntensityLevels:
    """A scan's intensities of air and of soft tissue, and whether they are in HU."""

    air: float
    tissue: float
    in_hu: bool

    @classmethod
    def from_sample(cls, sample: Array) -> "IntensityLevels":
        """Estimate the levels from a 3D subsample. They are equivariant to gain and offset."""
        values = np.sort(sample, axis=None).astype(np.float64)
        unpadded = np.sort(sample[~_find_padding(sample)]).astype(np.float64)
        if unpadded.size == 0 or unpadded[0] == unpadded[-1]:
            unpadded = values
        air = np.percentile(unpadded, 0.5)
        tissue = unpadded[unpadded >= min(unpadded.mean(), unpadded[-1])].mean()
        for _ in range(8):
            tissue = np.median(unpadded[unpadded >= min((air + tissue) / 2, unpadded[-1])])

        # In HU, fat or air lies well below 0, and much of whatever is not air lies near 0.
        non_air = values[values > TISSUE_HU]
        is_plausible = (
            values[0] < -50 and np.count_nonzero(np.abs(non_air) < 300) >= 0.2 * non_air.size
        )
        # In a scan with unsigned intensities, the values near 0 are air.
        is_offset = air > -400 and tissue > 500 and abs(values[0] - _AIR_HU) > 100
        in_hu = is_plausible and not is_offset
        return cls(float(air), float(tissue), bool(in_hu))

    def to_hu(self, values: Array) -> Array:
        """Rescale float32 values in place."""
        values -= np.float32(self.air)
        if self.tissue > self.air:
            values *= np.float32((_SOFT_TISSUE_HU - _AIR_HU) / (self.tissue - self.air))
        values += np.float32(_AIR_HU)
        return values


def _find_padding(sample: Array) -> Array:
    """Return the mask of the padding outside the field of view, dilated by one voxel.

    The minimum value is padding if it forms solid patches that cover less than
    `_MAX_PADDING_FRACTION`. Otherwise it is the air around a masked or clipped body.
    """
    is_minimum = sample == sample.min()
    in_patches = _dilate_mask(~_dilate_mask(~is_minimum, (1, 2)), (1, 2))
    is_padding = (
        2 * in_patches.sum() > is_minimum.sum() and is_minimum.mean() < _MAX_PADDING_FRACTION
    )
    return _dilate_mask(is_minimum & is_padding, (0, 1, 2))


def _dilate_mask(mask: Array, axes: tuple[int, ...]) -> Array:
    for axis in axes:
        indices = np.arange(mask.shape[axis])
        mask = (
            mask
            | mask.take(indices - 1, axis, mode="clip")
            | mask.take(indices + 1, axis, mode="clip")
        )
    return mask
