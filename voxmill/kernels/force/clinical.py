"""The clinical features: integrals, means and peaks along each anatomical direction."""

import math
from collections.abc import Iterator

import numpy as np

from voxmill.kernels.arrays import Array, Double1D, Double2D
from voxmill.kernels.backends.dispatch import cpu_kernel, summing_cpu_kernel
from voxmill.kernels.force.definitions import ORIENTATION, POSITION, FeatureDefinition
from voxmill.kernels.force.signals import Signals, bits_to_double, double_to_bits

# For X, Y and Z: the positive direction, the negative one, and the axis as a whole.
_TRANSLATION_NAMES = (
    ("buccal", "lingual", "buccolingual"),
    ("mesial", "distal", "mesiodistal"),
    ("extrusion", "intrusion", "axial"),
)
_ROTATION_NAMES = (
    ("distal_angulation", "mesial_angulation", "angulation"),
    ("buccoversion", "linguoversion", "buccolingual_rocking"),
    ("mesiolingual_twist", "mesiobuccal_twist", "twist"),
)
_LOBE_COUNT = 10


def _list_lobe_names(
    names: tuple[tuple[str, ...], ...], relation: str
) -> Iterator[tuple[str, str, str]]:
    """Yield each lobe's name, direction and averaging interval, as in `_measure_lobes`."""
    for axis, (positive, negative, both) in zip("XYZ", names, strict=True):
        yield positive, f"{relation} +{axis}", "while it acts that way"
        yield negative, f"{relation} -{axis}", "while it acts that way"
        yield both, f"{relation} {axis}, either way", "over the recording"
    yield "total", "in any direction", "over the recording"


def _define_features() -> Iterator[FeatureDefinition]:
    yield FeatureDefinition("duration", "s", "Time from the first force sample to the last")
    for load, unit, lobes in (
        ("force", "N", _list_lobe_names(_TRANSLATION_NAMES, "along")),
        ("torque", "N·m", _list_lobe_names(_ROTATION_NAMES, "about")),
    ):
        for name, direction, interval in lobes:
            yield FeatureDefinition(
                f"{name}_{load}_area", f"{unit}·s", f"Area under the {load} {direction}"
            )
            yield FeatureDefinition(
                f"{name}_{load}_mean", unit, f"Mean {load} {direction}, {interval}"
            )
            yield FeatureDefinition(f"{name}_{load}_peak", unit, f"Greatest {load} {direction}")
    rotation_features = []
    for name, direction, interval in _list_lobe_names(_ROTATION_NAMES, "about"):
        rotation_features += [
            (f"{name}_rotation", "°", f"All rotation {direction}, added up"),
            (f"{name}_velocity_mean", "°/s", f"Mean rotational velocity {direction}, {interval}"),
            (f"{name}_velocity_peak", "°/s", f"Greatest rotational velocity {direction}"),
        ]
    about = [(names[2], axis) for names, axis in zip(_ROTATION_NAMES, "XYZ", strict=True)]
    rotation_features += [(f"{n}_range", "°", f"Range of motion about {axis}") for n, axis in about]
    rotation_features += [
        (f"{n}_share", "", f"Share of {axis} in the three axes' rotation") for n, axis in about
    ]
    rotation_features += [("largest_angle", "°", "Greatest angle from the starting orientation")]
    yield from (FeatureDefinition(*fields, ORIENTATION) for fields in rotation_features)
    for (_, _, name), axis in zip(_TRANSLATION_NAMES, "XYZ", strict=True):
        yield FeatureDefinition(f"{name}_travel", "mm", f"Range of motion along {axis}", POSITION)
    yield FeatureDefinition(
        "largest_displacement", "mm", "Greatest distance from the start", POSITION
    )


FEATURES = tuple(_define_features())
_MOVEMENT_COUNT = len(FEATURES) - 1 - 2 * 3 * _LOBE_COUNT


def compute_clinical_features(signals: Signals) -> Array:
    """Return the values of `FEATURES`. Without a pose, the movement features are NaN."""
    time_s, wrench, pose_time_s, movement, smooth = signals
    loads = [
        time_s[-1:] - time_s[0],
        *_compute_lobe_statistics(time_s, wrench, time_s[0], time_s[-1]),
    ]
    if pose_time_s is None or movement is None or smooth is None:
        return np.concatenate([*loads, np.full(_MOVEMENT_COUNT, np.nan)])

    velocity = (smooth.values[:3, 1:] - smooth.values[:3, :-1]) / smooth.step_s
    half_duration_s = (pose_time_s[-1] - pose_time_s[0]) / 2
    moments_s = (np.arange(velocity.shape[1]) - (velocity.shape[1] - 1) / 2) * smooth.step_s
    (rotation_features,) = _compute_lobe_statistics(
        moments_s, velocity, -half_duration_s, half_duration_s
    )
    by_axis = rotation_features.reshape(_LOBE_COUNT, 3)[2::3, 0]
    fractions = by_axis / (by_axis.sum() or 1)
    extents = np.empty((2, 4))
    _measure_extents(movement, extents)
    return np.concatenate(
        [*loads, rotation_features, extents[0, :3], fractions, extents[0, 3:], extents[1]]
    )


