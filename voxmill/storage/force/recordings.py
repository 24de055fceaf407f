"""Reads a recording in s, N, N·m and m. Minor defects are repaired, with a note."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from voxmill.errors import InputError
from voxmill.limits import RateHz
from voxmill.storage.force import channels, ros, units
from voxmill.storage.force.channels import WRENCH
from voxmill.storage.force.recording_files import open_recording_table
from voxmill.storage.force.streams import ChannelReader, Stream
from voxmill.storage.notes import Note, add_note, collect_notes
from voxmill.storage.text_files import read_bytes
from voxmill.validation import validate_fields

_DECIMAL_MARKS = {"point": ".", "comma": ","}


@dataclass(frozen=True)
class Reading:
    """How to read force files, for what they do not state. None of this is guessed.

    Parameters
    ----------
    columns : str
        The columns in order, as time,fx,fy,fz,-,tx,ty,tz, or by title, as 'time[ms]=t,fx=Load 1'.
    pose_columns : str
        The columns of separate pose files, in the same form, as time,x,y,z,qw,qx,qy,qz.
    rate_hz : float, optional
        The sampling rate in Hz, for files whose time stamps are missing or too coarse.
    pose_rate_hz : float, optional
        The same for pose files. By default `rate_hz`, if the row counts match.
    quaternion : {"wxyz", "xyzw"}, optional
        The order of quaternion columns that are only numbered, such as q0 to q3.
    max_gap_s : float, optional
        The longest gap to interpolate, in s. By default 0.5, and less in a very short recording.
    pose : bool
        Read poses. Without them, only force and torque are used.
    units : str
        For files that state no usable unit, as 'time=ms,force=lbf,torque=1e-6 Nm,position=mm'.
    decimal_mark : {"point", "comma"}, optional
        For text in which 1,162 or 1.162 could also be an integer.
    tooth_numbering : {"fdi", "universal"}, optional
        The system of a data set's tooth numbers. By default FDI, if they fit it.

    Examples
    --------
    >>> Reading(columns="fx,fy,fz,tx,ty,tz", rate_hz=1000).rate_hz
    1000
    """

    columns: str = ""
    pose_columns: str = ""
    rate_hz: RateHz | None = None
    pose_rate_hz: RateHz | None = None
    quaternion: Literal["wxyz", "xyzw"] | None = None
    max_gap_s: Annotated[float, Meta(gt=0, le=86_400)] | None = None
    pose: bool = True
    units: str = ""
    decimal_mark: Literal["point", "comma"] | None = None
    tooth_numbering: Literal["fdi", "universal"] | None = None

    def __post_init__(self) -> None:
        validate_fields(self)
        units.parse_units(self.units)
        channels.parse_mapping(self.columns)
        channels.parse_mapping(self.pose_columns)


class Recording(NamedTuple):
    wrench: Stream
    """Its time starts at 0."""
    pose: Stream | None
    """x, y, z, qw, qx, qy, qz, within the wrench's time span. Absent channels are constant."""
    has_position: bool
    has_orientation: bool
    notes: list[Note]
    """What was repaired or skipped."""


def read_recording(
    path: str,
    pose_path: str = "",
    reading: Reading = Reading(),
    read_content: Callable[[str], bytes] = read_bytes,
) -> Recording:
    """`read_content` returns the bytes that are parsed for a path."""
    with collect_notes() as notes:
        has_pose_file = bool(pose_path) and reading.pose
        readers = _open_file(
            path, read_content(path), reading, True, reading.pose and not pose_path
        )
        wrench_reader, pose_reader = readers[0], readers[-1]
        wrench = wrench_reader.read_stream(WRENCH, "force or torque")
        if has_pose_file:
            (pose_reader,) = _open_file(pose_path, read_content(pose_path), reading, False, True)
            is_timed = (
                "time" in wrench_reader.indices | pose_reader.indices
                or pose_reader.metadata.rate_hz
            )
            row_counts = len(pose_reader.time_s), len(wrench_reader.time_s)
            if not (is_timed or reading.pose_rate_hz) and np.ptp(row_counts) > 1:
                raise pose_reader.make_error(
                    f"has {row_counts[0]} rows for {row_counts[1]} of force, and no time column: "
                    "give --pose-rate-hz"
                )
        has_position, has_orientation = "x" in pose_reader.indices, "qw" in pose_reader.indices
        has_pose = has_position or has_orientation
        pose = pose_reader.read_pose(wrench.time_s[0], wrench.time_s[-1]) if has_pose else None
    wrench = Stream(wrench.time_s - wrench.time_s[0], wrench.values)
    return Recording(wrench, pose, has_position, has_orientation, list(dict.fromkeys(notes)))


def _open_file(
    path: str, content: bytes, reading: Reading, read_wrench: bool, read_pose: bool
) -> list[ChannelReader]:
    """Return the file's channels, in two parts if its wrench and pose have separate rows."""
    mapping = channels.parse_mapping(reading.columns if read_wrench else reading.pose_columns)
    is_header = functools.partial(channels.is_header, mapping)
    decimal_mark = _DECIMAL_MARKS.get(reading.decimal_mark or "")
    table = open_recording_table(path, content, is_header, decimal_mark)
    if not (mapping or any(table.header)) and (echo := ros.match_echo_columns(table.first_row)):
        columns, is_certain = echo
        if not is_certain:
            option = "--columns" if read_wrench else "--pose-columns"
            cause = f"has no header: for `ros2 topic echo --csv`, give {option} {columns}"
            raise InputError(path, cause)
        add_note(path, f"has no header, and is read as `ros2 topic echo --csv`: {columns}")
        mapping = channels.parse_mapping(columns)
    arguments = table.header, mapping, reading.quaternion, read_wrench, read_pose
    try:
        if ros.PLOTJUGGLER_CLOCK in table.header:
            layouts = ros.find_topic_layouts(*arguments)
        else:
            layouts = [channels.find_channels(*arguments)]
    except ValueError as error:
        raise InputError(path, str(error)) from None
    return [
        ChannelReader(
            path,
            table,
            layout,
            read_wrench=read_wrench,
            unit_option=reading.units,
            rate_hz=reading.rate_hz,
            pose_rate_hz=reading.pose_rate_hz,
            max_gap_s=reading.max_gap_s,
        )
        for layout in layouts
    ]
