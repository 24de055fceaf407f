"""The hot loops of `boosting`: binning, row sampling, and growing one tree."""

from typing import Any

import numpy as np

from voxmill.kernels.arrays import (
    Byte2D,
    Double1D,
    Float1D,
    Float2D,
    Int1D,
    Int2D,
    Long1D,
    Long2D,
)
from voxmill.kernels.backends.dispatch import cpu_kernel, summing_cpu_kernel
from voxmill.kernels.loops import helper

BIN_COUNT = 32
_L2 = 10.0
_MIN_HESSIAN = 0.1
# Sampling probabilities are integers with this many fractional bits.
_PROBABILITY_BITS = 24
# Histograms that one pass over a node's rows fills, so that their additions overlap.
GROUP_SIZE = 4

# Columns of the node table. A node owns the sampled rows _START:_END; LEFT is 0 in a leaf.
FEATURE, BIN, LEFT, _START, _END = range(5)


@cpu_kernel
def assign_bins(columns: Float2D, edges: Float2D, bins: Byte2D) -> None:
    """A value's bin is the number of its feature's edges that it exceeds."""
    for feature in range(columns.shape[0]):
        values, output, limits = columns[feature], bins[feature], edges[feature]
        for row in range(values.shape[0]):
            exceeded = np.int32(0)
            for edge in range(BIN_COUNT - 1):
                exceeded = np.int32(exceeded + (values[row] > limits[edge]))
            output[row] = exceeded


@helper
def _compute_priority(probability: Any, target: Any) -> Any:
    """|gradient| + Hessian, with a floor that gives every row a chance to be sampled."""
    return (
        abs(probability - target) + probability * (np.float32(1) - probability) + np.float32(1e-3)
    )


@summing_cpu_kernel
def sample_rows(
    probabilities: Float1D,
    targets: Float1D,
    budget: float,
    phase: float,
    rows: Int2D,
    words: Long2D,
    nodes: Int2D,
    sums: Long2D,
    unit: Double1D,
) -> None:
    """Systematically sample about `budget` rows for the root, with inverse-probability weights.

    `probabilities` comes in as tanh(log odds / 2). `unit` is set to the fixed-point scale, which
    keeps every sum of gradients or Hessians within 31 bits.
    """
    row_count, total = probabilities.shape[0], 0.0
    for row in range(row_count):
        probabilities[row] = np.float32(0.5) + np.float32(0.5) * probabilities[row]
        total += _compute_priority(probabilities[row], targets[row])
    fixed_one = np.float32(1 << _PROBABILITY_BITS)
    rate = np.float32(fixed_one * (budget / total if budget < row_count else 1e9))
    unit[0] = 2.0**29 / (total + 1)
    sampled, inclusion_probabilities = rows[0], rows[1]
    for row in range(row_count):
        inclusion_probability = min(
            fixed_one, rate * _compute_priority(probabilities[row], targets[row])
        )
        inclusion_probabilities[row] = np.int32(inclusion_probability)
    cumulative = min(np.int64(phase * fixed_one), np.int64(fixed_one) - 1)
    for row in range(row_count):
        sampled[np.uintp(cumulative >> _PROBABILITY_BITS)] = row
        cumulative += inclusion_probabilities[row]
    sample_size, word_sum, scale = cumulative >> _PROBABILITY_BITS, 0, unit[0] * fixed_one
    for index in range(sample_size):
        sampled_row = np.uintp(sampled[index])
        probability, weight = (
            probabilities[sampled_row],
            scale / inclusion_probabilities[sampled_row],
        )
        gradient = np.int64(weight * (probability - targets[sampled_row]))
        words[0, index] = (gradient << 32) + np.int64(weight * probability * (1 - probability))
        word_sum += words[0, index]
    nodes[0, _END], sums[0, 0] = sample_size, word_sum


@helper
def _build_histograms(bins: Any, features: Any, rows: Any, words: Any, histograms: Any) -> None:
    """The histograms of up to `GROUP_SIZE` features."""
    for slot in range(GROUP_SIZE * BIN_COUNT):
        histograms[slot] = 0
    last = features.shape[0] - 1
    a, b = bins[features[0]], bins[features[min(1, last)]]
    c, d = bins[features[min(2, last)]], bins[features[min(3, last)]]
    for index in range(rows.shape[0]):
        row, word = np.uintp(rows[index]), words[index]
        histograms[a[row]] += word
        histograms[BIN_COUNT + b[row]] += word
        histograms[2 * BIN_COUNT + c[row]] += word
        histograms[3 * BIN_COUNT + d[row]] += word


@helper
def _compute_score(word: Any, unit: Any) -> Any:
    gradient = np.float64(word >> 32)
    return gradient * gradient / ((word & 0xFFFFFFFF) + _L2 * unit)


