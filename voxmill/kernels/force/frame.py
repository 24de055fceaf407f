"""Transforms from the sensor's frame to the tooth's. Signals are (channels, samples).

The tooth's X is buccal, Y mesial and Z the long axis, with intrusion negative. `rotation` maps the
sensor's axes to those, and may include a reflection. `offset_m` is the vector from the tooth's
origin to the sensor's.
"""

import math

import numpy as np

from voxmill.kernels.arrays import Array, Double1D, Double2D
from voxmill.kernels.backends.dispatch import cpu_kernel
from voxmill.kernels.loops import helper

MIRROR = np.diag([1.0, -1.0, 1.0])
"""The reflection that maps a left tooth to its right counterpart."""

_SMALL_ANGLE_COSINE = math.cos(math.radians(35) / 2)


def get_pseudovector_matrix(rotation: Array) -> Array:
    """Return the transform of torques and rotation vectors, whose sign flips in a reflection."""
    return rotation if np.linalg.det(rotation) > 0 else -rotation


def build_wrench_matrix(rotation: Array, offset_m: Array) -> Array:
    """Return the (6, 6) matrix that maps a wrench at the sensor to the wrench at the tooth."""
    lever = np.cross(offset_m, np.eye(3)).T
    return np.block(
        [
            [rotation, np.zeros((3, 3))],
            [get_pseudovector_matrix(rotation) @ lever, get_pseudovector_matrix(rotation)],
        ]
    )


def build_movement_matrix(rotation: Array) -> Array:
    """Return the (6, 6) map from `compute_movement` to the tooth's axes, in degrees and mm."""
    zeros = np.zeros((3, 3))
    return np.block(
        [[np.degrees(get_pseudovector_matrix(rotation)), zeros], [zeros, 1e3 * rotation]]
    )


def subtract_tare(time_s: Array, wrench: Array, tare_s: float) -> Array:
    """Subtract the mean of the first `tare_s` seconds from `wrench`."""
    unloaded = wrench[:, : time_s.searchsorted(time_s[0] + tare_s)]
    return np.asarray(wrench - unloaded.mean(axis=1, keepdims=True))


def compute_movement(pose: Array, offset_m: Array) -> Array:
    """The tooth's rotation vector and displacement since the start, along the first pose's axes.

    `pose` has the rows x, y, z, qw, qx, qy, qz. The result is in radians and m.
    """
    movement = np.empty((6, pose.shape[1]))
    _compute_relative_poses(pose, offset_m, movement)
    return movement


@helper
def _rotate_vector(
    w: float, x: float, y: float, z: float, a: float, b: float, c: float
) -> tuple[float, float, float]:
    """Rotate the vector (a, b, c) by the unit quaternion (w, x, y, z)."""
    u, v, t = 2 * (y * c - z * b), 2 * (z * a - x * c), 2 * (x * b - y * a)
    return a + w * u + y * t - z * v, b + w * v + z * u - x * t, c + w * t + x * v - y * u


@helper
def _compute_angle_over_sine(cosine: float, sine_squared: float) -> float:
    """Return the factor from a unit quaternion's vector part to its rotation vector."""
    if cosine < _SMALL_ANGLE_COSINE:
        sine = math.sqrt(sine_squared)
        return 2 * math.atan2(sine, cosine) / sine if sine else 0.0
    # The series of arcsine is several times as fast, and here good to 1e-10.
    series = 1.0
    for odd in range(13, 0, -2):
        series = 1 + series * (sine_squared * (odd * odd / ((odd + 1) * (odd + 2))))
    return 2 * series


@cpu_kernel
def _compute_relative_poses(pose: Double2D, offset_m: Double1D, movement: Double2D) -> None:
    norm = math.sqrt(pose[3, 0] ** 2 + pose[4, 0] ** 2 + pose[5, 0] ** 2 + pose[6, 0] ** 2)
    # The inverse of the first orientation.
    a, b, c, d = pose[3, 0] / norm, -pose[4, 0] / norm, -pose[5, 0] / norm, -pose[6, 0] / norm
    last_w, last_x, last_y, last_z = 1.0, 0.0, 0.0, 0.0
    for i in range(pose.shape[1]):
        e, f, g, h = pose[3, i], pose[4, i], pose[5, i], pose[6, i]
        w = a * e - b * f - c * g - d * h
        x = a * f + b * e + c * h - d * g
        y = a * g - b * h + c * e + d * f
        z = a * h + b * g - c * f + d * e
        # Select the sign of q nearest the previous sample, so that angles can exceed 180°.
        dot_product = w * last_w + x * last_x + y * last_y + z * last_z
        sign = math.copysign(1.0, dot_product)
        last_w, last_x, last_y, last_z = sign * w, sign * x, sign * y, sign * z
        scale = sign / math.sqrt(w * w + x * x + y * y + z * z)
        w, x, y, z = scale * w, scale * x, scale * y, scale * z
        angle_scale = _compute_angle_over_sine(w, x * x + y * y + z * z)
        movement[0, i], movement[1, i], movement[2, i] = (
            angle_scale * x,
            angle_scale * y,
            angle_scale * z,
        )
        sensor = _rotate_vector(
            a, b, c, d, pose[0, i] - pose[0, 0], pose[1, i] - pose[1, 0], pose[2, i] - pose[2, 0]
        )
        lever = _rotate_vector(w, x, y, z, offset_m[0], offset_m[1], offset_m[2])
        movement[3, i] = sensor[0] - lever[0] + offset_m[0]
        movement[4, i] = sensor[1] - lever[1] + offset_m[1]
        movement[5, i] = sensor[2] - lever[2] + offset_m[2]
