"""Excel workbooks."""

import warnings
import zipfile
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any, BinaryIO

import openpyxl
from openpyxl.utils.escape import unescape

from fedml_ops.common.errors import InputError
from fedml_ops.tables.grid import HEAD_ROWS, filled, find_layout, read_grid
from fedml_ops.tables.source import MAX_FILE_BYTES, Row, Source, cell_text, rounded_text, too_large

# XML parsers raise subclasses of SyntaxError.
_DAMAGED = (zipfile.BadZipFile, zlib.error, LookupError, SyntaxError, TypeError, ValueError)
_DIGITS = 15
"""A spreadsheet keeps this many digits of a number."""


def read_xlsx(source: Source) -> Iterator[Row]:
    """Reads the one visible sheet that has the wanted columns. A formula gives its saved value."""
    try:
        with source.path.open("rb") as file:
            yield from read_grid(source, _rows(_choose(source, _sheets(source, file))))
    except _DAMAGED as error:
        raise source.error(
            "this is a zip archive or a damaged workbook. Unpack it, or save it again as xlsx."
        ) from error


def _sheets(source: Source, file: BinaryIO) -> list[Any]:
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
            raise source.error(too_large())
    with warnings.catch_warnings(action="ignore"):  # They concern styles, which are not read.
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
    return [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]


def _choose(source: Source, sheets: list[Any]) -> Any:
    suitable, errors = [], []
    for sheet in sheets:
        if head := list(islice(filled(_rows(sheet)), HEAD_ROWS)):
            try:
                find_layout(source, head)
                suitable.append(sheet)
            except InputError as error:
                errors.append(error)
    if not suitable:
        raise errors[0] if errors else source.error("the file holds no records.")
    if len(suitable) > 1:
        raise source.error(
            f"sheets {suitable[0].title!r} and {suitable[1].title!r} both have the columns. "
            "Hide the sheets that are not wanted, or save each as a file of its own."
        )
    if errors:
        source.note(f"only sheet {suitable[0].title!r} has the columns, so only it was read")
    return suitable[0]


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some writers declare a size smaller than the sheet's.
    for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        yield number, list(map(_text, values))


def _text(value: object) -> str:
    if isinstance(value, int | float) and abs(value) >= 10**_DIGITS:
        return rounded_text(value)
    return cell_text(unescape(value) if isinstance(value, str) else value)
