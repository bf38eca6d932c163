"""A second stage for a detector: fit each box to the input points around it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densecap3d import ops
from densecap3d.models.layers import Linear

WIDTH = 32
REACH = 0.15  # a box looks this share of its size past each face, and this many metres more


class Fit(NamedTuple):
    """P boxes, each fitted to M points."""

    center: Tensor  # (B, P, 3)
    size: Tensor  # (B, P, 3)
    logits: Tensor  # (B, P, classes + 1) to add to the first stage's
    rows: Tensor  # (B, P, M) the input points
    member: Tensor  # (B, P, M) the logit that a point is on the box's object


class BoxFitter(nn.Module):
    """Tells which points around a box are its object's, and moves each face to the outermost of those.

    Tokens lie too far apart to give the size of a small or thin object. The points do not.
    """

    def __init__(self, count: int, channels: int, width: int, classes: int) -> None:
        super().__init__()
        self.count, self.channels = count, channels
        self.point, self.query = Linear(channels + 3, WIDTH), Linear(width + 3, WIDTH)
        self.first, self.second, self.summary = (Linear(WIDTH, WIDTH) for _ in range(3))
        self.scores = Linear(WIDTH, 1 + 6)
        self.head = nn.Sequential(Linear(2 * WIDTH, 2 * WIDTH), nn.ReLU(), Linear(2 * WIDTH, 6 + classes + 1))

    def forward(self, points: Tensor, center: Tensor, size: Tensor, features: Tensor) -> Fit:
        """(B, N, channels) points in random order, and (B, P) boxes with their (B, P, width) features."""
        center, size = center.detach(), size.detach()
        reach = size / 2 + REACH * (size + 1)
        rows = _around(points[..., :3], center, reach, self.count)
        inputs = ops.batched_gather(points, rows)[..., : self.channels]  # (B, P, M, channels)
        offset = inputs[..., :3] - center[:, :, None]
        place = offset / reach[:, :, None]  # from -1 to 1

        query = self.query(torch.cat([features, reach.log()], -1))
        hidden = self.point(torch.cat([3 * place, 3 * place.abs() - 1.5, 3 * inputs[..., 3:]], -1))
        hidden = self.first((hidden + query[:, :, None]).relu())
        pooled = hidden.max(2).values
        hidden = self.second((hidden + self.summary(pooled)[:, :, None]).relu()).relu()
        member, scores = ops.full_precision(self.scores(hidden)).tensor_split([1], -1)

        # A soft maximum along each of six directions, over the members.
        weights = (scores + 4 * F.logsigmoid(member) + 12 * torch.cat([-place, place], -1)).softmax(2)
        faces = (weights * torch.cat([-offset, offset], -1)).sum(2)
        summary = torch.cat([pooled, (hidden * member.sigmoid()).mean(2)], -1)
        outward, logits = ops.full_precision(self.head(summary)).tensor_split([6], -1)
        below, above = (faces + 0.1 * outward * reach.repeat(1, 1, 2)).chunk(2, -1)
        size = F.softplus(below + above, beta=100)
        return Fit(center + (above - below) / 2, size, logits, rows, member[..., 0])


@torch.no_grad()
def _around(xyz: Tensor, center: Tensor, reach: Tensor, count: int) -> Tensor:
    """The (B, P, count) first points within reach of each centre or, if too few, the nearest."""
    x, y, z = (
        (values - center[..., axis, None]).abs_().div_(reach[..., axis, None])
        for axis, values in enumerate(xyz.mT.contiguous().split(1, 1))
    )
    distance = torch.maximum(torch.maximum(x, y), z).clamp_(min=1)
    order = torch.linspace(0, 0.01, xyz.shape[1], device=xyz.device)
    return distance.add_(order).topk(count, largest=False, sorted=False).indices
