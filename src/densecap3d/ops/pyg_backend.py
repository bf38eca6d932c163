"""The optional back end on torch-cluster and torch-scatter, for CUDA machines without Triton."""

import torch
import torch_cluster
from torch import Tensor
from torch_scatter import scatter_min

from densecap3d.ops.reference import holds_points, squared_distance, survivors

__all__ = ["ball_query", "farthest_point_sample", "holds_points", "survivors"]


def _finite_rows(xyz: Tensor) -> Tensor:
    """torch-cluster's search tree and argmax are not safe with other rows."""
    return xyz.isfinite().all(-1).nonzero()[:, 0]


def farthest_point_sample(xyz: Tensor, count: int) -> Tensor:
    picks = xyz.new_zeros(len(xyz), count, dtype=torch.int64)
    for points, scene_picks in zip(xyz, picks, strict=True):
        rows = _finite_rows(points)
        if len(rows) == 0:
            continue
        # The count is ceil(ratio x N) in float32, so ask for half a point more and cut.
        order = torch_cluster.fps(points[rows], ratio=min(1.0, (count + 0.5) / len(rows)), random_start=False)
        # Once no distinct point is left it repeats its start, where our rule repeats row 0.
        order = torch.cat([order[:1], order[order > 0]])
        skip = int(rows[0] > 0)  # row 0 comes first even if it is not finite
        chosen = rows[order[: count - skip]]
        scene_picks[skip : skip + len(chosen)] = chosen
    return picks


def _pairs(points: Tensor, centers: Tensor, squared_radius: float, count: int) -> tuple[Tensor, Tensor]:
    """The centre and the row of every hit. torch-cluster cuts a ball in no set order, so none may be cut."""
    rows, balls = _finite_rows(points), _finite_rows(centers)
    reach, limit = 1.001 * squared_radius**0.5, 4 * count  # it rounds differently, so it only proposes
    while True:
        ball, row = torch_cluster.radius(points[rows], centers[balls], reach, max_num_neighbors=limit)
        if len(ball) == 0 or ball.bincount().max() < limit:
            break
        limit = min(4 * limit, len(points) + 1)
    ball, row = balls[ball], rows[row]
    hit = squared_distance(points[row], centers[ball]) < squared_radius
    return ball[hit], row[hit]


def ball_query(xyz: Tensor, centers: Tensor, squared_radius: float, count: int) -> Tensor:
    rows = xyz.new_empty(*centers.shape[:2], count, dtype=torch.int64)
    for points, scene_centers, balls in zip(xyz, centers, rows, strict=True):
        ball, row = _pairs(points, scene_centers, squared_radius, count)
        order = (ball * len(points) + row).argsort()
        ball, row = ball[order], row[order]
        first, start = scatter_min(row, ball, dim_size=len(balls))  # an empty ball gets 0
        slot = torch.arange(len(row), device=row.device) - start[ball]
        fits = slot < count
        balls[:] = first[:, None]
        balls[ball[fits], slot[fits]] = row[fits]
    return rows
