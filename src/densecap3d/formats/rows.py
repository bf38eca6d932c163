"""Points that are stored a row each: as text, NumPy arrays or bare floats."""

import io
import re
from pathlib import Path

import numpy as np

from densecap3d.formats.columns import Points, from_names, from_values, to_rgb
from densecap3d.formats.limits import MAX_SCAN_POINTS, check_count
from densecap3d.structures.errors import InputError

POINTCEPT = "coord.npy"
"""The file that makes a folder one of Pointcept's scans."""

FIRST_ROW = re.compile(
    r'(?im)^[ \t,;"]*+(?:[-+]?(?:\.?\d[\d.]*+(?:e[-+]?\d+)?|nan|inf)(?:[ \t,;"]++|$)){3,}$'
)
COUNT_LINE = re.compile(r"\n[ \t]*(\d+)[ \t]*(?=\n)")
"""How many points follow. A PTS file has such a line for each position of the scanner."""


def read_text_table(path: Path) -> Points:
    """Numbers between spaces, tabs, commas or semicolons, under any lines of text. One may name them."""
    text = "\n" + path.read_text(encoding="utf-8-sig", errors="replace")
    if counts := [int(count) for count in COUNT_LINE.findall(text)]:
        text = COUNT_LINE.sub("\n", text)
    if not (first := FIRST_ROW.search(text, 0, 2**16)):
        raise InputError(f"{path}: found no rows of numbers alone, such as x y z or x y z r g b")
    check_count(path, text.count("\n", first.end()), MAX_SCAN_POINTS, "points")
    table = _numbers(text[first.start() :].encode(), first[0])
    if counts and sum(counts) != len(table):
        raise ValueError(f"{len(table):,} of {sum(counts):,} points")
    for line in text[: first.start()].lower().splitlines():
        if {"x", "y", "z"} <= set(names := _names(line)):
            if len(names) != table.shape[1]:
                raise InputError(f"{path}: {table.shape[1]} numbers a row, under {len(names)} names")
            return from_names(path, dict(zip(names, table.T, strict=True)))
    if path.suffix.lower() == ".pts" and table.shape[1] in (7, 10):
        table = np.delete(table, 3, axis=1)  # the intensity
    # pandas numbers the columns and the rows.
    table = table[1:] if _counts_up(table[0]) else table
    return from_values(path, table[:, 1:] if _counts_up(table[:, 0]) else table)


def _numbers(rows: bytes, first: str) -> np.ndarray:
    """(N, C) the numbers. A comma is a decimal one inside quotes, or if something else parts the numbers."""
    if b'"' in rows:
        rows = re.sub(rb'"([-+]?\d+),(\d[^",]*)"', rb"\1.\2", rows)
    comma = b"." if re.search(r'\d"?(;|[ \t]+"?[-+\d])', first) else b" "
    return np.loadtxt(io.BytesIO(rows.translate(bytes.maketrans(b',;"', comma + b"  "))), ndmin=2)


def _names(line: str) -> list[str]:
    """The names in a header, without units such as (m). The first may be blank, over the rows' numbers."""
    line = re.sub(r" *(\(.*?\)|\[.*?\])", "", line).lstrip("#/ ").rstrip(",;\t ")
    return [re.sub(r"\W", "", cell) for cell in re.split(r"[,;\t]" if set(line) & {*",;\t"} else " +", line)]


def _counts_up(values: np.ndarray) -> bool:
    return len(values) > 3 and values[0] in (0, 1) and (np.diff(values) == 1).all()


def read_npy(path: Path) -> Points:
    """Rows of numbers, a structured array, or Pointcept's `coord.npy` with the arrays beside it."""
    table = _open_array(path)
    if table.dtype.names:
        return from_names(path, {name.lower(): table[name].ravel() for name in table.dtype.names})
    points = from_values(path, table)
    for field, name, convert in (("rgb", "color.npy", to_rgb), ("normals", "normal.npy", np.array)):
        if path.name == POINTCEPT and (file := path.with_name(name)).exists():
            if (values := _open_array(file)).shape != points.xyz.shape:
                raise InputError(f"{file}: has shape {values.shape}, and {POINTCEPT} {points.xyz.shape}")
            points = points._replace(**{field: convert(values)})
    return points


def _open_array(path: Path) -> np.ndarray:
    table = np.lib.format.open_memmap(path, mode="r")  # reads the header alone, and never a pickle
    check_count(path, table.size if table.dtype.names else len(table), MAX_SCAN_POINTS, "points")
    return table


def read_bin(path: Path) -> Points:
    """mmdetection3d's indoor scans: six float32 a point, with no header."""
    count, rest = divmod(path.stat().st_size, 24)
    check_count(path, count, MAX_SCAN_POINTS, "points")
    table = np.fromfile(path, "<f4", 6 * count).reshape(-1, 6)
    colors = table[:, 3:]
    # Rows of another width would put coordinates where the colours belong.
    if rest or not ((np.abs(colors) <= 1).all() or (colors == np.rint(colors).clip(0, 255)).all()):
        raise InputError(f"{path}: not float32 rows of x, y, z, r, g, b; save other columns as an .npy table")
    return from_values(path, table)
