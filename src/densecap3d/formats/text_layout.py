"""Where a table of points, saved as text, keeps its numbers."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import mode

from densecap3d.formats.columns import NUMBER_NAMES
from densecap3d.structures.errors import InputError

HEAD_CHARACTERS, SAMPLE_LINES = 2**16, 200
"""How much of a file's start is looked at, and how many of the last lines there show the layout."""
DELIMITERS = (";", ",", " ", "\t")
"""The space stands for any run of spaces and tabs."""


@dataclass(frozen=True)
class TextLayout:
    """How a table's rows are split, and which of their cells are read."""

    delimiter: str
    decimal_mark: str  # a cell with the other one, which may part thousands, is no number
    first_row: int  # how many lines stand above it
    width: int  # how many columns there are
    open_ended: bool  # whether the last column may take any number of cells
    columns: list[int]  # those that are read
    names: list[str] | None = None  # of those that are read, if a header gives them


def find_layout(path: Path, text: str) -> TextLayout:
    """The layout that most rows near the start of the text have."""
    lines = text[:HEAD_CHARACTERS].split("\n")
    sample = [line for line in lines if line.strip()][-SAMPLE_LINES:]
    delimiter = max(DELIMITERS, key=lambda delimiter: _fit(sample, delimiter))
    cells_of_lines = [split_cells(line, delimiter) for line in lines]
    rows = {number: cells for number, cells in enumerate(cells_of_lines) if _count_numbers(cells) >= 3}
    if not rows:
        raise InputError(f"{path}: found no rows of numbers, such as x y z or x y z r g b")

    last_rows = list(rows.values())[-SAMPLE_LINES:]
    width = mode(len(cells) for cells in reversed(last_rows))
    columns = list(zip(*(cells for cells in last_rows if len(cells) == width), strict=True))
    is_text = [_mostly(_is_word(cell) for cell in column) for column in columns]
    is_blank = [_mostly(not cell for cell in column) for column in columns]
    numeric = [index for index in range(width) if not is_text[index] and not is_blank[index]]
    numbers = "".join(cell for index in numeric for cell in columns[index])
    decimal_mark = max(".,", key=numbers.count)

    def is_title(cells: list[str]) -> bool:
        """A title, such as "Origin 0 0 0", has words where the rows have numbers."""
        return any(_is_word(cells[index]) for index in numeric if index < len(cells))

    first_row = next((number for number, cells in rows.items() if not is_title(cells)), min(rows))
    for number, line in enumerate(lines[:first_row]):
        names = _names(line)
        if not {"x", "y", "z"} <= set(names):
            continue
        # The last column may hold words, as in "office chair", or COLMAP's list of images.
        last = len(names) - 1
        open_ended = last < width and (is_text[last] or names[last].startswith("track"))
        if len(names) > width or not (open_ended or all(is_blank[len(names) :])):
            raise InputError(f"{path}: {width} numbers a row, under {len(names)} names")
        read = [index for index, name in enumerate(names) if name in NUMBER_NAMES]
        first_row = min(row for row in rows if row > number)
        names_read = [names[index] for index in read]
        return TextLayout(delimiter, decimal_mark, first_row, len(names), open_ended, read, names_read)
    if len(numeric) < 3:
        raise InputError(f"{path}: has no three columns of numbers")
    return TextLayout(delimiter, decimal_mark, first_row, width, is_text[-1], numeric)


def split_cells(line: str, delimiter: str) -> list[str]:
    """A line's cells, without their quotes. A comment has none."""
    if line.lstrip().startswith("#"):
        return []
    if delimiter == " ":
        line = " ".join(line.rstrip("; \t").split())
    if '"' in line:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    else:
        cells = line.split(delimiter)
    return [cell.strip() for cell in cells]


def _is_number(cell: str) -> bool:
    """Whether a cell holds a number, with either decimal mark."""
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _fit(lines: list[str], delimiter: str) -> tuple[int, int]:
    """How many numbers a delimiter finds, and how many lines it gives the commonest width."""
    rows = [split_cells(line, delimiter) for line in lines]
    return sum(map(_count_numbers, rows)), max(Counter(map(len, rows)).values(), default=0)


def _count_numbers(cells: list[str]) -> int:
    return sum(map(_is_number, cells))


def _is_word(cell: str) -> bool:
    """Whether a cell is text. One such as "1,234.5" or "2m" is not: it is a number that cannot be read."""
    return re.match(r"[^\W\d]|#", cell) is not None and not _is_number(cell)


def _mostly(flags: Iterable[bool]) -> bool:
    votes = Counter(flags)
    return votes[True] > votes[False]


def _names(line: str) -> list[str]:
    """The names in a header, without units such as (m). The first may be blank, over the rows' numbers."""
    line = re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", line.lower()).lstrip("#/ ").rstrip(",;\t ")
    cells = re.split(r"[,;\t]", line) if re.search(r"[,;\t]", line) else line.split()
    return [re.sub(r"\W", "", cell) for cell in cells]
