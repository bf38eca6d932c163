"""Rooms made of boxes, in metres with z up."""

import numpy as np
from trimesh.creation import box
from trimesh.sample import sample_surface
from trimesh.transformations import rotation_matrix
from trimesh.util import concatenate

from densecap3d.structures.scan import Scan

FAR = np.array([500_000, 5_400_000, 300])
CHAIRS = [(x, y) for x in (-1.5, -0.7) for y in (-0.8, 0.8)]
CENTERS = np.array([(-1.1, 0, 0.375), *((x, y, 0.45) for x, y in CHAIRS), (1.3, 0.6, 0.27), (1.8, -1.7, 0.5)])
"""Of a table, four chairs, a bed and a cabinet."""


def on_legs(x, y, width, depth, height):
    top = box(bounds=[(x - width, y - depth, height - 0.04), (x + width, y + depth, height)])
    feet = [(x + a * (width - 0.03), y + b * (depth - 0.03)) for a in (-1, 1) for b in (-1, 1)]
    return [top, *(box(bounds=[(a - 0.02, b - 0.02, 0), (a + 0.02, b + 0.02, height)]) for a, b in feet)]


def furnished_room(seed=0, height=2.4, width=5.0, points=20_000):
    """A floor and walls around the origin and the furniture of `CENTERS`, the bed at an angle."""
    walls = box(bounds=[(-width / 2, -0.4 * width, 0), (width / 2, 0.4 * width, height)])
    walls.invert()
    bed = box((1.4, 2, 0.54)).apply_transform(rotation_matrix(0.3, (0, 0, 1))).apply_translation(CENTERS[5])
    parts = [walls, bed, box((1, 0.5, 1)).apply_translation(CENTERS[6]), *on_legs(-1.1, 0, 0.7, 0.45, 0.75)]
    for x, y in CHAIRS:
        back = box((0.46, 0.05, 0.45)).apply_translation((x, y + 0.21 * np.sign(y), 0.675))
        parts += [back, *on_legs(x, y, 0.23, 0.23, 0.45)]
    mesh = concatenate(parts)
    xyz, faces = sample_surface(mesh, points, seed=seed)
    seen = mesh.face_normals[faces, 2] > -0.5
    xyz += np.random.default_rng(seed).normal(0, 0.003, xyz.shape)
    return Scan("room", xyz[seen])


def flat(side):
    """The points of `side` x `side` such rooms, wall to wall, and the (K, 3) centres of their furniture."""
    shifts = np.array([(5.1 * x, 4.1 * y, 0) for x in range(side) for y in range(side)])[:, None]
    return (furnished_room().xyz + shifts).reshape(-1, 3), (CENTERS + shifts).reshape(-1, 3)


def house(storeys, height, slab):
    """The points of such rooms with ceilings, one above the other, and the centres of their furniture."""
    ceiling = np.random.default_rng(0).uniform((-2.5, -2, height), (2.5, 2, height), (8000, 3))
    room = np.vstack([furnished_room(height=height, points=40_000).xyz, ceiling])
    shifts = np.array([(0, 0, (height + slab) * storey) for storey in range(storeys)])[:, None]
    return (room + shifts).reshape(-1, 3), (CENTERS + shifts).reshape(-1, 3)
