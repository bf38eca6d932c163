"""Random crops and rigid motions of a scene."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from densecap3d.ops.jit import kernel
from densecap3d.structures.errors import InputError

CROP_ATTEMPTS = 100
CROP_MIN_ASPECT = 0.8
CROP_MIN_SHARE = 0.75
"""A crop holds at least this share of the points that the network takes."""

QUARTER_TURN = np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]])


@dataclass(frozen=True)
class Augmentation:
    """The random changes made to a training scene, in this order.

    Args:
        crop: Keep a random cuboid of half to all of the scene's extent along each axis.
        mirror: Negate x and y, each half of the time. This makes "left of" false in a caption.
        quarter_turns: Turn by 0, 90, 180 or 270 degrees about z.
        tilt: The largest rotation about x and about y, in degrees.
        yaw: The largest rotation about z, in degrees.
        shift: The largest translation along each axis, in metres.
    """

    crop: bool = False
    mirror: bool = False
    quarter_turns: bool = False
    yaw: float = 0
    tilt: float = 0
    shift: float = 0

    def __post_init__(self) -> None:
        if not (0 <= self.yaw <= 180 and 0 <= self.tilt <= 180 and 0 <= self.shift < np.inf):
            raise InputError(f"{self}: yaw and tilt must be 0 to 180 degrees, and shift 0 or more metres")


@dataclass(frozen=True)
class Motion:
    """One draw of an augmentation's rigid part: p' = matrix @ p + shift."""

    turn: np.ndarray  # (3, 3) the mirrorings and quarter turns alone
    matrix: np.ndarray  # (3, 3)
    shift: np.ndarray  # (3,)
    stretch: np.ndarray  # (3, 3) size' = stretch @ size; as in SpaCap3D, a tilt does not enlarge boxes

    @classmethod
    def draw(cls, augmentation: Augmentation, rng: np.random.Generator) -> Self:
        """A random motion within the augmentation's ranges."""
        signs = 1 - 2 * augmentation.mirror * rng.integers(2, size=2)
        quarters = augmentation.quarter_turns * rng.integers(4)
        turn = np.linalg.matrix_power(QUARTER_TURN, quarters) * (*signs, 1)
        angles = rng.uniform(-1, 1, 3) * (augmentation.tilt, augmentation.tilt, augmentation.yaw)
        about_x, about_y, about_z = map(_rotation, range(3), np.radians(angles))
        shift = rng.uniform(-1, 1, 3) * augmentation.shift
        return cls(turn, about_z @ about_y @ about_x @ turn, shift, np.abs(about_z @ turn))

    def move_points(self, points: np.ndarray, normal_column: int | None) -> None:
        """Move the xyz and turn the normals of a network's input (N, channels), in place."""
        _move(points, 0, self.matrix, self.shift)
        if normal_column is not None:
            _move(points, normal_column, self.matrix, np.zeros(3))

    def move_boxes(self, center: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The centres and sizes (K, 3) of the axis-aligned boxes around the moved ones."""
        return center @ self.matrix.T + self.shift, size @ self.stretch.T


def random_crop(
    xyz: np.ndarray, centers: np.ndarray, points: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """3DETR's cuboid crop: the rows of `xyz` that stay, and which boxes (K,) have their centre among them.

    A crop keeps 3/4 of `points` and, if the scene has boxes, one of them. Failing that, everything stays.
    """
    axes = np.ascontiguousarray(xyz.T)
    shares = rng.uniform(0.5, 1, (CROP_ATTEMPTS, 3))
    middles = xyz[rng.integers(len(xyz), size=CROP_ATTEMPTS)]
    others = np.roll(shares, 1, axis=1)
    regular = (np.minimum(shares, others) >= CROP_MIN_ASPECT * np.maximum(shares, others)).any(1)
    reach = (shares * np.ptp(axes, axis=1) / 2).astype(xyz.dtype)
    inside, needed = np.empty(len(xyz), bool), CROP_MIN_SHARE * points
    stride = 1 + len(xyz) // 4096
    sketch = axes[:, ::stride].copy()  # most attempts fall far short, which a few points show
    for low, high in zip((middles - reach)[regular], (middles + reach)[regular], strict=True):
        promising = _mark_inside(sketch, low, high, inside) * stride >= 0.9 * needed
        if promising and _mark_inside(axes, low, high, inside) >= needed:
            rows = np.flatnonzero(inside)
            kept = axes.take(rows, axis=1)
            present = ((centers >= kept.min(1)) & (centers <= kept.max(1))).all(1)
            if present.any() or not len(centers):
                return rows, present
    return np.arange(len(xyz)), np.ones(len(centers), bool)


def _rotation(axis: int, angle: float) -> np.ndarray:
    """Right-handed, in radians."""
    first, second = (axis + 1) % 3, (axis + 2) % 3
    matrix = np.eye(3)
    matrix[first, first] = matrix[second, second] = np.cos(angle)
    matrix[second, first], matrix[first, second] = np.sin(angle), -np.sin(angle)
    return matrix


@kernel
def _mark_inside(axes: np.ndarray, low: np.ndarray, high: np.ndarray, inside: np.ndarray) -> int:
    """Mark and count the points (3, N) in a cuboid."""
    x, y, z = axes[0], axes[1], axes[2]
    (x0, y0, z0), (x1, y1, z1) = low, high
    count = 0
    for i in range(len(x)):
        inside[i] = (x0 <= x[i]) & (x[i] <= x1) & (y0 <= y[i]) & (y[i] <= y1) & (z0 <= z[i]) & (z[i] <= z1)
        count += inside[i]
    return count


@kernel
def _move(points: np.ndarray, column: int, matrix: np.ndarray, shift: np.ndarray) -> None:
    for i in range(len(points)):
        x, y, z = points[i, column], points[i, column + 1], points[i, column + 2]
        for axis in range(3):
            points[i, column + axis] = (
                matrix[axis, 0] * x + matrix[axis, 1] * y + matrix[axis, 2] * z + shift[axis]
            )
