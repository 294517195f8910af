"""Reads the cells of Excel and OpenDocument workbooks as text."""

import datetime
import zipfile
from pathlib import Path
from typing import Any

from noisy_sed import limits
from noisy_sed.errors import InputError

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_sheets(path: Path) -> dict[str, list[list[str]]]:
    """Returns the rows of each visible, non-empty sheet of `path`, by name. A merged cell fills its whole range."""
    import python_calamine as calamine

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size_bytes = sum(member.file_size for member in archive.infolist())
            limits.check_limit(path, size_bytes, limits.MAX_WORKBOOK_BYTES, "uncompressed bytes", "Save it as CSV.")
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as workbook:
            sheets = {
                sheet.name: workbook.get_sheet_by_name(sheet.name, load_merged_cells=True)
                for sheet in workbook.sheets_metadata
                if sheet.visible == calamine.SheetVisibleEnum.Visible and sheet.typ == calamine.SheetTypeEnum.WorkSheet
            }
            return {name: _read_cells(sheet) for name, sheet in sheets.items() if sheet.height}
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read as a workbook: {error}.") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error


def _read_cells(sheet: Any) -> list[list[str]]:
    import python_calamine as calamine

    rows = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)]
    try:
        merged_ranges = sheet.merged_cell_ranges
    except calamine.MergedCellsNotSupported:
        merged_ranges = []
    for (first_row, column), (last_row, _) in merged_ranges:  # only downwards, so that a title stays one cell
        for row in rows[first_row + 1 : last_row + 1]:
            row[column : column + 1] = rows[first_row][column : column + 1]
    return rows


def _format_cell(value: Any) -> str:
    match value:
        case str():
            return value
        case float() if value.is_integer():  # a workbook stores 7 as 7.0
            return str(int(value))
        case datetime.timedelta():
            minutes, seconds = divmod(value.total_seconds(), 60)
            return f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
    return str(getattr(value, "value", value))  # an error cell has a value such as #N/A
