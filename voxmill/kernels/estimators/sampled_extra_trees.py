"""Extremely randomised classification trees for tables of about 100,000 rows.

The method is that of scikit-learn's `ExtraTreeClassifier` with the Gini criterion, with one change:
a node scores its candidate splits on at most `_SAMPLED_ROWS_PER_CLASS` rows of each class, weighted
to stand for all of them. Every row is still partitioned, and counts in its leaf.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from voxmill.kernels.arrays import Array, Double1D, Float1D, Float2D, Int1D, Int2D, Sum1D
from voxmill.kernels.backends.dispatch import cpu_kernel
from voxmill.kernels.loops import helper

_SAMPLED_ROWS_PER_CLASS = 256

# Columns of the node table. A node owns row_order[_START:_END]; _LEFT is 0 in a leaf.
_FEATURE, _LEFT, _START, _END = range(4)
# Rows of the statistics table, which has a column for each candidate split of the current node.
_MIN, _MAX, _THRESHOLD = range(3)
_RIGHT_COUNT, _CLASS_RIGHT, _RIGHT_WEIGHT, _LEFT_SQUARES, _RIGHT_SQUARES = range(3, 8)


@dataclass(frozen=True)
class ExtraTree:
    """One tree. The arrays have an element for each node, except `row_order` and `gains`."""

    features: Array
    thresholds: Array
    left_children: Array
    """0 for a leaf. The right child's index is one more."""
    starts: Array
    ends: Array
    row_order: Array
    """The training rows that reach a node are `row_order[start:end]`."""
    gains: Array
    """For each feature, the decrease in weighted Gini impurity from the splits on it."""

    def sum_by_node(self, values: Array) -> Array:
        """For each node, the sum of `values`, one for each training row, over its rows."""
        cumulative = np.zeros(len(values) + 1)
        np.cumsum(values[self.row_order], out=cumulative[1:])
        return np.asarray(cumulative[self.ends] - cumulative[self.starts])


