"""Where a 3D figure's camera stands, and where its labels go."""

from typing import NamedTuple, Self

import numpy as np

LENS = np.tan(np.pi / 8)  # plotly's camera sees 45 degrees from top to bottom
FILL = np.array([0.94, 0.92])  # of the picture's width and height; the rest is for marks and labels


class Camera(NamedTuple):
    """A view from above, across the long side of what it shows."""

    axes: np.ndarray  # (3, 3) right, up and ahead, as rows
    eye: np.ndarray  # (3,)
    center: np.ndarray  # (3,) the point that it looks at
    aspect: float  # the picture's width over its height

    @classmethod
    def around(cls, points: np.ndarray) -> Self:
        """The camera whose picture (N, 3) points just fill."""
        x, y, _ = np.ptp(points, axis=0)
        ahead = np.array([-0.16, 0.62, -0.77] if x >= y else [-0.62, -0.16, -0.77])
        right = np.cross(ahead, [0, 0, 1])
        axes = np.stack([right, np.cross(right, ahead), ahead])
        axes /= np.linalg.norm(axes, axis=1, keepdims=True)
        across, depth = np.hsplit(points @ axes.T, [2])
        width, height = np.ptp(across, axis=0)
        aspect = float(np.clip(width / (height or 1), 1.3, 2.4))
        # On each axis of the picture, the eye is where two planes meet that touch the points' two sides.
        slopes = LENS * FILL * [aspect, 1]
        high, low = (across - slopes * depth).max(0), (across + slopes * depth).min(0)
        middle, back = (low + high) / 2, ((low - high) / (2 * slopes)).min()
        return cls(axes, np.append(middle, back) @ axes, np.append(middle, depth.mean()) @ axes, aspect)

    def pixels(self, points: np.ndarray, width: float) -> np.ndarray:
        """(N, 2) pixels right of and above the middle of a picture of this width."""
        seen = (points - self.eye) @ self.axes.T
        return seen[:, :2] / seen[:, 2:] * width / (2 * LENS * self.aspect)


def spread(places: np.ndarray, sizes: np.ndarray, picture: np.ndarray) -> np.ndarray:
    """(N, 2) places near the wanted ones, at which labels of these sizes lie apart and inside the picture.

    Places count from the picture's middle. Earlier labels move least.
    """
    settled = np.zeros((0, 2))
    lines = np.array([[0, step] for step in sorted(range(-6, 7), key=lambda step: abs(step - 0.1))])
    for place, size in zip(places, sizes, strict=True):
        tries = (place + lines * size / 2).clip((size - picture) / 2, (picture - size) / 2)
        hits = (np.abs(tries[:, None] - settled) < (size + sizes[: len(settled)]) / 2).all(2).sum(1)
        settled = np.vstack([settled, tries[hits.argmin()]])
    return settled
