"""PointNet++ layers and Hough voting."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densecap3d import ops
from densecap3d.models.balls import PackedBalls, PaddedBalls
from densecap3d.models.layers import MLP, flat_rows, full_precision, linear, squared_distances, take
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
        """Pool around the (B, M, 3) `centers`, whose ball query may be given as `neighbors`.

        The default centres are the first points. For a cloud in farthest-point order, as every output of
        this layer is, those are the points that sampling again would pick.
        """
        if centers is None:
            centers = cloud.xyz[:, : self.grouping.centers]
        if neighbors is None:
            neighbors = ops.ball_query(cloud.xyz, centers, self.grouping.radius, self.grouping.neighbors)
        layout = PackedBalls if centers.is_cpu else PaddedBalls
        balls = layout(flat_rows(neighbors, cloud.xyz.shape[1]).flatten(0, 1))
        xyz, features = (values.flatten(0, 1) for values in cloud)
        offsets = xyz.index_select(0, balls.rows) - centers.flatten(0, 1).index_select(0, balls.owners)
        values = self._first_layer(offsets / self.grouping.radius, features, balls.rows)
        for depth, (layer, norm) in enumerate(zip(self.mlp.linears, self.mlp.norms, strict=True), 1):
            assert isinstance(norm, nn.BatchNorm1d)
            values = balls.activate(
                layer(values) if depth > 1 else values, norm, depth == len(self.mlp.norms)
            )
        return Cloud(centers, values.unflatten(0, centers.shape[:2]))

    def sample(self, cloud: Cloud, groups: Groups | None = None) -> tuple[Cloud, Tensor]:
        """Pool around farthest points of a cloud in any order. Also returns their (B, M) rows."""
        groups = groups or ops.group(cloud.xyz, self.grouping)
        return self(cloud, take(cloud.xyz, groups.centers), groups.neighbors), groups.centers

    def _first_layer(self, offsets: Tensor, features: Tensor, rows: Tensor) -> Tensor:
        weight = self.mlp.linears[0].get_parameter("weight")
        if features.shape[1] < len(weight) // 2:
            return linear(torch.cat([offsets, features.index_select(0, rows)], 1), weight)
        # Wide features are mapped once per point, not once per ball that holds the point.
        mapped = linear(features, weight[:, 3:]).index_select(0, rows)
        return mapped.addmm_(offsets.to(mapped.dtype), weight[:, :3].T.to(mapped.dtype))


class FeaturePropagation(nn.Module):
    """Carry coarse features to finer points, from the three nearest by inverse distance."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.mlp = PointMLP(widths)

    def forward(self, coarse: Cloud, fine: Cloud) -> Cloud:
        squared, nearest = squared_distances(fine.xyz, coarse.xyz).topk(3, largest=False)
        weights = F.normalize(1 / (squared.sqrt() + 1e-8), p=1, dim=-1)
        carried = (take(coarse.features, nearest) * weights[..., None]).sum(2)
        return Cloud(fine.xyz, self.mlp(torch.cat([carried, fine.features], -1)))


class Voting(nn.Module):
    """Move each point towards the centre of its object, and give it a new unit-length feature."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = MLP([width] * 3, 3 + width, bias=True)

    def forward(self, seeds: Cloud) -> Cloud:
        change = full_precision(self.mlp(seeds.features))
        return Cloud(seeds.xyz + change[..., :3], F.normalize(seeds.features + change[..., 3:], dim=-1))