class ExtraTreeFitter:
    """Fits any number of trees to one table, which is converted once.

    Parameters
    ----------
    features : (rows, features) array
        Copied unless it is float32 in C order.
    classes, weights : (rows,) arrays
        Each row's class, and its positive weight.
    candidate_count : int
        The number of features for which a node draws a threshold.
    min_leaf_rows : int
        The minimum number of rows in a leaf.
    """

    def __init__(
        self,
        features: Array,
        classes: Array,
        weights: Array,
        candidate_count: int,
        min_leaf_rows: int,
    ) -> None:
        self._table = np.require(features, np.float32, ["C", "W"])
        self._classes, self._weights = classes.astype(np.int32), weights.astype(np.float32)
        self._class_order = np.argsort(classes, kind="stable").astype(np.int32)
        self._min_leaf_rows = min_leaf_rows
        self._sample_values = np.empty((len(classes), candidate_count), np.float32)

    def fit_tree(self, seed: int) -> ExtraTree:
        row_count, feature_count = self._table.shape
        capacity = 2 * (row_count // self._min_leaf_rows) + 1
        nodes, thresholds = np.zeros((capacity, 4), np.int32), np.zeros(capacity, np.float32)
        row_order, gains = self._class_order.copy(), np.zeros(feature_count)
        _grow_tree(
            self._table,
            self._classes,
            self._weights,
            self._min_leaf_rows,
            max(_SAMPLED_ROWS_PER_CLASS, 8 * self._min_leaf_rows),
            np.random.SeedSequence(seed).generate_state(1, np.uint64),
            np.arange(feature_count, dtype=np.int32),
            np.empty((3, row_count + 1), np.int32),
            np.empty(row_count, np.float32),
            self._sample_values,
            np.empty((8, self._sample_values.shape[1]), np.float32),
            row_order,
            nodes,
            thresholds,
            gains,
        )
        node_count = nodes[:, _LEFT].max() + 2 if nodes[0, _LEFT] else 1
        features, left_children, starts, ends = nodes[:node_count].T
        return ExtraTree(
            features, thresholds[:node_count], left_children, starts, ends, row_order, gains
        )


@helper
def _draw_uniform(state: Any) -> Any:
    """A float64 in [0, 1), from the top 24 bits of Knuth's 64-bit linear congruential generator."""
    state[0] = state[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return np.int64(state[0] >> np.uint64(40)) * 2.0**-24


@helper
def _sample_rows(
    rows: Any, classes: Any, weights: Any, limit: Any, state: Any, sample: Any, sample_weights: Any
) -> Any:
    """Systematically sample at most `limit` of each class of `rows`, which are sorted by class.

    Returns the sample's size.
    """
    start, size = 0, 0
    while start < rows.shape[0]:
        label, end, upper = classes[np.uintp(rows[start])], start + 1, rows.shape[0]
        while end < upper:
            middle = (end + upper) >> 1
            is_same = classes[np.uintp(rows[np.uintp(middle)])] == label
            end, upper = (middle + 1 if is_same else end), (upper if is_same else middle)
        count = min(end - start, limit)
        stride, phase = (end - start) / count, _draw_uniform(state)
        for index in range(count):
            row = rows[np.uintp(start + int((index + phase) * stride))]
            sample[np.uintp(size)] = row
            sample_weights[np.uintp(size)] = weights[np.uintp(row)] * stride
            size += 1
        start = end
    return size


@helper
def _draw_thresholds(
    table: Any, sample: Any, candidates: Any, state: Any, values: Any, statistics: Any
) -> Any:
    """Gather the sample's `values`, and draw a threshold within each candidate feature's range.

    Returns whether any candidate varies.
    """
    minima, maxima = statistics[_MIN], statistics[_MAX]
    for candidate in range(candidates.shape[0]):
        minima[candidate], maxima[candidate] = np.inf, -np.inf
    for index in range(sample.shape[0]):
        source, target = table[np.uintp(sample[index])], values[index]
        for candidate in range(candidates.shape[0]):
            target[candidate] = source[np.uintp(candidates[candidate])]
    for index in range(sample.shape[0]):
        for candidate in range(candidates.shape[0]):
            value = values[index, candidate]
            minima[candidate] = value if value < minima[candidate] else minima[candidate]
            maxima[candidate] = value if value > maxima[candidate] else maxima[candidate]
    varies = False
    for candidate in range(candidates.shape[0]):
        low, high = minima[candidate], maxima[candidate]
        threshold = np.float32(low + _draw_uniform(state) * (np.float64(high) - low))
        statistics[_THRESHOLD, candidate] = threshold if threshold < high else low
        varies |= low < high
    return varies


@helper
def _select_split(
    values: Any, sample: Any, classes: Any, weights: Any, min_leaf_rows: Any, statistics: Any
) -> Any:
    """The best candidate and its decrease in impurity. -1 if each leaves a side too few rows."""
    candidate_count, size, zero = statistics.shape[1], sample.shape[0], np.float32(0)
    for statistic in range(_RIGHT_COUNT, statistics.shape[0]):
        for candidate in range(candidate_count):
            statistics[statistic, candidate] = zero
    thresholds, right_counts = statistics[_THRESHOLD], statistics[_RIGHT_COUNT]
    class_right = statistics[_CLASS_RIGHT]
    class_weight, total_weight, total_squares = zero, zero, zero
    for index in range(size):
        weight = weights[index]
        class_weight += weight
        for candidate in range(candidate_count):
            is_right = values[index, candidate] > thresholds[candidate]
            class_right[candidate] += weight if is_right else zero
            right_counts[candidate] += np.float32(1) if is_right else zero
        if (
            index + 1 < size
            and classes[np.uintp(sample[index])] == classes[np.uintp(sample[index + 1])]
        ):
            continue
        for candidate in range(candidate_count):
            right = class_right[candidate]
            statistics[_RIGHT_WEIGHT, candidate] += right
            statistics[_RIGHT_SQUARES, candidate] += right * right
            statistics[_LEFT_SQUARES, candidate] += (class_weight - right) * (class_weight - right)
            class_right[candidate] = zero
        total_weight += class_weight
        total_squares += class_weight * class_weight
        class_weight = zero
    best, best_score, tiny = -1, np.float32(-1), np.float32(1e-30)
    for candidate in range(candidate_count):
        right_weight, right_count = statistics[_RIGHT_WEIGHT, candidate], right_counts[candidate]
        score = statistics[_RIGHT_SQUARES, candidate] / max(right_weight, tiny)
        score += statistics[_LEFT_SQUARES, candidate] / max(total_weight - right_weight, tiny)
        is_better = (min(right_count, size - right_count) >= min_leaf_rows) & (score > best_score)
        best, best_score = (candidate if is_better else best), (score if is_better else best_score)
    return best, max(best_score - total_squares / max(total_weight, tiny), zero)


@helper
def _partition_rows(table: Any, feature: Any, threshold: Any, rows: Any, buffer: Any) -> Any:
    """Stably move the rows that go left to the front of `rows`, and return their count."""
    for index in range(rows.shape[0]):
        buffer[index] = table[np.uintp(rows[index]), np.uintp(feature)] > threshold
    left_count, right_count = 0, 0
    for index in range(rows.shape[0]):
        row, is_right = rows[index], buffer[index]
        rows[np.uintp(left_count)], buffer[np.uintp(right_count)] = row, row
        left_count += 1 - is_right
        right_count += is_right
    for index in range(right_count):
        rows[np.uintp(left_count + index)] = buffer[index]
    return left_count


@cpu_kernel
def _grow_tree(
    table: Float2D,
    classes: Int1D,
    weights: Float1D,
    min_leaf_rows: int,
    sample_limit: int,
    state: Sum1D,
    permutation: Int1D,
    scratch: Int2D,
    sample_weights: Float1D,
    values: Float2D,
    statistics: Float2D,
    row_order: Int1D,
    nodes: Int2D,
    thresholds: Float1D,
    gains: Double1D,
) -> None:
    """Grow depth first, which keeps a subtree in the cache. `row_order` starts in class order."""
    stack, sample_buffer, partition_buffer = scratch[0], scratch[1], scratch[2]
    feature_count, candidate_count = table.shape[1], values.shape[1]
    nodes[0, _END], stack[0] = row_order.shape[0], 0
    stack_size, node_count = 1, 1
    while stack_size:
        stack_size -= 1
        node = stack[stack_size]
        start, end = nodes[node, _START], nodes[node, _END]
        rows = row_order[start:end]
        if end - start < 2 * min_leaf_rows or classes[rows[0]] == classes[rows[-1]]:
            continue
        best, gain, first = -1, np.float32(0), 0
        # A sample can miss a rare value, so a node that it gives no split is retried on all rows.
        for limit in (np.int64(sample_limit), np.int64(end - start)):
            size = _sample_rows(rows, classes, weights, limit, state, sample_buffer, sample_weights)
            sample = sample_buffer[:size]
            # Constant features are replaced by further ones, until one varies or none is left.
            for offset in range(0, feature_count, candidate_count):
                first = min(offset, feature_count - candidate_count)
                for index in range(offset, first + candidate_count):
                    other = index + int(_draw_uniform(state) * (feature_count - index))
                    permutation[index], permutation[other] = permutation[other], permutation[index]
                candidates = permutation[first : first + candidate_count]
                if _draw_thresholds(table, sample, candidates, state, values, statistics):
                    break
            best, gain = _select_split(
                values, sample, classes, sample_weights, min_leaf_rows, statistics
            )
            if best >= 0 or size == end - start:
                break
        if best < 0:
            continue
        feature, threshold = permutation[first + best], statistics[_THRESHOLD, best]
        middle = start + _partition_rows(table, feature, threshold, rows, partition_buffer)
        nodes[node, _FEATURE], nodes[node, _LEFT], thresholds[node] = feature, node_count, threshold
        gains[feature] += gain
        nodes[node_count, _START], nodes[node_count, _END] = start, middle
        nodes[node_count + 1, _START], nodes[node_count + 1, _END] = middle, end
        stack[stack_size], stack[stack_size + 1] = node_count + 1, node_count
        stack_size += 2
        node_count += 2
