"""PointNet++ layers and Hough voting."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densecap3d import ops
from densecap3d.models.layers import MLP
from densecap3d.ops.balls import arrange_balls
from densecap3d.ops.dense import linear
from densecap3d.ops.indexing import flat_rows
from densecap3d.structures.batch import Groups
from densecap3d.structures.inputs import Grouping


class Cloud(NamedTuple):
    """Points with a feature each."""

    xyz: Tensor  # (B, N, 3)
    features: Tensor  # (B, N, C)


class PointMLP(MLP):
    """The shared MLP of PointNet++."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__(widths)
        for layer in self.linears:
            nn.init.kaiming_normal_(layer.get_parameter("weight"))


class SetAbstraction(nn.Module):
    """Summarise the ball around each centre: a shared MLP on offset and feature, then the maximum."""

    def __init__(self, grouping: Grouping, inputs: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.grouping = grouping
        self.mlp = PointMLP([3 + inputs, *widths])

    def forward(self, cloud: Cloud, centers: Tensor | None = None, neighbors: Tensor | None = None) -> Cloud:
        """Pool (B, N, inputs) features into (B, M, widths[-1]) around the (B, M, 3) `centers`.

        The default centres are the first points. For a cloud in farthest-point order, as every output of
        this layer is, those are the points that sampling again would pick. `neighbors` is their (B, M, S)
        ball query, if that is done already.
        """
        if centers is None:
            centers = cloud.xyz[:, : self.grouping.centers]
        if neighbors is None:
            neighbors = ops.ball_query(cloud.xyz, centers, self.grouping.radius, self.grouping.neighbors)
        balls = arrange_balls(flat_rows(neighbors, cloud.xyz.shape[1]).flatten(0, 1), self.mlp.norms)
        offsets = ops.index_flat(cloud.xyz, balls.rows) - ops.index_flat(centers, balls.owners)
        values = self._first_layer(offsets / self.grouping.radius, cloud.features, balls.rows)
        for depth, (layer, norm) in enumerate(zip(self.mlp.linears, self.mlp.norms, strict=True), 1):
            values = layer(values) if depth > 1 else values
            values = balls.activate(values, norm, pool=depth == len(self.mlp.norms))
        return Cloud(centers, values.unflatten(0, centers.shape[:2]))

    def sample(self, cloud: Cloud, groups: Groups | None = None) -> tuple[Cloud, Tensor]:
        """Pool around farthest points of a cloud in any order. Also returns their (B, M) rows."""
        groups = groups or ops.group(cloud.xyz, self.grouping)
        return self(cloud, ops.batched_gather(cloud.xyz, groups.centers), groups.neighbors), groups.centers

    def _first_layer(self, offsets: Tensor, features: Tensor, rows: Tensor) -> Tensor:
        layer = self.mlp.linears[0]
        weight = layer.get_parameter("weight")
        if features.shape[2] < len(weight) // 2 or layer._forward_hooks:
            return layer(torch.cat([offsets, ops.index_flat(features, rows)], 1))
        # Wide features are mapped once per point, not once per ball that holds the point.
        mapped = ops.index_flat(linear(features, weight[:, 3:]), rows)
        return mapped.addmm(offsets.to(mapped.dtype), weight[:, :3].T.to(mapped.dtype))


class FeaturePropagation(nn.Module):
    """Carry coarse features to finer points, from the three nearest by inverse distance."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.mlp = PointMLP(widths)

    def forward(self, coarse: Cloud, fine: Cloud) -> Cloud:
        """(B, M, C) coarse and (B, N, widths[0] - C) fine features -> (B, N, widths[-1])."""
        squared, nearest = ops.squared_distances(fine.xyz, coarse.xyz).topk(3, largest=False)
        weights = F.normalize(1 / (squared.sqrt() + 1e-8), p=1, dim=-1)
        carried = (ops.batched_gather(coarse.features, nearest) * weights[..., None]).sum(2)
        return Cloud(fine.xyz, self.mlp(torch.cat([carried, fine.features], -1)))


class Voting(nn.Module):
    """Move each point towards the centre of its object, and give it a new unit-length feature.

    A `bounded` vote moves less than 0.5 m along each axis.
    """

    def __init__(self, width: int, bounded: bool = False) -> None:
        super().__init__()
        self.bounded = bounded
        self.mlp = MLP([width] * 3, 3 + width, bias=True)

    def forward(self, seeds: Cloud) -> Cloud:
        """(B, S, width) seeds -> (B, S, width) votes."""
        shift, change = ops.full_precision(self.mlp(seeds.features)).tensor_split([3], -1)
        shift = shift.sigmoid() - 0.5 if self.bounded else shift
        return Cloud(seeds.xyz + shift, F.normalize(seeds.features + change, dim=-1))
