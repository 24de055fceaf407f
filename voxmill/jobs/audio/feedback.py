"""The feedback page for the person who brushed."""

from collections.abc import Mapping, Sequence

from voxmill.jobs.reporting import Picture, Section, Table
from voxmill.jobs.reporting.charts import create_figure, render_figure
from voxmill.kernels.audio.brushing import AREAS, CLASSES, CRITERIA, get_max_score, match_names
from voxmill.storage.audio.intervals import Interval

_AREA_NAMES = {area: "{} teeth, {} side".format(*area.split("_")) for area in AREAS}
_STROKE_STYLES = {
    "fine": ("Fine strokes", "#0072b2"),
    "rough": ("Rough strokes", "#d55e00"),
    "inner": ("Inner side, where strokes are not told apart", "#8a94a3"),
}


def build_feedback(
    intervals: Sequence[Interval], scores: Mapping[str, float]
) -> tuple[str, list[Section]]:
    """Return the page's lead and sections. `scores` is empty if the model estimates none."""
    durations_s = {area: _sum_durations(intervals, area) for area in AREAS}
    if not any(durations_s.values()):
        return "No brushing was heard in this recording.", []
    lead = f"You brushed for {sum(durations_s.values()):.0f} seconds."
    if "total" in scores:
        lead += f" Your estimated score is {scores['total']:.0f} out of {get_max_score('total')}."
    lead += f" {_describe_weakest_area(durations_s, scores)}"

    rough_s, outer_s = _sum_durations(intervals, "rough"), _sum_durations(intervals, "outer")
    strokes = (
        f"{rough_s / outer_s:.0%} of your time on the outer sides was in rough strokes. "
        "Short, gentle strokes are better for teeth and gums."
        if outer_s
        else "No brushing of the outer sides was heard, so the strokes cannot be judged."
    )
    caution = "All of this is estimated from sound and can be wrong. It is not a dentist's advice."
    return lead, [
        Section("Where and when", [_draw_timeline(intervals)]),
        Section("Each area", [_tabulate_areas(durations_s, scores), caution]),
        Section("Strokes", [strokes]),
    ]


def _select_intervals(intervals: Sequence[Interval], pattern: str) -> list[Interval]:
    """Return the intervals whose class has all the words of `pattern`."""
    classes = match_names(pattern, CLASSES)
    return [interval for interval in intervals if interval.label in classes]


def _sum_durations(intervals: Sequence[Interval], pattern: str) -> float:
    return sum(item.end_s - item.start_s for item in _select_intervals(intervals, pattern))


def _describe_weakest_area(durations_s: Mapping[str, float], scores: Mapping[str, float]) -> str:
    has_scores = scores.keys() >= set(AREAS)
    area = min(AREAS, key=lambda area: (scores[area] if has_scores else 0, durations_s[area]))
    reason = "has the lowest score" if has_scores else "got the least time"
    return f"Your weakest area: {_AREA_NAMES[area]}. It {reason}."


def _tabulate_areas(durations_s: Mapping[str, float], scores: Mapping[str, float]) -> Table:
    suffixes = {"Score": "", **{name.capitalize(): f"_{name}" for name in CRITERIA}}
    columns = {
        f"{title}, of {get_max_score(AREAS[0] + suffix)}": suffix
        for title, suffix in suffixes.items()
        if any(area + suffix in scores for area in AREAS)
    }
    rows = [
        [
            name.capitalize(),
            durations_s[area],
            *(scores.get(area + suffix) for suffix in columns.values()),
        ]
        for area, name in _AREA_NAMES.items()
    ]
    return Table(["Area", "Seconds", *columns], ["", ".0f", *[".1f"] * len(columns)], rows)


def _draw_timeline(intervals: Sequence[Interval]) -> Picture:
    figure = create_figure(8.5, 2.2)
    axes = figure.subplots()
    for row, area in enumerate(AREAS):
        for stroke, (_, colour) in _STROKE_STYLES.items():
            selected = _select_intervals(intervals, f"{area}_{stroke}")
            bars = [(item.start_s, item.end_s - item.start_s) for item in selected]
            axes.broken_barh(bars, (row - 0.35, 0.7), facecolors=colour)
    axes.set_yticks(range(len(AREAS)), [name.capitalize() for name in _AREA_NAMES.values()])
    axes.set(xlabel="Seconds", xlim=(0, intervals[-1].end_s), ylim=(len(AREAS) - 0.5, -0.5))
    caption = "What was heard over the recording."
    return Picture(render_figure(figure, caption).png, caption, list(_STROKE_STYLES.values()))
