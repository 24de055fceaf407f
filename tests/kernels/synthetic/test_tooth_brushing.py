import numpy as np

from voxmill.kernels.audio import brushing
from voxmill.kernels.synthetic.tooth_brushing import RATE_HZ, simulate_session


def test_simulated_sessions_are_deterministic_and_labelled_within_their_duration():
    session = simulate_session(user=1, take=2, seconds=20)
    np.testing.assert_array_equal(session.samples, simulate_session(1, 2, 20).samples)
    times = [time for interval in session.intervals for time in interval[:2]]
    assert (np.diff([0, *times, len(session.samples) / RATE_HZ]) > -1e-9).all()
    assert {label for *_, label in session.intervals} < set(brushing.CLASSES)
    assert tuple(session.scores) == brushing.MARKS
