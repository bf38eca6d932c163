"""The rules of the kernels in plain, slow torch. Every back end is checked against these."""

import torch
from torch import Tensor


def squared_distance(a: Tensor, b: Tensor) -> Tensor:
    """(..., 3) -> (...), rounded after each product and sum, in the order x, y, z."""
    x, y, z = (a - b).unbind(-1)
    return x * x + y * y + z * z


def farthest_point_sample(xyz: Tensor, count: int) -> Tensor:
    picks = xyz.new_zeros(len(xyz), count, dtype=torch.int64)
    nearest = torch.where(xyz.isfinite().all(-1), torch.inf, 0.0)
    for step in range(1, count):
        last = xyz.take_along_dim(picks[:, step - 1, None, None], 1)
        nearest = nearest.fmin(squared_distance(xyz, last))
        picks[:, step] = nearest.argmax(1)
    return picks


def ball_query(xyz: Tensor, centers: Tensor, squared_radius: float, count: int) -> Tensor:
    rows = xyz.new_zeros(*centers.shape[:2], count, dtype=torch.int64)
    for points, scene_centers, balls in zip(xyz, centers, rows, strict=True):
        for center, ball in zip(scene_centers, balls, strict=True):
            hits = (squared_distance(points, center) < squared_radius).nonzero()[:count, 0]
            if len(hits):
                ball[:] = hits[0]
                ball[: len(hits)] = hits
    return rows


def holds_points(xyz: Tensor, low: Tensor, high: Tensor, count: int) -> Tensor:
    blocks = xyz[:, None].split(4096, 2)
    inside = [((low[:, :, None] <= block) & (block <= high[:, :, None])).all(-1).sum(-1) for block in blocks]
    return torch.stack(inside).sum(0) >= count


def survivors(alive: Tensor, beats: Tensor) -> Tensor:
    for winner in range(alive.shape[1]):
        alive = alive & ~(alive[:, winner, None] & beats[:, winner])
    return alive
