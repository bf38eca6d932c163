"""From a frame to ENet's input, and from a point to its cell in the 41 x 32 grid of ENet's output.

ScanNet's frames are treated exactly as Scan2Cap treats them, since the published models were trained so.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image

from densecap3d.formats.frames import Frame, Recording
from densecap3d.structures.errors import InputError

COLUMNS, ROWS, STRIDE = 41, 32, 8
WIDTH, HEIGHT = COLUMNS * STRIDE, ROWS * STRIDE

NEAR, FAR, SIDE_MARGIN, TOP_MARGIN = 0.675072, 3.999641, 0.0159325, 0.0118653
"""In metres: what Scan2Cap's test for lying inside a frustum from 0.1 to 4 m comes to."""
MIN_DEPTH, MAX_DEPTH, TOLERANCE = 0.1, 4.0, 0.05


class Camera(NamedTuple):
    """Intrinsics, in cells of the grid."""

    fx: float
    fy: float
    cx: float
    cy: float


SCANNET = Camera(37.01983, 38.52470, 20, 15.5)
SCANNET_VIEW = (577.87 / 319.5, 577.87 / 239.5)
"""fx / cx and fy / cy, which hold at any image size. ScanNet's exporter resizes images but not intrinsics."""


class View(NamedTuple):
    """A frame, fitted to the grid."""

    image: np.ndarray  # (256, 328, 3) uint8
    depth: np.ndarray  # (32, 41) float32 metres
    camera: Camera


class Sighting(NamedTuple):
    """What one frame sees of a scan."""

    rows: np.ndarray  # (S,) the points
    cells: np.ndarray  # (S,) 41 * row + column
    floating: int  # how many points lie well in front of the measured surface, where the frame saw air


def read_view(recording: Recording, frame: Frame) -> View:
    """A frame's images, cut to ENet's size, and its camera. Without intrinsics that is ScanNet's."""
    color, depth = recording.read(frame)
    (width, height), (left, top) = _cover(color.size, (WIDTH, HEIGHT))
    image = color.resize((width, height), Image.Resampling.NEAREST).crop(
        (left, top, left + WIDTH, top + HEIGHT)
    )
    if all(map(_is_scannet, recording.intrinsics.values())):
        (width, height), (left, top) = _cover(depth.shape[::-1], (COLUMNS, ROWS))
        camera, stride = SCANNET, 1.0
    else:
        fx, fy, cx, cy = _relative_intrinsics(recording, color.size, depth.shape[::-1]) * (
            (width, height) * 2
        )
        stride = STRIDE
        camera = Camera(fx / stride, fy / stride, (cx - left) / stride - 0.5, (cy - top) / stride - 0.5)
    rows = (top + stride * (np.arange(ROWS) + 0.5)) * depth.shape[0] // height
    columns = (left + stride * (np.arange(COLUMNS) + 0.5)) * depth.shape[1] // width
    metres = depth[np.ix_(rows.astype(int), columns.astype(int))].astype(np.float32) / recording.depth_units
    return View(np.asarray(image), metres, camera)


def _cover(size: tuple[int, ...], target: tuple[int, int]) -> tuple[tuple[int, int], tuple[int, int]]:
    """The size at which an image just covers the target, and the corner of the middle part."""
    width, height = (
        max(target[0], target[1] * size[0] // size[1]),
        max(target[1], target[0] * size[1] // size[0]),
    )
    return (width, height), (round((width - target[0]) / 2), round((height - target[1]) / 2))


def _is_scannet(intrinsics: np.ndarray) -> bool:
    return np.allclose(intrinsics.diagonal()[:2], intrinsics[:2, 2] * SCANNET_VIEW, rtol=0.05, atol=0)


def _relative_intrinsics(recording: Recording, color: tuple[int, ...], depth: tuple[int, ...]) -> np.ndarray:
    """fx, fy, cx and cy as shares of the image's width and height, which both images must agree on."""
    found = []
    for kind, matrix in recording.intrinsics.items():
        size = color if kind == "color" else depth
        found.append(np.r_[matrix.diagonal()[:2], matrix[:2, 2] + 0.5] / (size * 2))
        if not ((found[-1][:2] > 0).all() and np.allclose(found[-1][2:], 0.5, atol=0.1)):
            raise InputError(
                f"{recording.path}: the {kind} intrinsics are not those of {size[0]} x {size[1]} pixels; "
                "scale them with the images"
            )
    same_shape = np.isclose(color[0] / color[1], depth[0] / depth[1], rtol=0.02)
    same_place = all(np.abs(matrix[:3, 3:]).max(initial=0) < 0.005 for matrix in recording.extrinsics)
    if not (same_shape and same_place and np.allclose(found[0], found[-1], rtol=0.02)):
        raise InputError(
            f"{recording.path}: colour and depth have different cameras; register depth to colour"
        )
    return found[0]


def project(xyz: np.ndarray, pose: np.ndarray, depth: np.ndarray, camera: Camera) -> Sighting:
    """Which of (3, N) float32 points lie on the surface that a frame measured, and in which cells."""
    fx, fy, cx, cy = map(np.float32, camera)
    to_camera = np.linalg.inv(pose).astype(np.float32)
    local = to_camera[:3, :3] @ xyz + to_camera[:3, 3:]
    x, y, z = local
    inside = (z > NEAR) & (z < FAR)
    inside &= (x + cx / fx * z > SIDE_MARGIN) & ((COLUMNS - 1 - cx) / fx * z - x > SIDE_MARGIN)
    inside &= (y + cy / fy * z > TOP_MARGIN) & ((ROWS - 1 - cy) / fy * z - y > TOP_MARGIN)
    rows = np.flatnonzero(inside)
    x, y, z = local.take(rows, axis=1)
    cells = (COLUMNS * np.rint(fy * y / z + cy) + np.rint(fx * x / z + cx)).astype(np.int64)
    measured = depth.take(cells)
    seen = (measured >= MIN_DEPTH) & (measured <= MAX_DEPTH) & (np.abs(measured - z) <= TOLERANCE)
    return Sighting(rows[seen], cells[seen], int((z < measured - 4 * TOLERANCE).sum()))
