"""From a file's own frame to that of ScanNet's aligned scans, and back.

There, lengths are metres, z is up, walls follow the axes, and the middle of the floor is the origin.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from densecap3d.geometry.normals import fit_planes
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import FLOOR_QUANTILE, Scan

UPRIGHT = {
    "z": ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
    "y": ((1, 0, 0), (0, 0, -1), (0, 1, 0)),
    "x": ((0, 1, 0), (0, 0, 1), (1, 0, 0)),
    "-z": ((1, 0, 0), (0, -1, 0), (0, 0, -1)),
    "-y": ((1, 0, 0), (0, 0, 1), (0, -1, 0)),
    "-x": ((0, 1, 0), (0, 0, -1), (-1, 0, 0)),
}
"""For each up axis, a rotation that takes it to z."""

MIN_POINTS = 100
MAX_HEIGHT = 5.0
"""Metres. A taller scan is more likely in feet, unless its scale is stated."""
LEVEL = 0.95
"""A surface lies across an axis if its normal has at least this much along it."""
POOL = 500_000
"""How many points of a larger cloud are looked at."""
SPACING = 0.02
"""Metres between the points that are kept, about as in ScanNet's meshes."""


@dataclass(frozen=True, eq=False)
class Frame:
    """Where the model's frame lies in a file's."""

    up: str = "z"
    scale: float = 1.0  # metres per unit of the file
    yaw: float = 0.0  # radians from the file's axes to the walls, right-handed about up
    origin: np.ndarray = field(default_factory=lambda: np.zeros(3))  # in the file's frame and units

    @cached_property
    def axes(self) -> np.ndarray:
        """(3, 3) the model's x, y and z as rows of unit vectors in the file's frame."""
        cos, sin = math.cos(self.yaw), math.sin(self.yaw)
        return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]) @ UPRIGHT[self.up]

    def to_model(self, xyz: ArrayLike) -> np.ndarray:
        """(..., 3) positions of the file in the model's frame, in float64."""
        return (np.asarray(xyz, np.float64) - self.origin) @ self.axes.T * self.scale

    def to_file(self, xyz: ArrayLike) -> np.ndarray:
        """(..., 3) positions of the model in the file's frame, in float64."""
        return np.asarray(xyz, np.float64) @ self.axes / self.scale + self.origin

    def size_to_file(self, size: ArrayLike) -> np.ndarray:
        """(..., 3) box sizes along the file's axes and in its units, before the turn by `yaw`."""
        return np.asarray(size, np.float64) @ np.abs(UPRIGHT[self.up]) / self.scale


def find_frame(scan: Scan, up: str | None = None, scale: float | None = None) -> tuple[Frame, np.ndarray]:
    """The room's frame, and the rows of `scan` that cover the room evenly, without stray points."""
    if up is not None and up not in UPRIGHT:
        raise InputError(f"up must be one of {', '.join(UPRIGHT)}, not {up!r}")
    if scale is not None and not 0 < scale < math.inf:
        raise InputError(f"scale must be a positive number of metres per unit, not {scale}")
    rows = np.random.default_rng(0).choice(len(scan.xyz), min(len(scan.xyz), POOL), replace=False)
    rows = rows[np.isfinite(scan.xyz[rows]).all(1) & scan.xyz[rows].any(1)]  # sensors write misses as zeros
    if len(rows) < MIN_POINTS:
        raise InputError(f"{scan.name}: has {len(rows)} points, and a room needs at least {MIN_POINTS}")
    xyz = scan.xyz[rows].astype(np.float64)
    if up is None and scan.up is not None:
        up = max(UPRIGHT, key=lambda name: scan.up @ Frame(name).axes[2])
    rough = Frame(up or "z", scale or 1.0, 0.0, np.median(xyz, axis=0))
    xyz = rough.to_model(xyz)
    _check_width(scan.name, xyz, stated=scale is not None)
    kept = _room_rows(xyz)
    rows, xyz = rows[kept], xyz[kept]
    xyz = xyz[:10_000]
    normals = fit_planes(xyz)[0]
    if up is None:
        _check_up(scan.name, xyz, normals)
    if scale is None:
        _check_height(scan.name, xyz, normals)

    turned = Frame(rough.up, rough.scale, _wall_angle(normals), rough.origin)
    low, high = np.quantile(turned.to_model(scan.xyz[rows]), [FLOOR_QUANTILE, 1 - FLOOR_QUANTILE], axis=0)
    origin = turned.to_file([*(low + high)[:2] / 2, low[2]])
    return Frame(turned.up, turned.scale, turned.yaw, origin), rows


def _extent(xyz: np.ndarray, trim: float = 0.02) -> np.ndarray:
    return np.ptp(np.quantile(xyz, [trim, 1 - trim], axis=0), axis=0)


def _check_width(name: str, xyz: np.ndarray, *, stated: bool) -> None:
    least, most = (0.2, 200) if stated else (0.7, 50)
    if not least <= (width := _extent(xyz, 0.05).max()) <= most:
        raise _not_metres(name, f"{width:,.4g} m across")


