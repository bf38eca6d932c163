"""A room as the triangle mesh that a scanner might have made of it."""

from typing import NamedTuple

import numpy as np

from densecap3d.data.rooms.colors import Palette, patches
from densecap3d.data.rooms.furniture import CUBE, stretch, surface
from densecap3d.data.rooms.room import COLORS, Room

# Farthest point sampling spreads tokens by area. Low, coarse walls and a coarse floor leave most to objects.
WALL_HEIGHT = 0.3
SHELL_COARSENESS = 4.5
SHELL = {"floor": (135, 135, 135), "wall": (185, 170, 140)}
SHELL_NAMES = ("floor", "wall", "wall", "wall", "wall")
POSITION_NOISE = 0.006  # metres
COLOR_NOISE = 7  # of 255, once for each object and once for each vertex
LEAST_VERTICES = 100  # about, of an object in its real colours


class Mesh(NamedTuple):
    """N vertices in the aligned frame. Triangles run anticlockwise, seen from the open air."""

    xyz: np.ndarray  # (N, 3)
    rgb: np.ndarray  # (N, 3) uint8
    faces: np.ndarray  # (F, 3)
    segment: np.ndarray  # (N,) the rectangle of each vertex
    owner: np.ndarray  # (R,) of each rectangle: an index into the room's items followed by SHELL_NAMES


def build_mesh(room: Room, points: int, rng: np.random.Generator, palette: Palette | None = None) -> Mesh:
    """Cover the room with about `points` vertices. Those of each item span exactly its box."""
    center = np.array([item.center for item in room.items])
    size = np.array([item.size for item in room.items])
    surfaces = [
        stretch(surface(item.name, item.facing), center[k], size[k]) for k, item in enumerate(room.items)
    ]
    surfaces += list(_shell(room)[:, None])
    rectangles = np.concatenate(surfaces)
    owner = np.repeat(np.arange(len(surfaces)), [len(part) for part in surfaces])
    lengths = np.linalg.norm(rectangles[:, 1:], axis=2)
    cells = _cells(lengths / np.where(owner < len(center), 1, SHELL_COARSENESS)[:, None], points)
    if palette:
        vertices = np.bincount(owner, (cells + 1).prod(axis=1))
        for small in np.flatnonzero(vertices[: len(center)] < LEAST_VERTICES):
            cells[owner == small] = _cells(lengths[owner == small].clip(1e-3), LEAST_VERTICES)
    segment, uv, faces = _grids(cells)

    corner, u, v = rectangles[segment].transpose(1, 0, 2)
    xyz = corner + uv[:, :1] * u + uv[:, 1:] * v
    # Noise is too small to fold a triangle or to cross a thin part. It spares one corner of each rectangle
    # and stays within the box, so the extents are exact.
    limit = np.vstack([size / 100, np.ones((len(SHELL_NAMES), 3))]).clip(max=POSITION_NOISE)
    spread = np.minimum(limit[owner], (lengths / cells).min(axis=1, keepdims=True) / 12)
    xyz += spread[segment] * uv.any(axis=1, keepdims=True) * rng.standard_normal(xyz.shape).clip(-2.5, 2.5)
    index = owner[segment]
    furniture = np.searchsorted(index, len(center))
    boxes = index[:furniture]
    xyz[:furniture] = xyz[:furniture].clip((center - size / 2)[boxes], (center + size / 2)[boxes])

    if palette:
        mixtures = [palette.objects[item.object_id] for item in room.items]
        for number, name in enumerate(SHELL_NAMES):
            real = palette.shell[name] or [np.array([[1, *SHELL[name]]])]
            mixtures.append(real[number % len(real)])
        rgb = np.concatenate([patches(xyz[index == k], mixture, rng) for k, mixture in enumerate(mixtures)])
    else:
        paint = [COLORS[item.color] for item in room.items] + [SHELL[name] for name in SHELL_NAMES]
        rgb = rng.normal(paint, COLOR_NOISE)[index]
    rgb = rgb + rng.normal(0, COLOR_NOISE, xyz.shape)
    return Mesh(xyz, rgb.clip(0, 255).astype(np.uint8), faces, segment, owner)


def _shell(room: Room) -> np.ndarray:
    """The (5, 3, 3) rectangles of the floor and the walls, facing into the room."""
    inward = np.concatenate([CUBE[:1], CUBE[1:, [0, 2, 1]]])
    inward[0, 0, 2] = 0
    size = np.array([*room.size, WALL_HEIGHT])
    return stretch(inward, np.array([*(room.center - size[:2] / 2), 0]), size)


def _cells(lengths: np.ndarray, points: int) -> np.ndarray:
    """How many cells to cut each of (R, 2) edges into, for about `points` vertices in all."""
    density = np.sqrt(points / lengths.prod(axis=1).sum())
    for _ in range(6):
        cells = np.maximum(1, np.rint(lengths * density)).astype(int)
        density *= np.sqrt(points / (cells + 1).prod(axis=1).sum())
    return cells


def _grids(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For grids of (R, 2) cells: each vertex's grid, its (N, 2) place from 0 to 1, and (F, 3) triangles."""
    counts = (cells + 1).prod(axis=1)
    grid = np.repeat(np.arange(len(cells)), counts)
    rows, columns = cells[grid].T
    row, column = np.divmod(np.arange(len(grid)) - (counts.cumsum() - counts)[grid], columns + 1)
    here = np.flatnonzero((row < rows) & (column < columns))
    below = here + columns[here] + 1
    faces = np.stack([here, below, below + 1, here, below + 1, here + 1], axis=1).reshape(-1, 3)
    return grid, np.stack([row / rows, column / columns], axis=1), faces
