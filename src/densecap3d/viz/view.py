"""A scan as the page and the figures draw it: upright, centred, thinned and coloured."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from scipy.spatial.transform import Rotation

from densecap3d.structures.detections import Description
from densecap3d.structures.scan import Scan

PALETTE = (
    *("#e8452c", "#1f78d1", "#169c5b", "#e08a00", "#8b4fd1", "#009bab"),
    *("#d63a8c", "#6f9410", "#4a55d6", "#a5622c", "#b0243f", "#3d6b80"),
)
CORNERS = np.array(list(product((-0.5, 0.5), repeat=3)))
"""The corners of a unit box. Bits 4, 2 and 1 of a corner's row are set on the high side of x, y and z."""

STRAYS = 0.002  # the share of points at each end of an axis that the framing ignores
FLOOR_COLOR, TOP_COLOR = np.array([196, 188, 174]), np.array([80, 125, 185])


def color_of(index: int) -> str:
    """The colour of an object, the same on the page and in every figure."""
    return PALETTE[index % len(PALETTE)]


@dataclass(frozen=True)
class View:
    """A frame with z up in which the scan is centred and has a diagonal of 1, so float32 is exact enough."""

    up: np.ndarray  # (3,) in the file's frame
    turn: np.ndarray  # (3, 3)
    origin: np.ndarray  # (3,) after the turn
    length: float  # the diagonal in the file's units
    extent: np.ndarray  # (3,) in this frame

    @classmethod
    def of(cls, description: Description) -> Self:
        up = description.up / np.linalg.norm(description.up)
        yaw = description.objects[0].yaw if description.objects else 0.0  # so that walls follow the axes
        turn = (Rotation.align_vectors([0, 0, 1], up)[0] * Rotation.from_rotvec(-yaw * up)).as_matrix()
        xyz = description.scan.xyz[thin(description.scan, 50_000)] @ turn.T
        low, high = np.quantile(xyz if len(xyz) else np.zeros((1, 3)), [STRAYS, 1 - STRAYS], axis=0)
        length = float(np.linalg.norm(high - low)) or 1.0
        return cls(up, turn, (low + high) / 2, length, (high - low) / length)

    def place(self, xyz: np.ndarray) -> np.ndarray:
        """Bring (..., 3) positions from the file's frame into this one."""
        return (xyz @ self.turn.T - self.origin) / self.length

    def corners(self, center: np.ndarray, size: np.ndarray, yaw: float = 0.0) -> np.ndarray:
        """The (8, 3) corners of one of the file's boxes, in the order of `CORNERS`."""
        return self.place(center + Rotation.from_rotvec(yaw * self.up).apply(CORNERS * size))

    def boxes(self, description: Description) -> np.ndarray:
        """The (K, 8, 3) corners of the described objects."""
        boxes = [self.corners(np.array(o.center), np.array(o.size), o.yaw) for o in description.objects]
        return np.reshape(boxes, (-1, 8, 3))

    def cloud(self, scan: Scan, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Positions and colours of some points. A scan without colour is tinted by height."""
        xyz = self.place(scan.xyz[rows])
        if scan.rgb is not None:
            return xyz, scan.rgb[rows]
        height = (xyz[:, 2:] / (self.extent[2] or 1.0) + 0.5).clip(0, 1)
        return xyz, FLOOR_COLOR + height * (TOP_COLOR - FLOOR_COLOR)


def thin(scan: Scan, most: int) -> np.ndarray:
    """The rows of at most `most` finite points, always the same ones."""
    count = len(scan.xyz)
    rows = np.random.default_rng(0).choice(count, most, replace=False) if count > most else np.arange(count)
    return rows[np.isfinite(scan.xyz[rows]).all(1)]
