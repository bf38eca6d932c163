"""Choosing the points that cover a scan's surfaces evenly."""

import numpy as np

from densecap3d.structures.scan import FLOOR_QUANTILE


def bounds(xyz: np.ndarray, trim: float = FLOOR_QUANTILE) -> np.ndarray:
    """(2, 3) the low and high corner of the points, without this share of them at each end of an axis."""
    return np.quantile(xyz[:: len(xyz) // 10_000 + 1], [trim, 1 - trim], axis=0)


def usable_rows(xyz: np.ndarray, most: float) -> np.ndarray:
    """The rows that hold a measurement, among `most` random ones if there are more. Always the same ones."""
    if len(xyz) > most:
        rows = np.flatnonzero(np.random.default_rng(0).random(len(xyz), np.float32) < most / len(xyz))
    else:
        rows = np.arange(len(xyz))
    x, y, z = xyz[rows].T
    measured = (x != 0) | (y != 0) | (z != 0)  # sensors write misses as zeros
    return rows[measured & np.isfinite(x) & np.isfinite(y) & np.isfinite(z)]


def near_rows(xyz: np.ndarray) -> np.ndarray:
    """The rows that are no farther from the bulk of the points than that bulk is wide."""
    low, high = bounds(xyz, 0.05)
    reach = (high - low).max()
    x, y, z = ((xyz >= low - reach) & (xyz <= high + reach)).T
    return np.flatnonzero(x & y & z)


def even_rows(xyz: np.ndarray, spacing: float, cell: float) -> np.ndarray:
    """One row per voxel of side `spacing`, leaving out those that are nearly alone in a larger `cell`."""
    rows = voxel_rows(xyz, spacing)
    _, cells, counts = np.unique(_voxels(xyz[rows], cell), return_inverse=True, return_counts=True)
    usual = np.median(counts[cells])
    return rows[counts[cells] >= max(usual / 50, min(usual / 5, 3))]


def voxel_rows(xyz: np.ndarray, side: float) -> np.ndarray:
    """The first row in each occupied voxel, in their order."""
    return np.sort(np.unique(_voxels(xyz, side), return_index=True)[1])


def _voxels(xyz: np.ndarray, side: float) -> np.ndarray:
    """(N,) the number of each point's voxel. The numbers of an axis start again after 2 ** 21."""
    x, y, z = (((axis - axis.min()) / side).astype(np.int64) & (2**21 - 1) for axis in xyz.T)
    return x << 42 | y << 21 | z
