"""RReliefF (Robnik-Sikonja and Kononenko), as Weka computes it."""

import numpy as np

from voxmill.kernels.arrays import Array


def compute_rrelieff(
    features: Array, target: Array, neighbours: int = 10, sigma: float | None = None
) -> Array:
    """Return the RReliefF weight of each column of `features` for predicting `target`.

    With `sigma`, a neighbour's influence decays with its rank. A constant target gives zeros.
    """
    from scipy.spatial.distance import cdist

    row_count = len(target)
    table = np.column_stack([features, target]).astype(float)
    spans = np.ptp(table, axis=0)
    table /= np.where(spans > 0, spans, 1)
    distances = cdist(table[:, :-1], table[:, :-1], "cityblock")
    np.fill_diagonal(distances, np.inf)
    nearest = np.argsort(distances, axis=1, kind="stable")[:, : min(neighbours, row_count - 1)]
    ranks = np.arange(nearest.shape[1])
    influence = np.exp(-((ranks / sigma) ** 2)) if sigma else np.ones(len(ranks))
    differences = np.abs(table[nearest] - table[:, None])
    weighted = differences * (influence / influence.sum())[:, None]
    totals = weighted.sum(axis=(0, 1))
    feature_differences, target_differences = totals[:-1], totals[-1]
    if target_differences == 0:
        return np.zeros(features.shape[1])
    joint_differences = (weighted[..., :-1] * differences[..., -1:]).sum(axis=(0, 1))
    weights: Array = joint_differences / target_differences - (
        feature_differences - joint_differences
    ) / max(row_count - target_differences, 1e-12)
    return weights
