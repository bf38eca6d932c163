"""Normals for points that come without them."""

import numpy as np
from scipy.spatial import KDTree

NEIGHBORS = 12
EYE_HEIGHT = 1.5
EYES = 32
PIXEL = np.radians(3)
"""The resolution of the depth image that decides what an eye sees."""


def fit_planes(xyz: np.ndarray, rows: np.ndarray | slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
    """Unit normals (N, 3) of either sign at these rows, and the neighbours (N, K) that each was fitted to."""
    near = KDTree(xyz, balanced_tree=False).query(xyz[rows], range(1, min(NEIGHBORS, len(xyz)) + 1))[1]
    patches = xyz[near].astype(np.float64)
    patches -= patches.mean(1, keepdims=True)
    return np.linalg.eigh(patches.mT @ patches)[1][..., 0], near


def estimate_normals(xyz: np.ndarray, floor: float) -> np.ndarray:
    """(N, 3) unit normals that face a scanner carried through the room. Lengths are metres and z is up."""
    normals, near = fit_planes(xyz)
    votes = np.zeros(len(xyz))
    for eye in _eyes(xyz, floor):
        rays = eye - xyz
        distance = np.linalg.norm(rays, axis=1) + 1e-9
        facing = np.einsum("ni,ni->n", rays, normals) / distance
        votes += facing * np.where(_visible(rays, distance), 1, 0.01)  # what no eye sees still faces them
    agreement = np.einsum("nki,ni->nk", normals[near], normals) ** 3
    for _ in range(3):  # a surface has one front
        votes = (agreement * votes[near]).mean(1)
    return np.where(votes[:, None] < 0, -normals, normals).astype(np.float32)


def face_the_room(xyz: np.ndarray, normals: np.ndarray, floor: float) -> bool:
    """Whether a file's normals point up from the floor, unlike unoriented ones or an inside-out mesh's."""
    rise = normals[xyz[:, 2] < floor + 0.1, 2]
    return bool((rise < -0.9).sum() <= max(0.3 * (rise > 0.9).sum(), 0.002 * len(xyz)))


def _eyes(xyz: np.ndarray, floor: float) -> np.ndarray:
    """(E, 3) places where someone could have stood: over the floor, and clear of walls and furniture."""
    ground = xyz[xyz[:, 2] < floor + 0.15, :2]
    spots = np.vstack([ground[:: len(ground) // (4 * EYES) + 1], np.median(xyz[:, :2], axis=0)])
    eyes = np.column_stack([spots, np.full(len(spots), floor + EYE_HEIGHT)])
    clearance = KDTree(xyz).query(eyes)[0]
    return eyes[clearance >= min(0.5, clearance.max())][:EYES]


def _visible(rays: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Which of the (N, 3) rays to an eye come from about the nearest surface in their direction."""
    column = ((np.arctan2(rays[:, 1], rays[:, 0]) + np.pi) / PIXEL).astype(np.intp)
    row = (np.arccos(rays[:, 2] / distance) / PIXEL).astype(np.intp)
    pixel = row * (column.max() + 1) + column
    depth = np.full(pixel.max() + 1, np.inf)
    np.minimum.at(depth, pixel, distance)
    return distance < 1.03 * depth[pixel]
