"""Places decoded frames on their container's timeline, to which label tracks refer."""

from pathlib import Path
from typing import Any

from voxmill.errors import InputError
from voxmill.storage.notes import add_note

MAX_DURATION_S = 24 * 3600

# Stamps jitter by less than this around the sample count.
_TOLERANCE_S = 0.05
# A step back by more is the start of another stream that was appended.
_MAX_OVERLAP_S = 0.5
_MAX_DROPPED_FRACTION = 0.05
# These have no stamps. FFmpeg derives some, which are wrong where streams were concatenated.
_UNSTAMPED_FORMATS = {"mp3", "aac", "wav", "flac"}
# These define their timeline to start at 0. Others, such as MPEG-TS, start at an arbitrary stamp.
_ZERO_BASED_FORMATS = {"mp4", "matroska"}


class Timeline:
    def __init__(self, path: Path, container: Any) -> None:
        import av

        formats = set(container.format.name.split(","))
        start_s = (container.start_time or 0) / av.time_base
        # A live stream's fragments carry the time of day.
        is_zero_based = formats & _ZERO_BASED_FORMATS and start_s < MAX_DURATION_S
        self._path = path
        self._is_stamped = formats.isdisjoint(_UNSTAMPED_FORMATS)
        self.origin_s = 0.0 if is_zero_based else start_s
        self.position_s = 0.0
        """The end of the last frame that was placed."""
        self._gaps: list[tuple[float, float]] = []
        self._dropped_s = 0.0
        self._restart_count = 0

    def place_frame(self, frame: Any) -> float | None:
        """Return the seconds of silence that precede `frame`, or None if it is to be dropped."""
        duration_s = frame.samples / frame.sample_rate
        gap_s = 0.0
        if self._is_stamped and frame.time is not None:
            gap_s = frame.time - self.origin_s - self.position_s
        if gap_s < -max(_MAX_OVERLAP_S, duration_s + _TOLERANCE_S):
            self.origin_s += gap_s
            self._restart_count += 1
        elif gap_s < -max(_TOLERANCE_S, duration_s / 2):
            self._dropped_s += duration_s
            return None
        if gap_s > _TOLERANCE_S:
            self._gaps.append((self.position_s, gap_s))
        else:
            gap_s = 0.0
        self.position_s += gap_s + duration_s
        return gap_s

    def report_corrections(self) -> None:
        """Add a note for each kind of correction, or refuse stamps that contradict the samples."""
        if self._dropped_s > max(_MAX_OVERLAP_S, _MAX_DROPPED_FRACTION * self.position_s):
            raise InputError(
                self._path,
                f"its time stamps span {self.position_s:.1f} s and its samples "
                f"{self.position_s + self._dropped_s:.1f} s: convert it to WAV to ignore them",
            )
        if self._gaps:
            total_s = sum(gap_s for _, gap_s in self._gaps)
            add_note(
                self._path,
                f"{len(self._gaps)} gap(s) in its time stamps, of {total_s:.2f} s in total and the "
                f"first at {self._gaps[0][0]:.2f} s, are filled with silence",
            )
        if self._dropped_s:
            add_note(
                self._path, f"{self._dropped_s:.2f} s with overlapping time stamps are dropped"
            )
        if self._restart_count:
            add_note(
                self._path, "its time stamps restart, and its parts are read one after another"
            )
