"""Points as small rectangles, so that a scan looks solid whether it is dense or sparse."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

NEIGHBORS = 14
REACH = 0.85  # how far a patch goes towards the next point
FINE = 0.003  # of the scan's diagonal; a patch may hang over an edge by this much
COARSE = 0.012  # the colours of wider patches are blended, or noise looks like tiles
NOISE = 36  # of 255; colours that differ by more are not blended
LIGHT = np.array([0.25, -0.5, 0.83])


class Patches(NamedTuple):
    """N rectangles with the corners center ± u ± v."""

    center: np.ndarray  # (N, 3)
    u: np.ndarray  # (N, 3)
    v: np.ndarray  # (N, 3)
    rgb: np.ndarray  # (N, 3) uint8, shaded


def evenly(xyz: np.ndarray, most: int) -> np.ndarray:
    """The rising rows of at most `most` of N points. They leave fewer holes than a random choice."""
    if len(xyz) <= most:
        return np.arange(len(xyz))
    return np.sort(KDTree(xyz, len(xyz) // most).indices[np.arange(most) * len(xyz) // most])


def make_patches(xyz: np.ndarray, rgb: np.ndarray, normals: np.ndarray | None) -> Patches:
    """Stretch each of N points towards its neighbours on the same surface, and not over that surface's edge.

    `xyz` is in a `View`'s frame. A normal that is missing or zero is estimated.
    """
    if len(xyz) <= NEIGHBORS:
        u, v = (np.tile(0.01 * axis, (len(xyz), 1)) for axis in np.eye(3)[:2])
        return Patches(xyz, u, v, rgb.astype(np.uint8))
    # Points of another colour or direction count as farther away, the more so the sparser the scan is.
    looks = np.hstack([rgb / 100, *([] if normals is None else [normals])])
    places = np.hstack([xyz, min(0.15, 600 / len(xyz)) * looks])
    rows = KDTree(places, 24, balanced_tree=False).query(places, NEIGHBORS + 1, eps=0.5)[1]  # near enough
    offsets = (xyz[rows] - xyz[:, None]).astype(np.float32)
    normals = np.zeros_like(xyz) if normals is None else normals.copy()
    unknown = ~normals.any(1)
    spread = offsets[unknown] - offsets[unknown].mean(1, keepdims=True)
    normals[unknown] = np.linalg.eigh(spread.mT @ spread)[1][..., 0]
    normals = _unit(normals)
    u = _unit(np.cross(np.where(np.abs(normals[:, 2:]) > 0.8, [0, 1, 0], [0, 0, 1]), normals))
    v = np.cross(normals, u)

    distance = np.linalg.norm(offsets, axis=2)
    along = offsets @ np.stack([u, v, -u, -v], 2).astype(np.float32)  # (N, neighbours, 4 directions)
    flat = np.abs(offsets @ normals[..., None]) < 0.3 * distance[..., None]
    steps = np.where(flat & (along > 0.85 * distance[..., None]), along, np.inf).min(1)
    typical = np.minimum(np.sort(steps, axis=1)[:, 1:2], distance[:, 4:5])
    steps = REACH * np.where(steps < 2.2 * typical, steps, 0)  # a longer step would bridge a gap
    steps = steps.clip(max=max(0.01, 500 / len(xyz)))  # or a dense scan's strays would become shards
    half = np.maximum((steps[:, :2] + steps[:, 2:]) / 2, (0.6 * distance[:, 4:5]).clip(max=FINE))
    shift = (steps[:, :2] - steps[:, 2:]) / 2

    coarse = half.max(1) > COARSE
    rgb = rgb.astype(np.float32)
    around = rgb[rows[coarse]]
    alike = np.abs(around - rgb[coarse, None]).max(2, keepdims=True) < NOISE
    rgb[coarse] = (around * alike).sum(1) / alike.sum(1)
    shaded = (20 + 0.92 * rgb) * (0.7 + 0.44 * np.abs(normals @ LIGHT)[:, None])
    center = xyz + shift[:, :1] * u + shift[:, 1:] * v
    return Patches(center, half[:, :1] * u, half[:, 1:] * v, shaded.clip(0, 255).astype(np.uint8))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
