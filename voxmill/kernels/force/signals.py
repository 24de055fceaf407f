"""A recording in the tooth's frame, and resampling to a uniform time grid."""

import math
from typing import Any, NamedTuple

import numpy as np

from voxmill.kernels.arrays import Array, Double1D, Double2D
from voxmill.kernels.backends.dispatch import cpu_kernel, summing_cpu_kernel
from voxmill.kernels.loops import helper

# Velocities use means over this interval, which suppresses tracker noise and repeated poses.
MOVEMENT_STEP_S = 0.05


class UniformSignal(NamedTuple):
    """(channels, samples) values, sampled every `step_s` seconds."""

    values: Array
    step_s: float


class Signals(NamedTuple):
    time_s: Array
    wrench: Array
    """(6, samples): N and N·m."""
    pose_time_s: Array | None = None
    movement: Array | None = None
    """(6, pose samples): rotation in degrees and displacement in mm, since the start."""
    smooth_movement: UniformSignal | None = None

    @classmethod
    def from_wrench_and_movement(
        cls, time_s: Array, wrench: Array, pose_time_s: Array, movement: Array
    ) -> "Signals":
        steps = round((pose_time_s[-1] - pose_time_s[0]) / MOVEMENT_STEP_S)
        smooth = resample_uniformly(pose_time_s, movement, min(max(3, steps), len(pose_time_s)))
        return cls(time_s, wrench, pose_time_s, movement, smooth)


def resample_uniformly(time_s: Array, values: Array, count: int) -> UniformSignal:
    """Average `values` over `count` equal intervals. Uniform samples at that count are unchanged.

    A sample is constant between the midpoints to its two neighbours.
    """
    margin_s = (time_s[-1] - time_s[0]) / (len(time_s) - 1) / 2
    edges = np.empty(len(time_s) + 1)
    np.add(time_s[:-1], time_s[1:], out=edges[1:-1])
    edges[0], edges[-1] = 2 * (time_s[0] - margin_s), 2 * (time_s[-1] + margin_s)
    means = np.empty((len(values), count))
    _average_spans(edges, values, means)
    return UniformSignal(means, float(edges[-1] - edges[0]) / 2 / count)


def compute_norms(vectors: Array) -> Array:
    """Return the Euclidean norm, at each sample, of every three rows of `vectors`."""
    squares = vectors * vectors
    return np.asarray(np.sqrt(squares[0::3] + squares[1::3] + squares[2::3]))


@helper
def double_to_bits(value: float) -> Any:
    """Return a float64's bits. They order positive values, and an integer maximum vectorises."""
    return np.float64(value).view(np.int64)


@helper
def bits_to_double(bits: Any) -> Any:
    return np.int64(bits).view(np.float64)


@cpu_kernel
def _average_spans(edges: Double1D, values: Double2D, means: Double2D) -> None:
    width, last = (edges[-1] - edges[0]) / means.shape[1], values.shape[1] - 1
    sample = 0
    for span in range(means.shape[1]):
        end = edges[0] + (span + 1) * width
        # Summed about one of its values, a constant stays exactly constant.
        first = np.uintp(sample)
        for channel in range(values.shape[0]):
            means[channel, span] = values[channel, first]
        while sample < last and edges[sample + 1] <= end:
            sample += 1
            stop = end if sample == last else min(end, edges[sample + 1])
            weight = (stop - edges[sample]) / width
            for channel in range(values.shape[0]):
                residual = values[channel, np.uintp(sample)] - values[channel, first]
                means[channel, span] += residual * weight


@summing_cpu_kernel
def compute_load_norms(loads: Double2D, window: int) -> None:
    """Fill rows 6 to 9 with the norms of force and torque, and of their change from the start."""
    for load in range(2):
        x, y, z = loads[3 * load], loads[3 * load + 1], loads[3 * load + 2]
        x0 = y0 = z0 = 0.0
        for i in range(window):
            x0, y0, z0 = x0 + x[i], y0 + y[i], z0 + z[i]
        x0, y0, z0 = x0 / window, y0 / window, z0 / window
        size, added = loads[6 + load], loads[8 + load]
        for i in range(len(x)):
            size[i] = math.sqrt(x[i] ** 2 + y[i] ** 2 + z[i] ** 2)
        for i in range(len(x)):
            added[i] = math.sqrt((x[i] - x0) ** 2 + (y[i] - y0) ** 2 + (z[i] - z0) ** 2)


@summing_cpu_kernel
def compute_cross_products(wrench: Double2D, means: Double1D, products: Double2D) -> None:
    """Fill the upper triangle of `products` with centred dot products. A constant gives 0."""
    for a in range(6):
        for b in range(a, 6):
            total = 0.0
            for i in range(wrench.shape[1]):
                total += (wrench[a, i] - means[a]) * (wrench[b, i] - means[b])
            products[a, b] = total
