"""Converts an Excel workbook's sheets to tab-separated text, for `delimited` to read."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from typing import Any

from voxmill.errors import InputError
from voxmill.storage.library_errors import translate_errors

MAX_UNPACKED_BYTES = 2**27
MAX_CELLS = 2**22
UNCOMPUTED = "#UNCOMPUTED!"
"""The value of a formula that has no cached result."""

_ZIP_SIGNATURE, _OLE_SIGNATURE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_UNCOMPUTED_FORMULA = re.compile(
    rb'<c r="([A-Z]+\d+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>'
)


def is_workbook(content: bytes) -> bool:
    return content.startswith((_ZIP_SIGNATURE, _OLE_SIGNATURE))


def read_sheets(content: bytes, path: object) -> dict[str, str]:
    """Return the text of each visible sheet by name, with a line for each row."""
    from openpyxl.reader.excel import ExcelReader  # type: ignore[import-untyped]

    cause = "is damaged, has a password, or is .xls or .ods: save it as .xlsx or CSV"
    with translate_errors(path, cause, "openpyxl", "zipfile"):
        archive = zipfile.ZipFile(io.BytesIO(content))
        parts = [part for part in archive.infolist() if not part.filename.startswith("xl/media/")]
        if sum(part.file_size for part in parts) > MAX_UNPACKED_BYTES:
            raise InputError(path, f"unpacks to more than {MAX_UNPACKED_BYTES:,} bytes, the limit")
        # openpyxl warns about styles and extensions that it would lose if it saved the file.
        warnings.filterwarnings("ignore", module="openpyxl")
        reader = ExcelReader(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
        reader.read()
        members = {sheet.name: relation.target for sheet, relation in reader.parser.find_sheets()}
        return {
            sheet.title: _format_rows(
                _SheetReader(path).read_rows(sheet, archive.read(members[sheet.title]))
            )
            for sheet in reader.wb.worksheets
            if sheet.sheet_state == "visible"
        }


class _SheetReader:
    """Counts cells while reading, since one distant cell can imply billions of empty ones."""

    def __init__(self, path: object) -> None:
        self.path = path
        self.rows: list[list[str]] = []
        self.cell_count = 0

    def read_rows(self, sheet: Any, source: bytes) -> list[list[str]]:
        from openpyxl.utils import range_boundaries  # type: ignore[import-untyped]

        # The size that a sheet declares is often wrong.
        sheet.reset_dimensions()
        for row in sheet.iter_rows():
            self._add_cell_count(len(row) + 1)
            self.rows.append([_format_cell(cell) for cell in row])
        # openpyxl's read-only mode reports neither uncomputed formulas nor merged ranges.
        for reference in _UNCOMPUTED_FORMULA.findall(source):
            left, top, _, _ = range_boundaries(reference.decode())
            self._fill_column(left, top, top, UNCOMPUTED)
        for cell_range in _MERGED_RANGE.findall(source):
            left, top, _, bottom = range_boundaries(cell_range.decode())
            first = self.rows[top - 1][left - 1 : left] if 0 < top <= len(self.rows) else []
            self._fill_column(left, top, bottom, "".join(first))
        return self.rows

    def _fill_column(self, left: int, top: int, bottom: int, text: str) -> None:
        """Set `text` in the non-blank rows `top` to `bottom` of column `left`, counted from 1."""
        for row in self.rows[top - 1 : bottom]:
            self._add_cell_count(1 + max(0, left - len(row)))
            if any(row):
                row += [""] * (left - len(row))
                row[left - 1] = text

    def _add_cell_count(self, count: int) -> None:
        self.cell_count += count
        if self.cell_count > MAX_CELLS:
            raise InputError(self.path, f"a sheet has more than {MAX_CELLS:,} cells, the limit")


def _format_cell(cell: Any) -> str:
    """Format as the sheet displays it, but with all decimals, and with dates in ISO 8601."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        zero_padding = re.fullmatch("0+", cell.number_format or "")
        return str(int(value)).zfill(len(zero_padding[0]) if zero_padding else 0)
    if isinstance(value, datetime.timedelta):
        return str(value.total_seconds())
    if isinstance(value, datetime.datetime) and not re.search("[hs]", cell.number_format.lower()):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return re.sub(r"[\t\r\n]+", " ", str(value))


def _format_rows(rows: list[list[str]]) -> str:
    text = io.StringIO()
    # A trailing empty field makes the delimiter detectable in a sheet with one column.
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(
        [*(row or ["", ""]), ""] for row in rows
    )
    return text.getvalue()