def _check_height(name: str, xyz: np.ndarray, normals: np.ndarray) -> None:
    """Refuse to assume metres in a room that is too high, or whose seats and tables are."""
    height = _extent(xyz)[2]
    if height > MAX_HEIGHT:
        raise _not_metres(name, f"{height:.3g} m high")
    level = xyz[np.abs(normals[:, 2]) > LEVEL, 2] - np.quantile(xyz[:, 2], FLOOR_QUANTILE)
    low, high = ((level > 0.2) & (level < 1.2)).sum(), ((level > 1.2) & (level < height - 0.4)).sum()
    if height > 3 and high > max(3 * low, 0.01 * len(xyz)):
        raise _not_metres(name, f"{height:.3g} m high, with most furniture over 1.2 m")


def _not_metres(name: str, size: str) -> InputError:
    return InputError(
        f"{name}: the scan would be about {size}, which makes no sense for a room. Give the metres per unit "
        "with --scale: 0.001 for millimetres, 0.01 for centimetres, 0.3048 for feet, 1 for metres"
    )


def _check_up(name: str, xyz: np.ndarray, normals: np.ndarray) -> None:
    """Refuse to assume that z is up in a room that seems to lie on its side, or upside down."""
    extent, level = _extent(xyz), (np.abs(normals) > 0.97).mean(0)
    for index, axis in ((1, "y"), (0, "x")):
        room_high = extent[index] < 3.5 < extent[2] and extent[2] > 1.3 * extent[index]
        if level[index] > 0.1 and (room_high or level[2] < 0.04):
            raise _not_upright(name, axis)
    if likelier := _likelier_up(xyz, normals):
        raise _not_upright(name, likelier)


def _likelier_up(xyz: np.ndarray, normals: np.ndarray) -> str | None:
    """An axis with a floor at its low end, on which the room's contents rest lower than they do along z."""
    low, high = np.quantile(xyz, [FLOOR_QUANTILE, 1 - FLOOR_QUANTILE], axis=0)
    at_ends = np.stack([xyz < low + 0.15, xyz > high - 0.15])
    contents = xyz[~at_ends.any((0, 2))]
    if len(contents) < 0.03 * len(xyz):
        return None
    rest = (np.median(contents, axis=0) - low) / (high - low)
    rests = np.stack([rest, 1 - rest])  # by end and axis, as is `flat`
    flat = (at_ends & (np.abs(normals) > LEVEL)).mean(1)
    closed = flat.min(0) > flat.max(0) / 3  # a scan with a ceiling has its walls too
    # Furniture is turned about the up axis, and seldom about another.
    turned = ((np.abs(normals) < 0.15) & (np.abs(normals) < LEVEL).all(1, keepdims=True)).mean(0)
    possible = (high - low < 3.5) & (closed <= closed[2]) & (1.3 * turned + 0.01 > turned[2])
    for axis, end, index in (("y", 0, 1), ("-y", 1, 1), ("-z", 1, 2)):
        if possible[index] and flat[end, index] > 0.02 and rests[end, index] < min(rest[2] - 0.02, 0.48):
            return axis
    return None


def _not_upright(name: str, axis: str) -> InputError:
    other = axis[1:] if axis.startswith("-") else f"-{axis}"
    choices = ", ".join(dict.fromkeys(f"--up {choice}" for choice in (axis, other, "z")))
    return InputError(f"{name}: the floor does not seem to be at low z. Say which axis points up: {choices}")


def _room_rows(xyz: np.ndarray) -> np.ndarray:
    """One row per voxel, in their order, leaving out what is far from the room or alone in the air."""
    low, high = np.quantile(xyz, [0.05, 0.95], axis=0)
    reach = max((high - low).max(), 3.0)
    rows = np.flatnonzero(((xyz > low - reach) & (xyz < high + reach)).all(1))
    rows = rows[np.sort(np.unique(_voxels(xyz[rows], SPACING), return_index=True)[1])]
    _, cell, counts = np.unique(_voxels(xyz[rows], 0.5), return_inverse=True, return_counts=True)
    usual = np.median(counts[cell])
    return rows[counts[cell] >= max(usual / 50, min(usual / 5, 3))]


def _voxels(xyz: np.ndarray, side: float) -> np.ndarray:
    cells = ((xyz - xyz.min(0)) / side).astype(np.int64)
    return np.ravel_multi_index(tuple(cells.T), cells.max(0) + 1)


def _wall_angle(normals: np.ndarray) -> float:
    """The commonest heading of upright surfaces, up to quarter turns: from -45 to 45 degrees, in radians."""
    upright = normals[np.abs(normals[:, 2]) < 0.3]
    headings = np.exp(4j * np.arctan2(upright[:, 1], upright[:, 0]))
    mode = headings.sum()
    for _ in range(10):  # mean shift, so that furniture at an angle has no pull
        mode = headings @ np.exp(4 * np.cos(np.angle(headings) - np.angle(mode)))
    return float(np.angle(mode)) / 4
