import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.transform import Rotation

from voxmill.kernels.force import clinical, frame, shape
from voxmill.kernels.force.signals import Signals, resample_uniformly

TIME = np.linspace(0, 10, 1001)
SEEDS = st.integers(0, 2**16)


def name_features(module, values):
    return dict(zip((feature.name for feature in module.FEATURES), values, strict=True))


def compute_clinical(signals):
    return name_features(clinical, clinical.compute_clinical_features(signals))


def compute_shape(wrench, rate_hz):
    signals = Signals(np.arange(wrench.shape[1]) / rate_hz, wrench)
    return name_features(shape, shape.compute_shape_features(signals))


def assert_features_close(actual, expected, tolerance):
    assert {name: actual[name] for name in expected} == pytest.approx(expected, tolerance, 1e-9)


def test_loads_match_known_values():
    wave, flat = np.sin(np.pi * TIME), 0 * TIME
    wrench = np.array([10 * wave, flat, flat - 3, TIME, flat, -2 * abs(wave)])
    expected = {
        "duration": 10,
        "buccal_force_area": 100 / np.pi,
        "lingual_force_peak": 10,
        "buccolingual_force_mean": 20 / np.pi,
        "mesiodistal_force_peak": 0,
        "intrusion_force_area": 30,
        "intrusion_force_mean": 3,
        "extrusion_force_mean": 0,
        "total_force_peak": np.hypot(10, 3),
        "total_force_area": np.trapezoid(np.hypot(10 * wave, 3), TIME),
        "distal_angulation_torque_area": 50,
        "mesiobuccal_twist_torque_peak": 2,
        "mesiolingual_twist_torque_area": 0,
    }
    actual = compute_clinical(Signals(TIME, wrench))
    assert_features_close(actual, expected, 1e-4)
    assert actual["buccal_force_mean"] == pytest.approx(20 / np.pi, 0.015)
    assert [np.isnan(actual[f.name]) for f in clinical.FEATURES] == [
        f.required_signal != "wrench" for f in clinical.FEATURES
    ]


