"""Kernel helpers that express positions in a point's own frame."""

from typing import Any

import numpy as np

from voxmill.kernels.cascade.tiles import FRAME
from voxmill.kernels.loops import helper, to_int32

BODY_COLUMNS = 3


@helper
def project_onto_axis(
    frames: Any, row: Any, axis: Any, mirrored: Any, z: Any, y: Any, x: Any
) -> Any:
    """The component of a vector along one axis of a row's frame."""
    component = z * frames[FRAME + axis, row] + y * frames[FRAME + 3 + axis, row]
    component += x * frames[FRAME + 6 + axis, row]
    return -component if axis == 2 and mirrored > 0 else component


@helper
def get_axis_length(frames: Any, row: Any, axis: Any) -> Any:
    z = frames[FRAME + axis, row]
    y = frames[FRAME + 3 + axis, row]
    x = frames[FRAME + 6 + axis, row]
    return np.sqrt(z * z + y * y + x * x)


@helper
def write_body_position(
    sections: Any,
    slice_mm: Any,
    frames: Any,
    row: Any,
    mirrored: Any,
    z: Any,
    y: Any,
    x: Any,
    out: Any,
    first: Any,
) -> None:
    """The offset (y, x) from the middle of the body's cross-section, and that section's size."""
    nearest = np.int32(np.rint(np.float64(z) / slice_mm))
    section = sections[min(max(nearest, np.int32(0)), to_int32(sections.shape[0] - 1))]
    dy = y - section[0]
    dx = x - section[1]
    out[first, row] = project_onto_axis(frames, row, 1, mirrored, np.float32(0), dy, dx)
    out[first + 1, row] = project_onto_axis(frames, row, 2, mirrored, np.float32(0), dy, dx)
    out[first + 2, row] = section[2] * get_axis_length(frames, row, 2)
