"""LabVIEW's measurement files: `.lvm` through lvm_read, and `.tdms` through npTDMS."""

import io
import re
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxmill.errors import InputError
from voxmill.storage.force.array_tables import ArrayTable, format_heading
from voxmill.storage.library_errors import translate_errors

LVM_SIGNATURE = "LabVIEW Measurement"
TDMS_SIGNATURE = b"TDSm"

_X_COLUMN = "X_Value"
# LabVIEW writes this sample interval for data that has no timing.
_DEFAULT_INTERVAL = 1.0
_SPECIAL_BLOCK = re.compile(r"(?ms)^\*\*\*Start_Special.*?^\*\*\*End_Special[^\n]*\n")


def read_lvm(path: str, text: str) -> ArrayTable:
    """Concatenate the file's segments, which must have the same channels and units."""
    import lvm_read  # type: ignore[import-untyped]

    cause = "a damaged LabVIEW measurement file: a header is incomplete"
    with translate_errors(path, cause, "lvm_read"):
        file = lvm_read.read_str(_SPECIAL_BLOCK.sub("", text).rstrip("\r\n") + "\n")
    segments = [file[index] for index in range(file["Segments"])]
    tables = [_read_segment(path, segment, file.get("X_Columns") == "No") for segment in segments]
    header = tables[0][0]
    for index, (other_header, values) in enumerate(tables[1:], 1):
        if other_header != header:
            raise InputError(
                path, f"segment {index + 1} has other channels or units than the first"
            )
        # Where each segment's X restarts, only the segment headers give the offset.
        if values[0, 0] <= tables[index - 1][1][0, -1]:
            values[0] += tables[0][1][0, 0] - values[0, 0]
            values[0] += _get_start_s(segments[index]) - _get_start_s(segments[0])
    titles = [file.get("Description", ""), *segments[0].get("Notes", [])]
    return ArrayTable(header, list(np.hstack([values for _, values in tables])), tuple(titles))


def _read_segment(
    path: str, segment: dict[str, Any], lacks_x_column: bool
) -> tuple[tuple[str, ...], NDArray[np.float64]]:
    """Return the header and the (columns, samples) values, with time as the first column."""
    names, data = segment["Channel names"], segment["data"]
    names = names[: names.index("Comment")] if "Comment" in names else names
    intervals = {value for value in segment.get("Delta_X", []) if np.isfinite(value)}
    if data.ndim < 2 or data.shape[1] < len(names) or (lacks_x_column and len(intervals) != 1):
        raise InputError(path, "a LabVIEW segment lacks samples, columns or one common Delta_X")
    values = data.T[: len(names)]
    if lacks_x_column:
        start = np.nan_to_num((segment.get("X0") or [0])[0])
        values = np.vstack([start + np.arange(len(data)) * min(intervals), values])
        names = [_X_COLUMN, *names]
    time_unit = "s" if intervals - {_DEFAULT_INTERVAL} else ""
    # The header rows start with their own name, in the position of the first X column.
    unit_labels = dict(enumerate(segment.get("Y_Unit_Label", []), 1))
    # With `X_Columns Multi`, each channel has a copy of the X column.
    indices = [
        index
        for index, name in enumerate(names)
        if not (index and name == _X_COLUMN and np.array_equal(values[index], values[0], True))
    ]
    header = tuple(
        format_heading(
            names[index], time_unit if names[index] == _X_COLUMN else unit_labels.get(index)
        )
        for index in indices
    )
    return header, values[indices]


def _get_start_s(segment: dict[str, Any]) -> float:
    """Return 0 without a date and time, so that the restart is refused as time running back."""
    with suppress(KeyError, IndexError, ValueError):
        stamp = f"{segment['Date'][0].replace('/', '-')}T{segment['Time'][0]}Z"
        return datetime.fromisoformat(stamp).timestamp()
    return 0.0


def read_tdms(path: str, content: bytes) -> ArrayTable:
    """Return the numeric channels of all groups, scaled as their properties specify."""
    from nptdms import TdmsFile  # type: ignore[import-untyped]

    with translate_errors(path, "a damaged TDMS file", "nptdms"):
        file = TdmsFile.read(io.BytesIO(content))
        groups = file.groups()
        channels = [(channel, channel[:]) for group in groups for channel in group.channels()]
    if file.file_status.incomplete_final_segment:
        raise InputError(path, "a truncated TDMS file: its last segment is incomplete")
    header, columns, intervals = [], [], set()
    for channel, values in channels:
        unit = channel.properties.get("unit_string")
        if values.dtype.kind == "M":
            values, unit = (values - np.datetime64(0, "s")) / np.timedelta64(1, "s"), "s"
        if len(values) and values.dtype.kind in "iuf":
            prefix = f"{channel.group_name}/" if len(groups) > 1 else ""
            header.append(format_heading(prefix + channel.name, unit))
            columns.append(values)
            intervals.add(channel.properties.get("wf_increment", _DEFAULT_INTERVAL))
    titles = [
        f"{key}: {value}" for node in (file, *groups) for key, value in node.properties.items()
    ]
    titles += [f"Sample interval: {value} s" for value in intervals - {_DEFAULT_INTERVAL}]
    return ArrayTable(tuple(header), columns, tuple(titles))
