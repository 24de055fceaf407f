import numpy as np
import pytest

from voxmill.kernels.force import clinical, frame
from voxmill.kernels.force.signals import Signals
from voxmill.kernels.synthetic import tooth_removal


def test_the_simulator_matches_the_published_statistics():
    rng = np.random.default_rng(0)
    to_tooth = frame.build_wrench_matrix(
        tooth_removal.SENSOR_ROTATION, tooth_removal.SENSOR_OFFSET_M
    )
    teeth = np.tile([*range(11, 18), *range(41, 48)], 60)
    removals = [tooth_removal.simulate_extraction(tooth, rng) for tooth in teeth]
    rows = [
        clinical.compute_clinical_features(Signals(r.time_s, to_tooth @ r.wrench)) for r in removals
    ]
    actual = {
        f.name: column for f, column in zip(clinical.FEATURES, np.transpose(rows), strict=True)
    }
    duration, area = actual["duration"], actual["total_force_area"]
    assert (duration.mean(), duration.std()) == pytest.approx((20.1, 12.6), 0.12)
    assert (area.mean(), area.std()) == pytest.approx((420, 336), 0.15)
    assert (area[teeth == 11].mean(), area[teeth == 47].mean()) == pytest.approx((150, 1061), 0.2)
    assert 8.5 < actual["total_force_peak"].min() < actual["total_force_peak"].max() < 99.5
    assert 100 < actual["total_torque_area"].max() < 131
    twists = actual["twist_torque_area"] > actual["buccolingual_rocking_torque_area"]
    assert twists[teeth == 11].mean() > 0.9 > 0.1 > twists[teeth == 46].mean()