@pytest.mark.parametrize("repeat_count", [1, 3])
def test_movement_matches_known_values_with_repeated_poses(repeat_count):
    time = TIME[np.arange(1001) // repeat_count * repeat_count]
    movement = np.array([0 * time, 10 * np.sin(np.pi * time), -4 * time, 0 * time, 0 * time, time])
    expected = {
        "buccoversion_rotation": 100,
        "linguoversion_rotation": 100,
        "buccolingual_rocking_velocity_mean": 20,
        "buccolingual_rocking_range": 20,
        "buccolingual_rocking_share": 200 / 240,
        "mesiobuccal_twist_rotation": 40,
        "mesiolingual_twist_rotation": 0,
        "twist_velocity_mean": 4,
        "twist_range": 40,
        "angulation_share": 0,
        "largest_angle": 40,
        "axial_travel": 10,
        "largest_displacement": 10,
    }
    actual = compute_clinical(
        Signals.from_wrench_and_movement(TIME, np.zeros((6, 1001)), TIME, movement)
    )
    assert_features_close(actual, expected, 0.015)
    assert actual["buccoversion_velocity_peak"] == pytest.approx(
        10 * np.pi, 0.01 if repeat_count == 1 else 0.1
    )


@given(SEEDS)
def test_areas_on_uneven_and_repeated_stamps_are_trapezoids(seed):
    rng = np.random.default_rng(seed)
    time, wrench = np.sort(rng.integers(0, 40, 50)) / 10, rng.normal(size=(6, 50))
    actual = compute_clinical(Signals(time, wrench))
    assert actual["distal_force_area"] == pytest.approx(
        np.trapezoid(np.maximum(-wrench[1], 0), time)
    )
    assert actual["twist_torque_peak"] == abs(wrench[5]).max()
    means, step_s = resample_uniformly(time, wrench, 7)
    ends = (wrench[:, 0] + wrench[:, -1]) * np.ptp(time) / 49 / 2
    np.testing.assert_allclose(means.sum(axis=1) * step_s, np.trapezoid(wrench, time) + ends)


def test_a_force_through_the_tooth_leaves_no_torque_there():
    force, to_sensor = np.array([3.0, -1, 2]), np.array([0.1, 0.2, -0.05])
    sensor_wrench = np.r_[force, np.cross(-to_sensor, force)]
    rotation = Rotation.from_euler("z", 90, degrees=True).as_matrix()
    np.testing.assert_allclose(
        frame.build_wrench_matrix(rotation, to_sensor) @ sensor_wrench, [1, 3, 2, 0, 0, 0], 0, 1e-12
    )


def test_a_mirror_flips_fy_tx_tz_rx_rz():
    assert frame.build_wrench_matrix(frame.MIRROR, np.zeros(3)).diagonal().tolist() == [
        1,
        -1,
        1,
        -1,
        1,
        -1,
    ]
    assert np.sign(frame.build_movement_matrix(frame.MIRROR).diagonal()).tolist() == [
        -1,
        1,
        -1,
        1,
        -1,
        1,
    ]


@given(SEEDS)
def test_movement_matches_scipy_whatever_the_quaternions_sign(seed):
    rng = np.random.default_rng(seed)
    start, to_sensor = Rotation.from_quat(rng.normal(size=4)), rng.normal(size=3)
    axis = rng.normal(size=3)
    # Past half a turn, where a plain rotation vector would jump.
    vectors = np.outer(np.linspace(0, 5, 60), axis / np.linalg.norm(axis))
    orientations, shift = start * Rotation.from_rotvec(vectors), rng.normal(size=(60, 3))
    quaternions = orientations.as_quat(scalar_first=True) * rng.choice([-1.01, 0.99], (60, 1))
    pose = np.c_[start.apply(shift) + orientations.apply(to_sensor), quaternions].T.copy()
    expected = np.c_[vectors, shift - shift[0]].T
    np.testing.assert_allclose(frame.compute_movement(pose, to_sensor), expected, atol=1e-9)


def test_shape_matches_numpy_and_scipy():
    wrench = np.random.default_rng(0).gamma(2, size=(6, 601)).cumsum(axis=1) % 37
    x = wrench[4]
    start = x[:30].mean()
    expected = {
        "ty_end_shift": x[-30:].mean() - start,
        "ty_min": x.min(),
        "ty_max_shift": x.max() - start,
        "ty_deviation": x.std(),
        "ty_skewness": stats.skew(x),
        "ty_kurtosis": stats.kurtosis(x, fisher=False),
        "ty_trend": np.polyfit(np.linspace(0, 1, 601), x, 1)[0],
        "ty_max_time": x.argmax() / 600,
        "ty_crossings": np.mean(np.diff(x > x.mean())),
        "ty_step_mean": abs(np.diff(x)).mean(),
        "ty_step_max": abs(np.diff(x)).max(),
        "ty_roughness": abs(np.diff(x, 2)).mean(),
        "ty_steepest_fall": (x[:-30] - x[30:]).max(),
        "ty_mean_height": (x.mean() - x.min()) / np.ptp(x),
        "ty_part2_shift": x[100:200].mean() - start,
        "ty_part6_deviation": x[500:].std(),
        "ty_median": np.median(x),
        "ty_high_shift": np.quantile(x, 0.9) - start,
        "ty_quartile_range": stats.iqr(x),
        "force_mean": np.linalg.norm(wrench[:3], axis=0).mean(),
        "torque_xyz_deviation": np.sqrt(wrench[3:].var(axis=1).sum()),
        "fy_ty_correlation": np.corrcoef(wrench)[1, 4],
    }
    assert_features_close(compute_shape(wrench, 100), expected, 1e-5)


def test_a_tone_is_found_under_a_large_ramp():
    time = np.arange(2000) / 500
    actual = compute_shape(np.tile(50 * time + 0.2 * np.sin(2 * np.pi * 40 * time), (6, 1)), 500)
    tone = 0.2 / np.sqrt(2)
    assert_features_close(
        actual, {"fx_tone_frequency": 40, "fx_tone": tone, "fx_band_32hz": tone}, 0.05
    )


@pytest.mark.parametrize("samples", [3, 15, 1000])
def test_only_levels_depend_on_an_offset_and_a_constant_gives_zeros(samples):
    wrench = np.random.default_rng(1).normal(size=(6, samples))
    wrench[1] = 0
    original, offset = compute_shape(wrench, 500), compute_shape(wrench + 1234.567, 500)
    levels = ("start", "end", "mean", "min", "max", "median")
    for measure in shape.MEASURES:
        if measure.name not in levels:
            assert offset[f"fy_{measure.name}"] == 0
            for name in (f"fx_{measure.name}", f"added_torque_{measure.name}"):
                assert offset[name] == pytest.approx(original[name], 1e-4, 1e-5)
