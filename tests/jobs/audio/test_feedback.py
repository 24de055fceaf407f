from voxmill.jobs.audio.feedback import build_feedback
from voxmill.kernels.audio.brushing import AREAS
from voxmill.storage.audio.intervals import Interval


def test_feedback_sums_the_durations_of_the_track():
    labels = ["front_outer_fine", "none", "back_outer_rough", "back_inner", "front_inner"]
    times = [0, 30, 35, 45, 47, 55]
    intervals = list(map(Interval, times, times[1:], labels))
    lead, (_, areas, strokes) = build_feedback(intervals, {})
    assert "50 seconds" in lead
    assert "weakest area: back teeth, inner side" in lead
    assert [row[1] for row in areas.parts[0].rows] == [8, 30, 2, 10]
    assert strokes.parts[0].startswith("25%")
    scores = dict(zip(AREAS, [3, 1, 2, 4], strict=True))
    assert "weakest area: front teeth, outer side" in build_feedback(intervals, scores)[0]
    assert build_feedback([Interval(0, 9, "none")], {})[0].startswith("No brushing")