@cpu_kernel
def _measure_extents(vectors: Double2D, extents: Double2D) -> None:
    """For every three rows, write the range of each and the maximum norm of their vector."""
    for index in range(extents.shape[0]):
        row = 3 * index
        min_x = max_x = vectors[row, 0]
        min_y = max_y = vectors[row + 1, 0]
        min_z = max_z = vectors[row + 2, 0]
        max_square = 0.0
        for i in range(vectors.shape[1]):
            x, y, z = vectors[row, i], vectors[row + 1, i], vectors[row + 2, i]
            min_x, min_y, min_z = min(min_x, x), min(min_y, y), min(min_z, z)
            max_x, max_y, max_z = max(max_x, x), max(max_y, y), max(max_z, z)
            max_square = max(max_square, x * x + y * y + z * z)
        extents[index, 0], extents[index, 1] = max_x - min_x, max_y - min_y
        extents[index, 2], extents[index, 3] = max_z - min_z, math.sqrt(max_square)


def _compute_lobe_statistics(time_s: Array, vectors: Array, start_s: float, end_s: float) -> Array:
    """For every three rows, each lobe's area by the trapezoid rule, its mean and its peak."""
    weights_s = np.empty(len(time_s))
    weights_s[1:-1] = (time_s[2:] - time_s[:-2]) / 2
    weights_s[0] = (time_s[0] + time_s[1]) / 2 - start_s
    weights_s[-1] = end_s - (time_s[-2] + time_s[-1]) / 2
    lobes = np.empty((len(vectors) // 3 * _LOBE_COUNT, 3))
    _measure_lobes(weights_s, end_s - start_s, vectors, lobes)
    return lobes.reshape(-1, 3 * _LOBE_COUNT)


@summing_cpu_kernel
def _measure_lobes(weights_s: Double1D, span_s: float, vectors: Double2D, lobes: Double2D) -> None:
    for row in range(vectors.shape[0]):
        positive_area = negative_area = positive_s = negative_s = 0.0
        max_bits = negative_max_bits = 0
        for i in range(len(weights_s)):
            value, weight = vectors[row, i], weights_s[i]
            positive_area += weight * max(value, 0.0)
            negative_area += weight * max(-value, 0.0)
            positive_s += weight * (value > 0)
            negative_s += weight * (value < 0)
            max_bits, negative_max_bits = (
                max(max_bits, double_to_bits(value)),
                max(negative_max_bits, double_to_bits(-value)),
            )
        positive_peak, negative_peak = bits_to_double(max_bits), bits_to_double(negative_max_bits)
        lobe = row // 3 * _LOBE_COUNT + row % 3 * 3
        lobes[lobe, 0], lobes[lobe + 1, 0], lobes[lobe + 2, 0] = (
            positive_area,
            negative_area,
            positive_area + negative_area,
        )
        lobes[lobe, 1] = positive_area / positive_s if positive_s else 0.0
        lobes[lobe + 1, 1] = negative_area / negative_s if negative_s else 0.0
        lobes[lobe + 2, 1] = (positive_area + negative_area) / span_s
        lobes[lobe, 2], lobes[lobe + 1, 2], lobes[lobe + 2, 2] = (
            positive_peak,
            negative_peak,
            max(positive_peak, negative_peak),
        )
    for row in range(0, vectors.shape[0], 3):
        area, max_bits = 0.0, 0
        for i in range(len(weights_s)):
            x, y, z = vectors[row, i], vectors[row + 1, i], vectors[row + 2, i]
            norm = math.sqrt(x * x + y * y + z * z)
            area += weights_s[i] * norm
            max_bits = max(max_bits, double_to_bits(norm))
        lobe = row // 3 * _LOBE_COUNT + _LOBE_COUNT - 1
        lobes[lobe, 0], lobes[lobe, 1], lobes[lobe, 2] = (
            area,
            area / span_s,
            bits_to_double(max_bits),
        )
