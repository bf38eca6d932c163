"""The shapes of furniture, as rectangles that fill the unit cube."""

from functools import cache

import numpy as np

Part = tuple[float, float, float, float, float, float]
"""A cuboid from x0 to x1, y0 to y1 and z0 to z1. The back of a shape is at y = 0 and its front at y = 1."""


def _legs(width: float, height: float) -> list[Part]:
    return [(x, x + width, y, y + width, 0, height) for x in (0, 1 - width) for y in (0, 1 - width)]


def _sides(width: float, bottom: float, top: float, back: float) -> list[Part]:
    return [(x, x + width, back, 1, bottom, top) for x in (0, 1 - width)]


def _basin(bottom: float) -> list[Part]:
    ends: list[Part] = [(0.08, 0.92, y, y + 0.14, bottom, 1) for y in (0, 0.86)]
    return [(0.08, 0.92, 0.14, 0.86, bottom, bottom + 0.2), *_sides(0.08, bottom, 1, 0), *ends]


def _pleats(count: int) -> list[Part]:
    return [(k / count, (k + 1) / count, k % 2 / 2, k % 2 / 2 + 0.5, 0, 1) for k in range(count)]


BLOCK: list[Part] = [(0, 1, 0, 1, 0, 1)]
SHAPES: dict[str, list[Part]] = {
    "bathtub": _basin(0),
    "bed": [(0, 1, 0.06, 1, 0, 0.5), (0, 1, 0, 0.06, 0, 1), (0.15, 0.85, 0.06, 0.26, 0.5, 0.65)],
    "bookshelf": [
        (0, 1, 0, 0.1, 0, 1),
        *_sides(0.05, 0, 1, 0.1),
        *[(0.05, 0.95, 0.1, 1, z, z + 0.04) for z in (0, 0.32, 0.64, 0.96)],
    ],
    "cabinet": [(0.05, 0.95, 0, 0.88, 0, 0.92), (0, 1, 0, 1, 0.92, 1), (0.42, 0.58, 0.88, 1, 0.5, 0.7)],
    "chair": [(0, 1, 0, 1, 0.38, 0.5), (0, 1, 0, 0.16, 0.5, 1), *_legs(0.14, 0.38)],
    "counter": [(0, 1, 0, 0.85, 0, 0.8), (0, 1, 0, 1, 0.8, 1)],
    "curtain": _pleats(6),
    "desk": [(0, 1, 0, 1, 0.9, 1), (0, 0.3, 0, 1, 0, 0.9), (0.94, 1, 0, 1, 0, 0.9)],
    "door": [(0.1, 0.9, 0, 0.7, 0, 0.94), *_sides(0.1, 0, 0.94, 0), (0, 1, 0, 1, 0.94, 1)],
    "picture": BLOCK,
    "refrigerator": [(0, 1, 0, 0.85, 0, 1), (0, 1, 0.85, 1, 0.05, 0.6), (0, 1, 0.85, 1, 0.66, 1)],
    "shower curtain": _pleats(3),
    "sink": [*_basin(0.4), (0.35, 0.65, 0.2, 0.6, 0, 0.4)],
    "sofa": [(0.13, 0.87, 0.28, 1, 0, 0.45), (0, 1, 0, 0.28, 0, 1), *_sides(0.13, 0, 0.72, 0.28)],
    "table": [(0, 1, 0, 1, 0.88, 1), *_legs(0.09, 0.88)],
    "toilet": [(0, 1, 0, 0.3, 0, 1), (0.25, 0.75, 0.3, 0.8, 0, 0.3), (0.1, 0.9, 0.3, 1, 0.3, 0.55)],
    "window": [(0, 1, 0, 0.3, 0.08, 1), (0, 1, 0, 1, 0, 0.08), (0.46, 0.54, 0.3, 0.7, 0.08, 1)],
}
"""Every other name is a plain `BLOCK`."""

# The top and the four sides of the unit cube, each as a corner and two edges whose cross product points out.
# Like a scanner, we never see an underside.
CUBE = np.array(
    [
        [(0, 0, 1), (1, 0, 0), (0, 1, 0)],
        [(0, 0, 0), (1, 0, 0), (0, 0, 1)],
        [(1, 0, 0), (0, 1, 0), (0, 0, 1)],
        [(1, 1, 0), (-1, 0, 0), (0, 0, 1)],
        [(0, 1, 0), (0, -1, 0), (0, 0, 1)],
    ],
    dtype=float,
)
QUARTER_TURN = np.array([(0, -1, 0), (1, 0, 0), (0, 0, 1)])


def stretch(rectangles: np.ndarray, origin: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Scale (R, 3, 3) rectangles by `size`, then move them by `origin`."""
    stretched = rectangles * size
    stretched[:, 0] += origin
    return stretched


@cache
def surface(name: str, facing: int) -> np.ndarray:
    """The (R, 3, 3) visible rectangles of a shape, in the unit cube centred on the origin."""
    parts = np.array(SHAPES.get(name, BLOCK), dtype=float)
    low, high = parts[:, ::2] - 0.5, parts[:, 1::2] - 0.5
    faces = np.concatenate([stretch(CUBE, start, end - start) for start, end in zip(low, high, strict=True)])
    corner, u, v = faces.transpose(1, 0, 2)
    lifted = corner + 1e-3 * np.sign(np.cross(u, v))
    ends = np.stack([lifted, lifted + u + v])[:, :, None]  # (2, R, 1, 3)
    buried = ((ends > low - 1e-6) & (ends < high + 1e-6)).all(axis=(0, 3)).any(axis=1)
    return faces[~buried] @ np.linalg.matrix_power(QUARTER_TURN, facing).T
