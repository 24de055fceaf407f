"""Chooses the reader for a recording by its content."""

from collections.abc import Callable

from voxmill.errors import InputError
from voxmill.storage.force import labview, matlab
from voxmill.storage.tables.delimited import parse_sheets
from voxmill.storage.tables.numeric import Header, NumericTable, find_numeric_table
from voxmill.storage.tables.reader import WORKBOOK_SUFFIXES

SUFFIXES = (
    *(".csv", ".tsv", ".txt", ".dat", ".parquet", ".pq", ".lvm", ".tdms", ".mat"),
    *WORKBOOK_SUFFIXES,
)
"""The suffixes that a directory is searched for. An explicitly named file may have any."""

_ROS2_EXPORT = "export the topic with PlotJuggler or `ros2 topic echo --csv`"
_UNSUPPORTED_FORMATS = {
    b"#ROSBAG": "a ROS bag: export the topic with `rostopic echo -p -b`",
    b"\x89MCAP": f"an MCAP file: {_ROS2_EXPORT}",
    b"SQLite format 3": f"an SQLite database, such as a ROS 2 bag: {_ROS2_EXPORT}",
    b"header:\n  stamp:": f"ROS messages as YAML: {_ROS2_EXPORT}",
    b"\x89HDF": "an HDF5 file: export it as CSV or Parquet",
}


def open_recording_table(
    path: str, content: bytes, is_header: Callable[[Header], bool], decimal_mark: str | None = None
) -> NumericTable:
    for signature, description in _UNSUPPORTED_FORMATS.items():
        if content.startswith(signature):
            raise InputError(path, f"unsupported format, {description}")
    if content.startswith(b"PAR1"):
        from voxmill.storage.tables.parquet import ParquetTable

        return ParquetTable(path, content)
    if content.startswith(labview.TDMS_SIGNATURE):
        return labview.read_tdms(path, content)
    if matlab.is_mat_file(path, content):
        return matlab.read_mat_file(path, content)
    sheets = parse_sheets(content, path)
    if sheets.get("", "").startswith(labview.LVM_SIGNATURE):
        return labview.read_lvm(path, sheets[""])
    return find_numeric_table(path, sheets, is_header, decimal_mark)
