"""What the columns of a table of points mean: by their names or, where they have none, by their values."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from densecap3d.structures.errors import InputError

MAX_UNNAMED_COLUMNS = 16
SPLAT_DC = 0.28209479177387814
"""The spherical harmonic of degree 0, with which a Gaussian splat stores its colour."""

POSITION = "x y z"
COLORS = ("red green blue", "r g b", "rf gf bf", "diffuse_red diffuse_green diffuse_blue")
HARMONICS = "f_dc_0 f_dc_1 f_dc_2"
NORMALS = ("nx ny nz", "normal_x normal_y normal_z")
NUMBER_NAMES = frozenset(" ".join([POSITION, *COLORS, HARMONICS, *NORMALS]).split())
"""The names of the columns that are read as one number each."""


class Points(NamedTuple):
    """What a file holds, before any cleaning."""

    xyz: np.ndarray  # (N, 3)
    rgb: np.ndarray | None = None  # (N, 3) uint8
    normals: np.ndarray | None = None  # (N, 3)
    up: np.ndarray | None = None
    textured: bool = False  # whether some of the colours are a texture's


def from_names(path: Path, columns: Mapping[str, np.ndarray]) -> Points:
    """Points from (N,) columns with the lower-case names that PLY, PCL and CloudCompare use."""
    if (xyz := stack(columns, POSITION)) is None:
        raise InputError(f"{path}: has no x, y and z fields")
    return Points(xyz, named_colors(columns), stack(columns, *NORMALS))


def named_colors(columns: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """(N, 3) uint8, if some of the columns are colours."""
    colors = stack(columns, *COLORS)
    if colors is not None:
        return to_rgb(colors)
    if (packed := stack(columns, "rgb", "rgba")) is not None and packed.itemsize == 4:
        return to_rgb(packed.view(np.uint8)[:, 2::-1])
    if (harmonics := stack(columns, HARMONICS)) is not None:
        return to_rgb((0.5 + SPLAT_DC * harmonics).clip(0, 1))
    return None


def stack(columns: Mapping[str, np.ndarray], *choices: str) -> np.ndarray | None:
    """The first choice of names, such as "x y z", that are all columns of numbers, side by side."""
    for names in map(str.split, choices):
        found = [columns.get(name) for name in names]
        if all(isinstance(column, np.ndarray) and column.dtype.kind in "fiu" for column in found):
            return np.column_stack([columns[name] for name in names])
    return None


def from_values(path: Path, table: np.ndarray) -> Points:
    """Points from (N, C) rows of xyz and then, in any order, a colour, a unit normal and other values."""
    if table.dtype.kind not in "fiu" or table.ndim != 2 or not 3 <= table.shape[1] <= MAX_UNNAMED_COLUMNS:
        raise InputError(
            f"{path}: expected a row of numbers per point, with xyz and then colour, normal or both, "
            f"not {table.dtype} of shape {table.shape}"
        )
    sample = np.nan_to_num(table[:: 1 + len(table) // 10_000].astype(np.float32))
    rest, rgb, normals = list(range(3, table.shape[1])), None, None
    if misfits := {start: _misfit(sample[:, start : start + 3]) for start in rest[:-2]}:
        start = min(misfits, key=misfits.__getitem__)
        if misfits[start] < 0.01:
            normals = np.array(table[:, start : start + 3], np.float32)
            del rest[start - 3 : start]
    if len(rest) > 3:
        # An intensity may stand before the colour, or a label after it. Channels follow each other closely.
        before, _, after = np.abs(np.diff(sample[:, rest[:4]])).mean(0)
        rest = rest[1:] if before > 2 * after else rest
    if len(rest) >= 3:
        if (sample[:, rest[:3]] < 0).any() and not _signed_colors(sample[:, rest[:3]]):
            raise InputError(f"{path}: columns {rest[0]} to {rest[2]} are neither colours nor normals")
        rgb = to_rgb(table[:, rest[:3]])
    return Points(np.array(table[:, :3], np.float64), rgb, normals)


def _misfit(vectors: np.ndarray) -> float:
    """How far nine in ten of these vectors are from unit length, at most. Zero vectors are missing ones."""
    lengths = np.linalg.norm(vectors, axis=1)
    return float(np.quantile(np.abs(lengths[lengths > 0] - 1), 0.9)) if lengths.any() else np.inf


def _signed_colors(values: np.ndarray) -> bool:
    """Whether these are 8-bit colours that were mapped to run from -1 to 1."""
    levels = (values + 1) * 127.5
    return bool(np.abs(values).max() <= 1 and (np.abs(levels - np.rint(levels)) < 0.1).mean() > 0.9)


def to_rgb(colors: np.ndarray) -> np.ndarray:
    """(N, 3) uint8 from (N, 3) colours that run to 1, to 255 or to 65,535, or from -1 to 1."""
    if colors.dtype == np.uint8:
        return np.ascontiguousarray(colors)
    values = np.nan_to_num(colors.astype(np.float32, order="C"), copy=False, posinf=0, neginf=0)
    if values.min(initial=0) < 0 and _signed_colors(values):
        values[:] = (values + 1) / 2
    top = values.max(initial=0)
    values *= 255 if top < 2 else 1 if top <= 256 else 1 / 257
    return np.rint(values).clip(0, 255).astype(np.uint8)
