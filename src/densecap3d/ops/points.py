"""Sampling and grouping of point clouds, with the same indices on every back end."""

import numpy as np
import torch
from torch import Tensor

from densecap3d.ops.backends import coordinates, operator, select
from densecap3d.structures.batch import Groups
from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import Grouping


def _empty_picks(xyz: Tensor, count: int) -> Tensor:
    return xyz.new_empty(xyz.shape[0], count, dtype=torch.int64)


def _empty_balls(xyz: Tensor, centers: Tensor, radius: float, count: int) -> Tensor:
    return xyz.new_empty(*centers.shape[:2], count, dtype=torch.int64)


@operator("farthest_point_sample", _empty_picks)
def farthest_point_sample(xyz: Tensor, count: int) -> Tensor:
    """(B, N, 3) -> (B, count) rows: row 0, then each time the one farthest from all picks so far.

    The lowest row wins a tie, so row 0 repeats once every distinct point is taken. A point that is not
    finite counts as taken.
    """
    if count < 1:
        raise InputError(f"cannot sample {count} points; ask for at least 1")
    backend, device = select(xyz.device)
    return backend.farthest_point_sample(coordinates(xyz, device), count).to(xyz.device)


@operator("ball_query", _empty_balls)
def ball_query(xyz: Tensor, centers: Tensor, radius: float, count: int) -> Tensor:
    """(B, N, 3), (B, M, 3) -> (B, M, count): the first rows strictly within `radius` of each centre.

    Spare slots repeat a ball's first row, and an empty ball is all zeros.
    """
    if count < 1 or not radius >= 0:
        raise InputError(f"a ball needs a radius >= 0 and a count >= 1, not {radius} and {count}")
    if len(xyz) != len(centers):
        raise InputError(f"there are points for {len(xyz)} scenes but centres for {len(centers)}")
    backend, device = select(xyz.device)
    squared_radius = float(np.square(np.float32(radius)))
    rows = backend.ball_query(coordinates(xyz, device), coordinates(centers, device), squared_radius, count)
    return rows.to(xyz.device)


def group(xyz: Tensor, grouping: Grouping) -> Groups:
    """Sample centres from (B, N, 3) points and find the ball around each."""
    xyz = coordinates(xyz, xyz.device)
    centers = farthest_point_sample(xyz, grouping.centers)
    center_xyz = xyz.gather(1, centers[..., None].expand(-1, -1, 3))
    return Groups(centers, ball_query(xyz, center_xyz, grouping.radius, grouping.neighbors))


@torch.no_grad()
def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """(..., M, 3) and (..., N, 3) give (..., M, N), from differences: a matrix product flips close calls."""
    x, y, z = (a[..., axis, None] - b[..., None, :, axis].contiguous() for axis in range(3))
    return x.square_().addcmul_(y, y).addcmul_(z, z)
