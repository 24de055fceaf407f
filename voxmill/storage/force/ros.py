"""The layouts of `ros2 topic echo --csv` and of PlotJuggler's CSV export."""

import functools
import re

from voxmill.storage.force import channels
from voxmill.storage.force.channels import (
    POSITION,
    QUATERNION,
    WRENCH,
    ChannelLayout,
    ColumnMapping,
)
from voxmill.storage.force.timestamps import EPOCH_RANGE_S
from voxmill.storage.tables import cells

PLOTJUGGLER_CLOCK = "__time"

# The fields of WrenchStamped and PoseStamped, by column count.
_ECHO_COLUMNS = {9: "fx,fy,fz,tx,ty,tz", 10: "x,y,z,qx,qy,qz,qw"}
_TOPIC_STAMP = re.compile(r"(.*)/header/stamp(?:/sec)?")
_MESSAGE_FIELD = re.compile(r"/\w+/[wxyz]$")


def match_echo_columns(first_row: tuple[str, ...]) -> tuple[str, bool] | None:
    """Return `--columns` for a row that starts with sec, nanosec and frame_id, if it does.

    The flag tells whether sec is Unix time, which rules out other loggers' counters.
    """
    while first_row and not first_row[-1]:
        first_row = first_row[:-1]
    fields = _ECHO_COLUMNS.get(len(first_row))
    if not fields or not re.fullmatch(r"\d{1,10},\d{1,9}", ",".join(first_row[:2])):
        return None
    if cells.is_number(first_row[2]):
        return None
    return f"sec,nanosec,-,{fields}", EPOCH_RANGE_S[0] < int(first_row[0]) < EPOCH_RANGE_S[1]


@functools.lru_cache(maxsize=64)
def find_topic_layouts(
    header: tuple[str, ...],
    mapping: ColumnMapping,
    order: str | None,
    read_wrench: bool,
    read_pose: bool,
) -> list[ChannelLayout]:
    """Return a layout for the wrench and one for the pose, if they are requested and present.

    Each is timed by its topic's header stamp if both have one, and else by the receive time.
    """
    is_clock_mapped = "time" in {channels.get_channel(channel) for channel, _ in mapping}
    receive_time = () if is_clock_mapped else (("time[s]", PLOTJUGGLER_CLOCK),)
    columns = channels.find_channels(
        header, (*mapping, *receive_time), order, read_wrench, read_pose
    ).columns
    stamps = {
        match[1]: index
        for index, name in enumerate(header)
        if (match := _TOPIC_STAMP.fullmatch(name))
    }
    shared_clock = {name: columns[name] for name in ("time", "nanosec") if name in columns}
    streams, stamp_indices = [], []
    for names in (WRENCH, (*POSITION, *QUATERNION)):
        if stream := {name: columns[name] for name in names if name in columns}:
            heading = header[next(iter(stream.values())).position]
            topic = _MESSAGE_FIELD.sub("", heading)
            while topic not in stamps and topic.endswith(("/wrench", "/pose", "/transform")):
                topic = topic.rpartition("/")[0]
            streams.append(stream)
            stamp_indices.append(None if is_clock_mapped else stamps.get(topic))
    clocks = [
        shared_clock
        if None in stamp_indices or index is None
        else channels.make_clock_columns(header, channels.Column(index, "s"))
        for index in stamp_indices
    ]
    return [
        ChannelLayout(clock | stream, []) for clock, stream in zip(clocks, streams, strict=True)
    ]
