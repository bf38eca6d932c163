"""Points that are stored a row each: as NumPy arrays or bare floats."""

from pathlib import Path

import numpy as np

from densecap3d.formats.columns import Points, from_names, from_values, to_rgb
from densecap3d.formats.limits import MAX_SCAN_POINTS, check_count
from densecap3d.structures.errors import InputError

POINTCEPT = "coord.npy"
"""The file that makes a folder one of Pointcept's scans."""


def read_npy(path: Path) -> Points:
    """Rows of numbers, a structured array, or Pointcept's `coord.npy` with the arrays beside it."""
    table = _open_array(path)
    if table.dtype.names:
        return from_names(path, {name.lower(): table[name].ravel() for name in table.dtype.names})
    points = from_values(path, table)
    if path.name != POINTCEPT:
        return points
    colors = _array_beside(path, "color.npy", points.xyz.shape)
    normals = _array_beside(path, "normal.npy", points.xyz.shape)
    return points._replace(
        rgb=points.rgb if colors is None else to_rgb(colors),
        normals=points.normals if normals is None else normals,
    )


def _array_beside(path: Path, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
    file = path.with_name(name)
    if not file.exists():
        return None
    values = _open_array(file)
    if values.shape != shape:
        raise InputError(f"{file}: has shape {values.shape}, and {POINTCEPT} {shape}")
    return np.array(values)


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
