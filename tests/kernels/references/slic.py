"""SLIC as docs/methods.md defines it, in float64 and without shortcuts."""

import itertools

import numpy as np
from scipy import ndimage


def slic(volume, spacing, cells, params, steps):
    """Ids before the connectivity pass."""
    sigma = params.smoothing_mm / np.array(spacing)
    clamped = np.clip(volume, *params.window_hu).astype(float)
    values = ndimage.gaussian_filter(clamped, sigma, mode="nearest", truncate=3)
    coordinates = np.indices(volume.shape)
    cell = np.array(
        [np.searchsorted(e, w, "right") - 1 for e, w in zip(cells.edges, coordinates, strict=True)]
    )
    sampled = np.all([w % step == 0 for w, step in zip(coordinates, steps, strict=True)], axis=0)
    scale = [*np.multiply(spacing, params.compactness_hu / params.size_mm), 1]

    labels = np.ravel_multi_index(cell, cells.shape)
    for _ in range(params.iterations):
        counts = np.bincount(labels[sampled], minlength=cells.count)
        sums = [
            np.bincount(labels[sampled], c[sampled], cells.count)
            for c in (*coordinates, np.rint(values))
        ]
        centres = np.where(counts > 0, sums / np.maximum(counts, 1), np.inf)
        nearest = np.full(volume.shape, np.inf)
        for shift in itertools.product((-1, 0, 1), repeat=3):
            candidate = np.ravel_multi_index(
                cell + np.reshape(shift, (3, 1, 1, 1)), cells.shape, "clip"
            )
            parts = zip((*coordinates, values), centres, scale, strict=True)
            distance = sum(
                ((own - centre[candidate]) * weight) ** 2 for own, centre, weight in parts
            )
            labels = np.where(distance < nearest, candidate, labels)
            nearest = np.minimum(distance, nearest)
    return labels + 1
