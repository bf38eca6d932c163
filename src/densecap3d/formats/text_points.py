"""Points as a table of text, with a row for each."""

import io
import math
import re
import warnings
from array import array
from pathlib import Path

import numpy as np

from densecap3d.formats.columns import Points, from_names, from_values
from densecap3d.formats.limits import MAX_SCAN_POINTS, check_count
from densecap3d.formats.text_layout import TextLayout, find_layout, split_cells
from densecap3d.structures.errors import InputError

COUNT_LINE = re.compile(r"\n[ \t]*+(\d++)[ \t]*+(?=\n)")
"""How many points follow. A PTS file has such a line for each position of the scanner."""
MISSING = ("", "NA")
"""How pandas and R write a value that is not a number."""
SWAPPED_MARKS = str.maketrans(",.", ".,")
MAX_DAMAGED_SHARE = 0.01
"""If more of the rows cannot be read, the layout is in doubt."""


def read_text_table(path: Path) -> Points:
    """Cells between spaces, tabs, commas or semicolons, under any lines of text. One may name them."""
    text = "\n" + path.read_text(encoding="utf-8-sig", errors="replace")
    counts = [int(count) for count in COUNT_LINE.findall(text)]
    text = COUNT_LINE.sub("\n", text)[1:]
    layout = find_layout(path, text)
    check_count(path, text.count("\n") - layout.first_row - len(counts), MAX_SCAN_POINTS, "points")

    table, damaged = _read_at_once(text, layout), 0
    if table is None:
        table, damaged = _read_row_by_row(path, text, layout)
    if counts and sum(counts) != len(table) + damaged:
        raise ValueError(f"{len(table) + damaged:,} of {sum(counts):,} points")

    if layout.names:
        return from_names(path, dict(zip(layout.names, table.T, strict=True)))
    if path.suffix.lower() == ".pts" and table.shape[1] in (7, 10):
        table = np.delete(table, 3, axis=1)  # the intensity
    if _numbers_the_columns(table[0]):
        table = table[1:]
    if _starts_with_ids(table):
        table = table[:, 1:]
    return from_values(path, table)


def _read_at_once(text: str, layout: TextLayout) -> np.ndarray | None:
    """(N, columns) the numbers of a table that holds nothing else. None for any other."""
    data = _with_decimal_points(text, layout).encode()
    delimiter = None if layout.delimiter == " " else layout.delimiter
    try:
        table = np.loadtxt(io.BytesIO(data), delimiter=delimiter, skiprows=layout.first_row, ndmin=2)
    except ValueError:
        return None
    return table[:, layout.columns] if table.shape[1] == layout.width else None


def _read_row_by_row(path: Path, text: str, layout: TextLayout) -> tuple[np.ndarray, int]:
    """(N, columns) the numbers of the sound rows, and how many others were left out."""
    allowed = max(1, MAX_DAMAGED_SHARE * text.count("\n"))
    values = array("d")
    faults: list[str] = []
    for number, line in enumerate(re.finditer(r"(.*)(\n?)", text), 1):
        if number <= layout.first_row or not any(cells := split_cells(line[1], layout.delimiter)):
            continue
        try:
            values.extend(_row_values(cells, layout))
        except ValueError as error:
            faults.append(f"line {number:,} {error}")
            if not line[2] and len(cells) < layout.width:
                raise InputError(f"{path}: is cut short: {faults[-1]}") from None
            if len(faults) > allowed:
                raise InputError(f"{path}: too many rows cannot be read: {faults[0]}") from None
    if not values:
        raise InputError(f"{path}: no row can be read: {faults[0]}")
    table = np.frombuffer(values).reshape(-1, len(layout.columns))
    if faults:
        message = f"{path}: left out {len(faults):,} of {len(table) + len(faults):,} rows: {faults[0]}"
        warnings.warn(message, stacklevel=2)
    return table, len(faults)


def _row_values(cells: list[str], layout: TextLayout) -> list[float]:
    # Between spaces, any cell may be the missing one. Otherwise it is a blank one, trimmed from the end.
    all_needed = layout.delimiter == " " and not layout.open_ended
    too_few = len(cells) < (layout.width if all_needed else layout.columns[-1] + 1)
    too_many = not layout.open_ended and any(cells[layout.width :])
    if too_few or too_many:
        raise ValueError(f"has {len(cells)} cells in place of {layout.width}")
    values = []
    for column in layout.columns:
        cell = cells[column]
        try:
            values.append(math.nan if cell in MISSING else float(_with_decimal_points(cell, layout)))
        except ValueError:
            raise ValueError(f"has {cell!r:.40} in place of a number") from None
    return values


def _with_decimal_points(text: str, layout: TextLayout) -> str:
    return text if layout.decimal_mark == "." else text.translate(SWAPPED_MARKS)


def _numbers_the_columns(row: np.ndarray) -> bool:
    """Whether a row is pandas' header for columns without names, which is blank over the rows' numbers."""
    numbers = row[1:] if np.isnan(row[0]) else row
    return len(row) > 3 and numbers[0] in (0, 1) and bool((np.diff(numbers) == 1).all())


def _starts_with_ids(table: np.ndarray) -> bool:
    """Whether the first column is whole numbers that keep rising, or stand before three with decimals."""
    first = table[:, 0]
    if len(table) <= 3 or (first % 1).any():
        return False
    columns_with_decimals = (table[:, 1:4] % 1 > 0).any(0).sum()
    return bool((np.diff(first) > 0).all() or (columns_with_decimals == 3 and np.ptp(first) > 0))