@helper
def _scan_histogram(histogram: Any, total: Any, unit: Any, score_to_beat: Any) -> Any:
    """The best split's score, last left bin and left sum. The bin is -1 if none beats the score."""
    best_score, best_bin, best_left, left = score_to_beat, -1, 0, 0
    for bin_index in range(BIN_COUNT - 1):
        left += histogram[bin_index]
        score = _compute_score(left, unit) + _compute_score(total - left, unit)
        min_hessian = min(left & 0xFFFFFFFF, (total - left) & 0xFFFFFFFF)
        if score > best_score and min_hessian >= _MIN_HESSIAN * unit:
            best_score, best_bin, best_left = score, bin_index, left
    return best_score, best_bin, best_left


@helper
def _find_split(
    bins: Any,
    candidates: Any,
    rows: Any,
    words: Any,
    histograms: Any,
    unit: Any,
    node: Any,
    total: Any,
) -> Any:
    """Write the best split to `node`. Returns its gain, and the sum of the words that go left."""
    unsplit_score = _compute_score(total, unit)
    best_score, best_left = unsplit_score, 0
    for first in range(0, candidates.shape[0], GROUP_SIZE):
        group = candidates[first : first + GROUP_SIZE]
        _build_histograms(bins, group, rows, words, histograms)
        for member in range(group.shape[0]):
            best_score, split_bin, left = _scan_histogram(
                histograms[member * BIN_COUNT :], total, unit, best_score
            )
            if split_bin >= 0:
                node[FEATURE], node[BIN], best_left = group[member], split_bin, left
    return (best_score - unsplit_score) / unit, best_left


@helper
def _partition_rows(column: Any, rows: Any, words: Any, node: Any) -> Any:
    """Stably move the node's rows that go left to the front. Returns where the others start."""
    left, right, split_bin = np.uintp(node[_START]), np.uintp(0), node[BIN]
    for index in range(np.uintp(node[_START]), np.uintp(node[_END])):
        row, word = rows[0, index], words[0, index]
        is_right = np.uintp(column[np.uintp(row)] > split_bin)
        rows[0, left], words[0, left], rows[1, right], words[1, right] = row, word, row, word
        left += np.uintp(1) - is_right
        right += is_right
    for index in range(right):
        rows[0, left + index], words[0, left + index] = rows[1, index], words[1, index]
    return left


@cpu_kernel
def grow_tree(
    bins: Byte2D,
    uniforms: Float2D,
    permutation: Int1D,
    rows: Int2D,
    words: Long2D,
    histograms: Long1D,
    unit: Double1D,
    nodes: Int2D,
    sums: Long2D,
    gains: Double1D,
) -> None:
    """Split the leaf with the largest gain until `nodes` is full. A right child follows the left.

    A node's row of `uniforms` draws its candidate features, by a partial shuffle of `permutation`.
    `sums` holds each node's sum of words, and below it the part that its best split sends left.
    """
    searched_count, node_count, candidates = 0, 1, permutation[: uniforms.shape[1]]
    while node_count < nodes.shape[0]:
        for new in range(searched_count, node_count):
            for index in range(candidates.shape[0]):
                other = index + int(np.float64(uniforms[new, index]) * (bins.shape[0] - index))
                permutation[index], permutation[other] = permutation[other], permutation[index]
            start, end = nodes[new, _START], nodes[new, _END]
            node_rows, node_words = rows[0, start:end], words[0, start:end]
            gains[new], sums[1, new] = _find_split(
                bins,
                candidates,
                node_rows,
                node_words,
                histograms,
                unit[0],
                nodes[new],
                sums[0, new],
            )
        searched_count, best, best_gain = node_count, -1, 0.0
        for index in range(node_count):
            if nodes[index, LEFT] == 0 and gains[index] > best_gain:
                best, best_gain = index, gains[index]
        if best < 0:
            return
        node, left, right = nodes[best], node_count, node_count + 1
        middle = _partition_rows(bins[node[FEATURE]], rows, words, node)
        node[LEFT] = left
        nodes[left, _START], nodes[left, _END] = node[_START], middle
        nodes[right, _START], nodes[right, _END] = middle, node[_END]
        sums[0, left], sums[0, right] = sums[1, best], sums[0, best] - sums[1, best]
        node_count += 2


@cpu_kernel
def add_tree(
    bins: Byte2D,
    nodes: Int2D,
    sums: Long1D,
    unit: Double1D,
    learning_rate: float,
    steps: Float1D,
    row_nodes: Int1D,
    log_odds: Float1D,
) -> None:
    """Compute each node's Newton step, and add each row's leaf's to `log_odds`.

    All rows pass each split in turn, in a loop that vectorises.
    """
    for row in range(log_odds.shape[0]):
        row_nodes[row] = 0
    for node in range(nodes.shape[0]):
        hessian = (sums[node] & 0xFFFFFFFF) + _L2 * unit[0]
        steps[node] = -learning_rate * (sums[node] >> 32) / hessian
        column, current = bins[nodes[node, FEATURE]], np.int32(node)
        split_bin, left = nodes[node, BIN], nodes[node, LEFT]
        for row in range(log_odds.shape[0] if left else 0):
            child = np.int32(left + (column[row] > split_bin))
            row_nodes[row] = np.int32(
                row_nodes[row] + (child - current) * (row_nodes[row] == current)
            )
    for row in range(log_odds.shape[0]):
        log_odds[row] += steps[np.uintp(row_nodes[row])]
