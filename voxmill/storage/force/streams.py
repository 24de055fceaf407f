"""Converts the columns of one file to timed streams in SI units, and checks their gaps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxmill.errors import InputError
from voxmill.storage.force import ros, timestamps, units
from voxmill.storage.force.channels import POSITION, QUATERNION, WRENCH, ChannelLayout
from voxmill.storage.force.scaling import OVERLOAD, Scaler
from voxmill.storage.force.titles import parse_titles
from voxmill.storage.notes import add_note
from voxmill.storage.tables.numeric import NumericTable

Values = NDArray[np.float64]

MIN_SAMPLE_COUNT = 3
# A gap is bridged up to this duration or this fraction of the recording, and always up to this many
# steps.
_GAP_S, _GAP_FRACTION, _GAP_STEPS = 0.5, 0.1, 3.5
_NOTED_GAP_S = 0.05
# A timestamp that decreases by no more than this is jitter between two clocks or threads.
_JITTER_S = 0.005
_QUATERNION_SQUARES = (0.9, 1.1)


class Stream(NamedTuple):
    time_s: Values
    """Non-decreasing."""
    values: Values
    """(channels, samples), all finite."""


class ChannelReader:
    """The channels of `layout` in one file. The options are those of `Reading`."""

    def __init__(
        self,
        path: str,
        table: NumericTable,
        layout: ChannelLayout,
        *,
        read_wrench: bool,
        unit_option: str,
        rate_hz: float | None,
        pose_rate_hz: float | None,
        max_gap_s: float | None,
    ) -> None:
        self.path, self.table = path, table
        self.rate_hz, self.pose_rate_hz, self.max_gap_s = rate_hz, pose_rate_hz, max_gap_s
        self.option = "--columns" if read_wrench else "--pose-columns"
        self.metadata = parse_titles(table.titles)
        columns, angles = layout
        if angles:
            self._add_note(
                f"{', '.join(angles)} are not read: an orientation has to be a quaternion"
            )
        self.indices = {channel: index for index, channel in enumerate(columns)}
        time_column = columns["time"].position if "time" in columns else None
        values = table.read(tuple(column.position for column in columns.values()), time_column)
        self.row_indices: NDArray[np.intp] | None = None
        if ros.PLOTJUGGLER_CLOCK in table.header:
            # A row without any of these channels is a message of another topic.
            rows = [self.indices[name] for name in columns if name not in ("time", "nanosec")]
            self.row_indices = np.flatnonzero(~np.isnan(values[rows]).all(axis=0))
            values = values[:, self.row_indices]
        self.values = values if values.flags.writeable else values.copy()
        if self.values.shape[1] < MIN_SAMPLE_COUNT:
            raise self.make_error(
                f"has {self.values.shape[1]} samples; {MIN_SAMPLE_COUNT} are needed"
            )
        scaler = Scaler(path, columns, self.metadata, units.parse_units(unit_option))
        for names in (WRENCH[:3], WRENCH[3:], POSITION):
            if (first := self.indices.get(names[0])) is not None:
                scaler.scale(self.values[first : first + 3], names)
        self.time_s = self._compute_time_s(scaler, read_wrench)

    def _add_note(self, text: str) -> None:
        add_note(self.path, text)

    def make_error(self, cause: str, sample: int | None = None) -> InputError:
        if sample is not None and self.row_indices is not None:
            sample = self.row_indices[sample]
        row = "" if sample is None else f"row {self.table.get_row_number(int(sample))}: "
        return InputError(self.path, row + cause)

    def read_stream(self, names: Sequence[str], quantity: str) -> Stream:
        """Return the channels `names`, at the rows that have all of them and a time."""
        first = self.indices[names[0]]
        time, values = self.time_s, self.values[first : first + len(names)]
        samples = np.arange(len(time))
        # One sum of squares shows any NaN or overload.
        if not (np.vdot(values, values) < OVERLOAD**2 and np.isfinite(time.sum())):
            samples = self._find_complete_rows(values, names, quantity)
            time, values = time[samples], np.ascontiguousarray(values[:, samples])
        steps = time[1:] - time[:-1]
        if steps.min() < 0:
            time = self._remove_jitter(time, samples)
            steps = np.diff(time)
        if time[-1] == time[0]:
            raise self.make_error(
                f"its time is constant: choose another with {self.option} time=NAME"
            )
        self._check_gaps(time, steps, samples, quantity)
        return Stream(time, values)

    def read_pose(self, start_s: float, end_s: float) -> Stream:
        """Return the pose from `start_s` to `end_s`, with times relative to `start_s`."""
        names = [name for name in (*POSITION, *QUATERNION) if name in self.indices]
        time, values = self.read_stream(names, "pose")
        if "qw" in names:
            squares = np.einsum("ij,ij->j", values[-4:], values[-4:])
            low, high = _QUATERNION_SQUARES
            if squares.min() < low or squares.max() > high:
                worst = np.argmax(abs(squares - 1))
                raise self.make_error(
                    f"a quaternion has length {np.sqrt(squares[worst]):.3g}, not 1",
                    int(np.argmax(self.time_s >= time[worst])),
                )
        if len(names) < 7:
            constant_pose = np.zeros((7 - len(names), len(time)))
            constant_pose[0] = "x" in names
            values = np.vstack([values, constant_pose] if "x" in names else [constant_pose, values])
        first, stop = time.searchsorted(start_s), time.searchsorted(end_s, "right")
        shared_s = time[stop - 1] - time[first] if stop - first >= MIN_SAMPLE_COUNT else 0
        if shared_s < (end_s - start_s) / 2:
            raise self.make_error(
                f"the pose runs from {time[0]:.3f} to {time[-1]:.3f} s and the forces from "
                f"{start_s:.3f} to {end_s:.3f} s: they have to share a clock"
            )
        if (missing_s := end_s - start_s - shared_s) > _GAP_S:
            self._add_note(f"the pose is absent for {missing_s:.3g} s at the ends of the forces")
        if (excess_s := time[-1] - time[0] - shared_s) > _GAP_S:
            self._add_note(f"{excess_s:.3g} s of pose before or after the forces are left out")
        return Stream(time[first:stop] - start_s, np.ascontiguousarray(values[:, first:stop]))

    def _compute_time_s(self, scaler: Scaler, read_wrench: bool) -> Values:
        option_hz = self.rate_hz if read_wrench else self.pose_rate_hz
        rate_hz = option_hz or self.metadata.rate_hz
        rate_option = "--rate-hz" if read_wrench else "--pose-rate-hz"
        if "time" not in self.indices:
            if (rate_hz := rate_hz or self.rate_hz) is None:
                cause = f"has no time column: give {rate_option}, or {self.option} time=NAME"
                raise self.make_error(cause)
            return self._count_ticks(rate_hz)
        time_s = self._convert_stamps(scaler, rate_hz)
        # PlotJuggler can repeat a slow topic's last message, with its stamp, in every row.
        resolution_s = (
            timestamps.get_coarse_resolution_s(time_s) if self.row_indices is None else None
        )
        if resolution_s is None or (rate_hz is None and np.nanmin(time_s) == np.nanmax(time_s)):
            return time_s
        if rate_hz is None:
            raise self.make_error(
                f"its stamps have a resolution of {resolution_s:.3g} s, which many samples share: "
                f"give {rate_option}, or map the nanoseconds with {self.option} nanosec=NAME"
            )
        aligned = timestamps.align_ticks(self._count_ticks(rate_hz), time_s, resolution_s)
        if aligned is None:
            raise self.make_error(
                f"a rate of {rate_hz:g} Hz contradicts its stamps: give {rate_option}, and "
                f"{self.option} time=- to ignore them"
            )
        return aligned

    def _count_ticks(self, rate_hz: float) -> Values:
        """Sequence numbers reveal lost packets, and count at the rate that the title states."""
        if "sequence" in self.indices and rate_hz == self.metadata.rate_hz:
            numbers: Values = self.values[self.indices["sequence"]]
            return (numbers - float(np.fmin.reduce(numbers))) / rate_hz
        return np.arange(self.values.shape[1]) / rate_hz

    def _convert_stamps(self, scaler: Scaler, rate_hz: float | None) -> Values:
        stamps: Values = self.values[self.indices["time"]]
        if self.table.has_clock_times(scaler.columns["time"].position):
            return stamps
        factor = scaler.get_time_factor() or timestamps.infer_time_factor(
            self.path, stamps, rate_hz
        )
        if "nanosec" in self.indices:
            nanoseconds: Values = self.values[self.indices["nanosec"]]
            return stamps * factor + nanoseconds * 1e-9
        return stamps if factor == 1 else stamps * factor

    def _find_complete_rows(
        self, values: Values, names: Sequence[str], quantity: str
    ) -> NDArray[np.intp]:
        is_valid = abs(values) < OVERLOAD
        is_complete = is_valid.all(axis=0) & np.isfinite(self.time_s)
        if is_complete.sum() < MIN_SAMPLE_COUNT:
            worst = names[int(is_valid.sum(axis=1).argmin())] if not is_valid.all() else "time"
            raise self.make_error(
                f"only {is_complete.sum()} rows have every {quantity} value: {worst} lacks most"
            )
        is_empty = np.isnan(self.time_s) & np.isnan(self.values).all(axis=0)
        incomplete = np.flatnonzero(~is_complete & ~is_empty)
        if len(incomplete):
            self._add_note(
                f"{len(incomplete)} of {len(is_complete)} rows lack a time or a {quantity} "
                f"value, from sample {incomplete[0] + 1} on; those rows are dropped"
            )
        return np.flatnonzero(is_complete)

    def _remove_jitter(self, time: Values, samples: NDArray[np.intp]) -> Values:
        latest: Values = np.maximum.accumulate(time)
        lag_s = latest - time
        if lag_s.max() > _JITTER_S:
            first = np.argmax(lag_s > _JITTER_S)
            raise self.make_error(f"time runs backwards by {lag_s[first]:.3g} s", samples[first])
        self._add_note(
            f"{np.count_nonzero(lag_s)} timestamps decrease by up to {1e3 * lag_s.max():.2g} ms, "
            "and are taken as repeats of the one before"
        )
        return latest

    def _check_gaps(
        self, time: Values, steps: Values, samples: NDArray[np.intp], quantity: str
    ) -> None:
        span_s = time[-1] - time[0]
        if len(samples) < len(self.time_s):
            # Values that are missing at either end leave a gap too.
            stamps = self.time_s[np.isfinite(self.time_s)]
            before, after = time[0] - stamps.min(), stamps.max() - time[-1]
            gaps, samples = np.r_[before, steps, after], np.r_[0, samples, samples[-1]]
        else:
            gaps = steps
        longest = gaps.argmax()
        gap_s = gaps[longest]
        # A cheap estimate of the typical step: the mean of all but the longest.
        mean_step_s = (span_s - steps.max()) / (len(steps) - 1)
        if gap_s <= _GAP_STEPS * mean_step_s:
            return
        if gap_s > (self.max_gap_s or min(_GAP_S, _GAP_FRACTION * span_s)):
            raise self.make_error(
                f"no {quantity} values for {gap_s:.3g} s after this row: fix the gap, or "
                "bridge it with --max-gap-s",
                samples[longest],
            )
        if gap_s > _NOTED_GAP_S:
            self._add_note(f"gaps of up to {gap_s:.3g} s in the {quantity} are bridged")
