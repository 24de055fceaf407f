"""MAT-files up to version 7, through SciPy."""

import io
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from voxmill.errors import InputError
from voxmill.storage.force.array_tables import ArrayTable
from voxmill.storage.library_errors import translate_errors

MAX_ELEMENT_COUNT = 2**26
_MAX_MATRIX_COLUMNS = 64
_EXPORT_REMEDY = "in MATLAB, save plain vectors with `save -v7`, or export CSV with `writetable`"


def is_mat_file(path: str, content: bytes) -> bool:
    """Version 4 has no signature, and `save -ascii` writes text under the same suffix."""
    return (content.startswith(b"MATLAB ") and content[126:128] in (b"IM", b"MI")) or (
        path.lower().endswith(".mat") and content[:4].count(0) >= 2
    )


def read_mat_file(path: str, content: bytes) -> ArrayTable:
    """Vectors and the columns of matrices become columns. Scalars and strings become titles."""
    from scipy.io import loadmat, whosmat

    if content.startswith(b"MATLAB 7.3"):
        raise InputError(path, f"MAT-files of version 7.3 are not supported: {_EXPORT_REMEDY}")
    cause = f"a MAT-file that is damaged, or holds a table or an object: {_EXPORT_REMEDY}"
    with translate_errors(path, cause, "scipy"):
        shapes = [shape for _, shape, _ in whosmat(io.BytesIO(content))]
        if sum(map(math.prod, shapes)) > MAX_ELEMENT_COUNT:
            raise InputError(path, f"has more than {MAX_ELEMENT_COUNT:,} elements, the limit")
        variables = loadmat(io.BytesIO(content), simplify_cells=True)
    columns, titles = {}, []
    for name, array in _flatten_structs(variables):
        if array.dtype.kind in "Uiuf" and array.ndim == 0:
            titles.append(f"{name.rpartition('.')[2]}: {array}")
        elif array.dtype.kind in "UO" and array.ndim == 1:
            strings = [item for item in array if isinstance(item, str)]
            titles.append(f"{name.rpartition('.')[2]}: {', '.join(strings)}")
        elif array.dtype.kind in "iuf" and array.ndim == 1 and array.size:
            columns[re.sub(r"\.t$", ".time", name)] = array
        elif array.dtype.kind in "iuf" and array.ndim == 2:
            matrix = array.T if array.shape[0] >= array.shape[1] else array
            if len(matrix) <= _MAX_MATRIX_COLUMNS:
                axes = "xyz" if len(matrix) == 3 else range(len(matrix))
                columns |= {f"{name}.{axis}": row for axis, row in zip(axes, matrix, strict=True)}
    if not columns:
        raise InputError(path, f"a MAT-file without numeric vectors or matrices: {_EXPORT_REMEDY}")
    return ArrayTable(tuple(columns), list(columns.values()), tuple(titles))


def _flatten_structs(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten_structs(value, f"{prefix}{name}.")
        elif not name.startswith("__") and not isinstance(value, list):
            yield prefix + name, np.asarray(value)
