"""A scan as the page and the figures draw it: upright, centred, thinned and coloured."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from densecap3d.geometry.frame import CORNERS, UPRIGHT, Frame
from densecap3d.structures.detections import DescribedObject, Description
from densecap3d.structures.scan import Scan

STRAYS = 0.002  # the share of points at each end of an axis that the framing ignores
FLOOR_COLOR, TOP_COLOR = np.array([196, 188, 174]), np.array([80, 125, 185])


@dataclass(frozen=True)
class View:
    """A frame with z up in which the scan is centred and has a diagonal of 1, so float32 is exact enough."""

    axes: np.ndarray  # (3, 3) its x, y and z as rows, in the file's frame
    origin: np.ndarray  # (3,) along those axes
    length: float  # the diagonal in the file's units
    metres: float  # the same in metres
    extent: np.ndarray  # (3,) in this frame

    @classmethod
    def of(cls, description: Description) -> Self:
        axes = description.axes
        if axes is None:
            axes = _frame(description.up, description[0].yaw if description else 0.0).axes
        return cls.around(description.scan, axes, description.scale)

    @classmethod
    def around(cls, scan: Scan, axes: np.ndarray = np.eye(3), scale: float = 1.0) -> Self:
        """The view of a scan with `scale` metres per unit. By default it is in the model's frame."""
        xyz = scan.xyz[thin(scan, 50_000)] @ axes.T
        low, high = np.quantile(xyz if len(xyz) else np.zeros((1, 3)), [STRAYS, 1 - STRAYS], axis=0)
        length = float(np.linalg.norm(high - low)) or 1.0
        return cls(axes, (low + high) / 2, length, length * scale, (high - low) / length)

    def place(self, xyz: np.ndarray) -> np.ndarray:
        """Bring (..., 3) positions from the file's frame into this one."""
        return (xyz @ self.axes.T - self.origin) / self.length

    def corners(self, center: np.ndarray, size: np.ndarray) -> np.ndarray:
        """The (..., 8, 3) corners of boxes along the file's axes, from their (..., 3) centres and sizes."""
        return self.place(center[..., None, :] + size[..., None, :] * CORNERS)

    def boxes(self, description: Description) -> np.ndarray:
        """The (K, 8, 3) corners of the described objects, in the order of `CORNERS`."""
        corners = [found.corners or _corners(found, description.up) for found in description]
        return self.place(np.array(corners).reshape(-1, 8, 3))

    def cloud(self, scan: Scan, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Positions and colours of some points. A scan with no colour, or one grey, is tinted by height."""
        xyz = self.place(scan.xyz[rows])
        if scan.rgb is not None and (scan.rgb != scan.rgb[:1, :1]).any():
            return xyz, scan.rgb[rows]
        height = (xyz[:, 2:] / (self.extent[2] or 1.0) + 0.5).clip(0, 1)
        return xyz, FLOOR_COLOR + height * (TOP_COLOR - FLOOR_COLOR)


def thin(scan: Scan, most: int) -> np.ndarray:
    """The rows of at most `most` finite points, always the same ones."""
    count = len(scan.xyz)
    rows = np.random.default_rng(0).choice(count, most, replace=False) if count > most else np.arange(count)
    rows.sort()  # neighbours in a file are mostly neighbours in space, which makes searches faster
    return rows[np.isfinite(scan.xyz[rows]).all(1)]


def _frame(up: np.ndarray, yaw: float) -> Frame:
    """The frame of a description that was built without `axes` and `corners`."""
    return replace(Frame.along(up / np.linalg.norm(up)), yaw=yaw)


def _corners(found: DescribedObject, up: np.ndarray) -> np.ndarray:
    frame = _frame(up, found.yaw)
    return frame.corners_to_file(frame.to_model([found.center]), np.abs([UPRIGHT[frame.up]]) @ found.size)[0]
