"""Synthetic tooth removals, of the sizes that de Graaf and van Riet report.

Theirs are the duration, the force areas of the upper central incisor, the lower second molar and
all teeth together, the limits of peak force and torque area, and which teeth twist or rock. The
rest is ours, so a score on these says nothing about real teeth.
"""

from typing import NamedTuple

import numpy as np

from voxmill.kernels.arrays import Array
from voxmill.kernels.force.frame import MIRROR, build_wrench_matrix
from voxmill.kernels.force.signals import compute_norms

WRENCH_HZ, POSE_HZ = 20, 100
DURATION_S = 20.1
PEAK_FORCE_N = (9.0, 99.0)
MAX_TORQUE_AREA_NMS = 130.0
# Upper then lower jaw, by position from 1 to 7.
FORCE_AREA_NS = np.array(
    [[150, 170, 400, 310, 330, 620, 560], [170, 200, 400, 350, 380, 780, 1061]]
)
_TWIST_FRACTION = np.array(
    [[0.8, 0.75, 0.6, 0.3, 0.35, 0.12, 0.15], [0.35, 0.35, 0.5, 0.6, 0.6, 0.2, 0.2]]
)
# By jaw: the buccal bias of the rocking, and the intrusive force.
_BUCCAL_BIAS, _INTRUSION = (0.3, -0.15), (0.2, 0.6)
# Log-normal sigmas of the duration and of the mean force, within one type of tooth.
_DURATION_SIGMA, _FORCE_SIGMA = 0.44, 0.2
# A tooth type's mean duration is proportional to its force area to this power.
_DURATION_EXPONENT = 0.62

SENSOR_ROTATION = np.array([[0.0, 0, 1], [1, 0, 0], [0, 1, 0]])
SENSOR_OFFSET_M = np.array([0.01, 0.06, -0.02])


class Extraction(NamedTuple):
    """A recording in the sensor's frame, given by `SENSOR_ROTATION` and `SENSOR_OFFSET_M`."""

    time_s: Array
    wrench: Array
    pose_time_s: Array
    pose: Array


def simulate_extraction(tooth: int, rng: np.random.Generator) -> Extraction:
    """Simulate the removal of the tooth with this FDI number."""
    from scipy.spatial.transform import Rotation

    quadrant, position = divmod(tooth, 10)
    jaw = int(quadrant > 2)
    area_ns = FORCE_AREA_NS[jaw, position - 1]
    mean_duration_s = (
        DURATION_S * area_ns**_DURATION_EXPONENT / np.mean(FORCE_AREA_NS**_DURATION_EXPONENT)
    )
    samples = max(
        2 * WRENCH_HZ, round(mean_duration_s * _draw_factor(rng, _DURATION_SIGMA) * WRENCH_HZ)
    )
    pose_time_s = np.arange(samples * POSE_HZ // WRENCH_HZ + 1) / POSE_HZ
    progress = pose_time_s / pose_time_s[-1]

    twist = np.clip(_TWIST_FRACTION[jaw, position - 1] + rng.normal(0, 0.12), 0.05, 0.95)
    axis_fractions = np.array([0.12 * _draw_factor(rng, 0.4), 1 - twist, twist])[:, None]
    swings = np.sin(
        2 * np.pi * rng.uniform(0.35, 0.8, (3, 1)) * pose_time_s + rng.uniform(0, 7, (3, 1))
    )
    swings[1] += _BUCCAL_BIAS[jaw] + rng.normal(0, 0.15)
    # The socket widens, so the swings grow and the load fades, until the tooth comes out.
    grip = np.minimum(1, progress / 0.05) * np.minimum(1, (1 - progress) / 0.05)
    release = np.clip((progress - 0.85) / 0.15, 0, 1)
    pull = 1.5 * release + 0.5 * progress - _INTRUSION[jaw] + rng.normal(0, 0.2)
    force = grip * np.array(
        [swings[1] * axis_fractions[1], -swings[0] * axis_fractions[0] * 2, pull]
    )
    force *= (
        area_ns / mean_duration_s * _draw_factor(rng, _FORCE_SIGMA) / compute_norms(force).mean()
    )
    force *= np.clip(compute_norms(force).max(), *PEAK_FORCE_N) / compute_norms(force).max()
    torque = grip * (1 - 0.4 * progress) * axis_fractions * swings
    torque_area = 0.07 * _draw_factor(rng, 0.3) * compute_norms(force).sum() / POSE_HZ
    torque *= min(torque_area, MAX_TORQUE_AREA_NMS) * POSE_HZ / compute_norms(torque).sum()
    angles = np.radians(25) * _draw_factor(rng, 0.3) * progress * axis_fractions * swings
    lift_m = np.outer([0, 0, 0.012], release**2)

    rotation = (MIRROR if quadrant in (2, 3) else np.eye(3)) @ SENSOR_ROTATION
    at_tooth = np.vstack([force, torque])[:, :: POSE_HZ // WRENCH_HZ]
    wrench = np.linalg.solve(build_wrench_matrix(rotation, SENSOR_OFFSET_M), at_tooth)
    wrench += rng.normal(0, np.repeat([[0.05], [0.002]], 3, axis=0), wrench.shape)
    start = Rotation.from_quat(rng.normal(size=4))
    orientation = start * Rotation.from_rotvec(np.linalg.det(rotation) * angles.T @ rotation)
    location = rng.uniform(-0.5, 0.5, 3) + start.apply(lift_m.T @ rotation)
    location += orientation.apply(SENSOR_OFFSET_M)
    pose = np.vstack([location.T, orientation.as_quat(scalar_first=True).T])
    return Extraction(pose_time_s[:: POSE_HZ // WRENCH_HZ], wrench, pose_time_s, pose)


def _draw_factor(rng: np.random.Generator, sigma: float) -> float:
    """Draw a log-normal factor with a mean of 1."""
    return rng.lognormal(-(sigma**2) / 2, sigma)
