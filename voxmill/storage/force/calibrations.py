"""Calibration files: the sensor's pose in the tooth's frame."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxmill.errors import InputError
from voxmill.storage.tables import cells
from voxmill.storage.tables.delimited import parse_sheets, split_lines
from voxmill.storage.text_files import read_bytes

_OFFSET_FACTORS = {"tooth_to_sensor_m": 1.0, "tooth_to_sensor_mm": 1e-3}
# Enough for a matrix that was typed with three decimals.
_ROTATION_TOLERANCE = 5e-3
# A larger offset is in millimetres that were taken for metres.
_MAX_OFFSET_M = 3
_FORMAT_ERROR = "expected JSON, or a 4 by 4 matrix of numbers whose last row is 0 0 0 1"


class SensorTransform(NamedTuple):
    rotation: NDArray[np.float64]
    """(3, 3), from the sensor's axes to the tooth's. It may include a reflection."""
    offset_m: NDArray[np.float64]
    """From the tooth's origin to the sensor's, along the sensor's axes."""


class Calibration(NamedTuple):
    wrench: SensorTransform
    pose: SensorTransform


UNCALIBRATED = Calibration(*[SensorTransform(np.eye(3), np.zeros(3))] * 2)


def read_calibration(path: str, read_content: Callable[[str], bytes] = read_bytes) -> Calibration:
    """Read JSON, or the 4 x 4 matrix that maps points from the sensor's frame to the tooth's."""
    text = "\n".join(parse_sheets(read_content(path), path).values())
    try:
        if not re.search(r'\{\s*["}]', text):
            return Calibration(*[_convert_matrix(_parse_matrix(split_lines(path, text)))] * 2)
        fields = json.loads(text)
        tracker = fields.pop("pose", fields) if isinstance(fields, dict) else None
        if not isinstance(tracker, dict):
            raise ValueError("the document and its pose have to be JSON objects")
        return Calibration(_convert_fields(fields), _convert_fields(tracker))
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno} is not valid JSON ({error.msg})"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise InputError(path, f"not a calibration: {cause}")


def _parse_matrix(lines: list[str]) -> NDArray[np.float64]:
    """Parse the lines that start with a number, which skips titles and comments."""
    rows = []
    for line in lines:
        line = line.partition("#")[0]
        # Four cells between spaces, tabs or semicolons may hold decimal commas.
        row = re.findall(r'[^\s;"\[\]]+', re.sub(r",(?![0-9])", " ", line))
        row = row if len(row) == 4 else re.findall(r'[^\s,;"\[\]]+', line)
        if row and cells.is_number(row[0]):
            rows.append(row)
    mark = "," if any("," in cell for row in rows for cell in row) else "."
    if [len(row) for row in rows] != [4] * 4:
        raise ValueError(_FORMAT_ERROR)
    return np.array([[cells.parse_number(cell, mark) for cell in row] for row in rows])


def _convert_matrix(matrix: NDArray[np.float64]) -> SensorTransform:
    if matrix[3].tolist() != [0, 0, 0, 1] or not np.isfinite(matrix).all():
        raise ValueError(_FORMAT_ERROR)
    return _validate_transform(matrix[:3, :3], matrix[:3, :3].T @ matrix[:3, 3])


def _convert_fields(fields: dict[str, Any]) -> SensorTransform:
    offsets = [name for name in _OFFSET_FACTORS if name in fields]
    if not fields or set(fields) - {"rotation", *offsets[:1]}:
        raise ValueError(
            f"expected rotation and {' or '.join(_OFFSET_FACTORS)}, got {list(fields)}"
        )
    offset = _to_array(fields[offsets[0]]) * _OFFSET_FACTORS[offsets[0]] if offsets else np.zeros(3)
    return _validate_transform(_to_array(fields.get("rotation", np.eye(3))), offset)


def _to_array(value: object) -> NDArray[np.float64]:
    try:
        return np.array(value, float)
    except (TypeError, OverflowError) as error:
        raise ValueError(str(error)) from None


def _validate_transform(
    rotation: NDArray[np.float64], offset_m: NDArray[np.float64]
) -> SensorTransform:
    if rotation.shape != (3, 3) or not (
        abs(rotation @ rotation.T - np.eye(3)).max() < _ROTATION_TOLERANCE
    ):
        raise ValueError("the rotation has to be 3 rows of length 1, at right angles")
    if offset_m.shape != (3,) or not abs(offset_m).max() <= _MAX_OFFSET_M:
        raise ValueError(f"the offset has to be 3 numbers, each within {_MAX_OFFSET_M} m")
    return SensorTransform(np.ascontiguousarray(rotation), offset_m)
