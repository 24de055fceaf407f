"""Converts time stamps to seconds: infers a missing unit, and refines coarse stamps."""

import math

import numpy as np
from numpy.typing import NDArray

from voxmill.errors import InputError
from voxmill.storage.notes import add_note

Values = NDArray[np.float64]

# Stamps without a unit are seconds only if that gives a rate from 9 Hz to 100 kHz. Milliseconds
# at up to 9 kHz fall outside this range.
_MIN_STEP_S, _MAX_STEP_S = 0.99e-5, 0.11
# A short recording may be slower: in milliseconds it would last under 0.06 s. A step of 1 may
# be a sample counter.
_MAX_SLOW_STEP_S, _MAX_SLOW_SPAN_S = 0.9, 60
# No clock in seconds is past the first, and since 1973 only one in nanoseconds is past the second.
_MAX_STAMP_S, _MIN_EPOCH_NS = 1e11, 1e17
EPOCH_RANGE_S = (1e9, 4.2e9)
"""Unix time from 2001 to 2103."""
# A spreadsheet counts days from 1900. These are 1970 and 2100, and a span of 72 minutes.
_SPREADSHEET_DAYS, _MAX_SPAN_DAYS = (25_569, 73_051), 0.05
_RATE_TOLERANCE = 0.2
# Repeated stamps of a finer resolution are used as they are.
_MIN_COARSE_RESOLUTION_S = 0.05
_MIN_REPEATED_FRACTION = 0.4
_MAX_CLOCK_DRIFT = 0.005


def infer_time_factor(path: str, stamps: Values, rate_hz: float | None) -> float:
    """Return the factor to seconds of `stamps` that have no unit, or raise `InputError`."""
    if len(stamps) < 2:
        return 1.0
    latest = float(stamps.max())
    span = latest - float(stamps.min())
    if not math.isfinite(span) and not (is_finite := np.isfinite(stamps)).all():
        return infer_time_factor(path, stamps[is_finite], rate_hz)
    step = span / (len(stamps) - 1)
    for factor in (1.0, 1e-3, 1e-6, 1e-9):
        if rate_hz and math.isclose(step * factor, 1 / rate_hz, rel_tol=_RATE_TOLERANCE):
            return factor
    if latest >= _MIN_EPOCH_NS:
        return 1e-9
    if _SPREADSHEET_DAYS[0] < latest < _SPREADSHEET_DAYS[1] and 0 < span < _MAX_SPAN_DAYS:
        cause, example = f"a time of {latest:.6f} looks like a spreadsheet's date", "days"
    elif latest > _MAX_STAMP_S:
        cause, example = f"a time of {latest:.0f} cannot be in seconds", "ms"
    elif span == 0 or _MIN_STEP_S <= step <= _MAX_STEP_S:
        return 1.0
    else:
        # A gap inflates the mean step.
        step = float(np.median(np.diff(np.unique(stamps))))
        is_unix_time = EPOCH_RANGE_S[0] < latest < EPOCH_RANGE_S[1] and (stamps % 1).any()
        if is_unix_time or _MIN_STEP_S <= step <= _MAX_STEP_S:
            return 1.0
        rate = f"a rate of {1 / step:.3g} Hz"
        if _MAX_STEP_S < step <= _MAX_SLOW_STEP_S and span < _MAX_SLOW_SPAN_S:
            add_note(path, f"time has no unit, and is read as seconds: {rate}")
            return 1.0
        cause = f"time has no unit, and steps of {step:.3g} s would be {rate}"
        example = f"{'ms' if step > _MAX_STEP_S else 'min'} or time=s"
    raise InputError(path, f"{cause}: give its unit, as in --units time={example}")


def get_coarse_resolution_s(time_s: Values) -> float | None:
    """Return the stamps' resolution if many samples share each, as with whole seconds."""
    repeat_count = np.count_nonzero(time_s[1:] == time_s[:-1])
    if repeat_count < _MIN_REPEATED_FRACTION * len(time_s):
        return None
    steps = np.diff(np.unique(time_s[np.isfinite(time_s)]))
    resolution_s = float(steps.min()) if len(steps) else 1.0
    return resolution_s if resolution_s > _MIN_COARSE_RESOLUTION_S else None


def align_ticks(ticks_s: Values, time_s: Values, resolution_s: float) -> Values | None:
    """Shift `ticks_s` onto the coarse clock `time_s`. Return None if the two disagree."""
    offsets_s = time_s - ticks_s
    offsets_s = offsets_s[np.isfinite(offsets_s)]
    tolerance_s = 1.25 * resolution_s + _MAX_CLOCK_DRIFT * np.nanmax(ticks_s, initial=0)
    if not len(offsets_s) or np.ptp(offsets_s) > tolerance_s:
        return None
    # Stamps are truncated, so the largest offset belongs to a sample just after the clock ticked.
    return ticks_s + float(offsets_s.max())
