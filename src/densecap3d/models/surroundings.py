"""What a caption head is told of an object's surroundings: what is near, and where it lies from there."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densecap3d import ops
from densecap3d.models.layers import MLP
from densecap3d.models.parts import DetectorOutput
from densecap3d.ops.suppression import MAX_IOU
from densecap3d.structures.detections import Detections

PLACE_CHANNELS = 5


def nearest_tokens(found: DetectorOutput, scene: Tensor, proposal: Tensor, count: int) -> Tensor:
    """The (C, count) tokens nearest to each query, nearest first, as rows of the flattened batch."""
    found.scene.require(count, "local_tokens")
    xyz = found.scene.tokens.xyz
    distances = ops.squared_distances(found.detections.query_xyz[scene, proposal, None], xyz[scene])[:, 0]
    return distances.topk(count, largest=False).indices + scene[:, None] * xyz.shape[1]


def places(xyz: Tensor, objects: Tensor, middle: Tensor) -> Tensor:
    """Where (C, L, 3) positions lie from (C, 1, 3) objects, for someone in the (C, 1, 3) middle of the room.

    The channels: behind the object, left of it, above it, how far from it, and how far away the object is.
    None changes when the room is turned.
    """
    offset, toward = xyz - objects, (objects - middle)[..., :2]
    sight = F.normalize(toward, dim=-1)
    behind = (sight * offset[..., :2]).sum(-1)
    left = sight[..., 0] * offset[..., 1] - sight[..., 1] * offset[..., 0]
    away = toward.norm(dim=-1).expand_as(left)
    return torch.stack([behind, left, offset[..., 2], offset.norm(dim=-1), away], -1)


def gaps(center: Tensor, size: Tensor, other_center: Tensor, other_size: Tensor) -> Tensor:
    """The shortest distance between (..., 3) boxes; 0 where they touch."""
    return ((center - other_center).abs() - (size + other_size) / 2).clamp(min=0).norm(dim=-1)


def _middle(found: DetectorOutput, scene: Tensor) -> Tensor:
    return (found.scene.low + found.scene.extent / 2)[scene]


@torch.no_grad()
def repeats(boxes: Detections) -> Tensor:
    """(B, P) whether a box repeats a likelier one, even under another class: it is mostly one object."""
    center, size, objectness = boxes.center, boxes.size, boxes.objectness
    iou = ops.box_iou(center[:, :, None], size[:, :, None], center[:, None], size[:, None])
    return ((iou > MAX_IOU) & (objectness[:, None] > objectness[:, :, None])).any(2)


@torch.no_grad()
def _likeliest(boxes: Detections, count: int) -> Tensor:
    """The (B, count) rows of the likeliest boxes. Repeats come last, or they would push real ones out."""
    return (boxes.objectness - repeats(boxes).float()).topk(count).indices


class TokenDetails(nn.Module):
    """For each token near an object, a vector of its place and of the input channels under it."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.mlp = MLP([PLACE_CHANNELS + channels - 3, width], width)

    def forward(self, found: DetectorOutput, scene: Tensor, proposal: Tensor, rows: Tensor) -> Tensor:
        """(C, L, width) for the tokens in (C, L) rows of the flattened batch."""
        inputs = ops.index_flat(found.scene.inputs, rows)
        own = ops.index_scenes(found.detections.query_xyz.detach(), scene, proposal)[:, None]
        return self.mlp(torch.cat([places(inputs[..., :3], own, _middle(found, scene)), inputs[..., 3:]], -1))


class ObjectTokens(nn.Module):
    """A token for each of the likeliest boxes: its class and size, and how it relates to the object."""

    def __init__(self, count: int, classes: int, width: int) -> None:
        super().__init__()
        self.count = count
        self.mlp = MLP([PLACE_CHANNELS + 3 + 3 + classes, 2 * width, width], width)

    def forward(self, found: DetectorOutput, scene: Tensor, proposal: Tensor) -> tuple[Tensor, Tensor]:
        """The (C, count, width) tokens, and the (C, count, 3) centres of their boxes."""
        boxes = found.detections
        likeliest = _likeliest(boxes, self.count)[scene]
        table = torch.cat([boxes.center, boxes.size, boxes.class_prob], -1).detach()
        (center, size, prob), (own_center, own_size, own_prob) = (
            ops.index_scenes(table, scene[:, None], rows).tensor_split([3, 6], -1)
            for rows in (likeliest, proposal[:, None])
        )
        gap = gaps(center, size, own_center, own_size)
        relation = torch.stack([gap, (prob * own_prob).sum(-1), (likeliest == proposal[:, None]).float()], -1)
        place = places(center, own_center, _middle(found, scene))
        return self.mlp(torch.cat([place, relation, size, prob], -1)), center
