"""From a file's own frame to that of ScanNet's aligned scans, and back.

There, lengths are metres, z is up, walls follow the axes, the longer ones y, and the middle of the floor is
the origin.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

UPRIGHT = {
    "z": ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
    "y": ((1, 0, 0), (0, 0, -1), (0, 1, 0)),
    "x": ((0, 1, 0), (0, 0, 1), (1, 0, 0)),
    "-z": ((1, 0, 0), (0, -1, 0), (0, 0, -1)),
    "-y": ((1, 0, 0), (0, 0, 1), (0, -1, 0)),
    "-x": ((0, 1, 0), (0, 0, -1), (-1, 0, 0)),
}
"""For each up axis, a rotation that takes it to z."""

CORNERS = np.array(list(product((-0.5, 0.5), repeat=3)))
"""The corners of a unit box. Bits 4, 2 and 1 of a corner's row are set on the high side of x, y and z."""


@dataclass(frozen=True, eq=False)
class Frame:
    """Where the model's frame lies in a file's."""

    up: str = "z"  # the file's axis that is nearest to up
    scale: float = 1.0  # metres per unit of the file
    yaw: float = 0.0  # radians from the file's tilted axes to the walls, right-handed about up
    origin: np.ndarray = field(default_factory=lambda: np.zeros(3))  # in the file's frame and units
    tilt: np.ndarray = field(default_factory=lambda: np.eye(3))  # the shortest rotation from that axis to up
    quarter: bool = False  # whether the model's frame is turned a further quarter, which boxes do not show

    @classmethod
    def along(cls, up: np.ndarray) -> Self:
        """The frame whose z is this (3,) unit vector of the file."""
        name = max(UPRIGHT, key=lambda name: up @ UPRIGHT[name][2])
        axis = np.array(UPRIGHT[name][2])
        skew = np.outer(up, axis) - np.outer(axis, up)
        return cls(name, tilt=np.eye(3) + skew + skew @ skew / (1 + up @ axis))  # Rodrigues' formula

    @cached_property
    def axes(self) -> np.ndarray:
        """(3, 3) the model's x, y and z as rows of unit vectors in the file's frame."""
        cos, sin = math.cos(self.yaw), math.sin(self.yaw)
        return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]) @ self._swap @ self.tilt.T

    @property
    def _swap(self) -> np.ndarray:
        """(3, 3) the part of the rotation that only exchanges axes."""
        x, y, z = np.array(UPRIGHT[self.up])
        return np.array([y, -x, z] if self.quarter else [x, y, z])

    @property
    def tilt_degrees(self) -> float:
        """The angle between up and the file's nearest axis."""
        return math.degrees(math.acos(min(self.axes[2] @ UPRIGHT[self.up][2], 1)))

    def to_model(self, xyz: ArrayLike) -> np.ndarray:
        """(..., 3) positions of the file in the model's frame, in float64."""
        return (np.asarray(xyz, np.float64) - self.origin) @ (self.axes.T * self.scale)

    def to_file(self, xyz: ArrayLike) -> np.ndarray:
        """(..., 3) positions of the model in the file's frame, in float64."""
        return np.asarray(xyz, np.float64) @ self.axes / self.scale + self.origin

    def size_to_file(self, size: ArrayLike) -> np.ndarray:
        """(..., 3) box sizes along the file's axes and in its units, before the tilt and the yaw."""
        return np.asarray(size, np.float64) @ np.abs(self._swap) / self.scale

    def corners_to_file(self, center: np.ndarray, size: np.ndarray) -> np.ndarray:
        """The (K, 8, 3) corners of K boxes of the model in the file's frame, in the order of `CORNERS`."""
        return self.to_file(center[:, None] + CORNERS * size[:, None])
