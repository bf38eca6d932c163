"""Features of boxes, and of an object among its neighbours, for a captioner that reads no shapes."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densecap3d import ops
from densecap3d.models.attention import BlockSpec
from densecap3d.models.layers import MLP, projector
from densecap3d.models.parts import Found
from densecap3d.models.pointnet import Cloud
from densecap3d.models.surroundings import PLACE_CHANNELS, gaps, places
from densecap3d.structures.batch import Boxes
from densecap3d.structures.detections import Detections
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import FLOOR_QUANTILE

MARGIN = 0.02  # metres around a box within which a point is still its own, and twice that above the floor
POINT_WIDTH = 32
SHAPE_CHANNELS = 11
COLOR_CHANNELS = 5
RELATION_CHANNELS = PLACE_CHANNELS + 11
WALL_CHANNELS = 6
SAME_OBJECT = 0.5
"""The IoU above which two boxes are taken for proposals of one object."""


@dataclass(frozen=True)
class BoxOutput(Found):
    """Boxes with a feature each. Only those in the `foreground` can be another's neighbour."""

    features: Tensor  # (B, K, width)
    middle: Tensor  # (B, 1, 3) of the room
    to_wall: Tensor | None = None  # (B, K, 3) the direction from each box to its nearest wall


class BoxEncoder(nn.Module):
    """A feature for each box: its class, its size and place in the room, and the colours in it.

    The points' positions only say which box they are in, so a model that has seen generated shapes can read
    real ones. Nothing changes when the room is moved, or turned by a quarter.
    """

    def __init__(self, channels: int, classes: int, width: int) -> None:
        super().__init__()
        self.classes = classes
        self.colors = MLP([channels - 3, POINT_WIDTH, POINT_WIDTH], norm=False)
        self.mlp = projector(classes + SHAPE_CHANNELS + POINT_WIDTH, width)

    def forward(self, points: Tensor, boxes: Detections) -> BoxOutput:
        """(B, N, channels) points and (B, K) boxes -> (B, K, width) features."""
        xyz = points[..., :3]
        low, high = xyz.amin(1, keepdim=True), xyz.amax(1, keepdim=True)
        floor = _floor(xyz)
        # Colours spread by about 0.2, and the 8 brings their small differences in hue within reach.
        colors = point_weights(xyz, floor, boxes) @ self.colors(8 * points[..., 3:])
        shape = _shape(boxes, low, high, floor)
        features = self.mlp(torch.cat([3 * boxes.class_prob, shape, colors], -1))
        return BoxOutput(boxes, features, (low + high) / 2)

    def encode(self, points: Tensor, boxes: Boxes) -> BoxOutput:
        """The same for given boxes."""
        return self(points, as_detections(boxes, self.classes))


class LabelEncoder(nn.Module):
    """A feature for each box from its class, its size and place, one colour and any feature vector.

    The room is the extent of the boxes, so points serve only to colour the boxes that have no colour.

    Args:
        classes: How many classes there are.
        width: Channels of a box's feature.
        color: Whether it reads colours.
        features: The length of each box's feature vector; 0 to read none.
    """

    def __init__(self, classes: int, width: int, color: bool, features: int) -> None:
        super().__init__()
        self.classes, self.reads_color, self.feature_width = classes, color, features
        self.labels = nn.Embedding(classes, width)
        nn.init.normal_(self.labels.weight, std=0.3)
        self.mlp = projector(SHAPE_CHANNELS + (COLOR_CHANNELS if color else 0), width)
        if features:
            self.vectors = nn.Sequential(nn.LayerNorm(features), projector(features, width))

    def encode(self, points: Tensor, boxes: Boxes) -> BoxOutput:
        """(B, N, channels) points, of which there may be none, and (B, K) boxes -> (B, K, width) features."""
        detections = as_detections(boxes, self.classes)
        in_room = _room_boxes(detections.foreground)[..., None]  # (B, K, 1)
        bottom, top = ops.bounds(boxes.center, boxes.size)
        low = bottom.masked_fill(~in_room, torch.inf).amin(1, keepdim=True)  # (B, 1, 3)
        high = top.masked_fill(~in_room, -torch.inf).amax(1, keepdim=True)

        channels = [_shape(detections, low, high, floor=low[..., 2])]
        if self.reads_color:
            channels.append(_color_contrasts(self._colors(points, boxes, detections), in_room))
        features = self.labels(boxes.label) + self.mlp(torch.cat(channels, -1))
        if self.feature_width:
            features = features + self.vectors(self._feature_vectors(boxes))
        return BoxOutput(detections, features, (low + high) / 2, _to_nearest_wall(detections, low, high))

    def _colors(self, points: Tensor, boxes: Boxes, detections: Detections) -> Tensor:
        """(B, K, 3) the boxes' own colours, or else the mean of the points in each."""
        if boxes.color is not None:
            return boxes.color
        if points.shape[1]:
            xyz = points[..., :3]
            return point_weights(xyz, _floor(xyz), detections) @ points[..., 3:6]
        if boxes.mask.any():
            raise InputError("the model reads colours, but there are no points, and the boxes have no color")
        return torch.zeros_like(boxes.center)

    def _feature_vectors(self, boxes: Boxes) -> Tensor:
        """(B, K, feature_width)."""
        width = 0 if boxes.features is None else boxes.features.shape[-1]
        if boxes.features is not None and width == self.feature_width:
            return boxes.features
        if boxes.mask.any():
            raise InputError(f"the model reads {self.feature_width} features a box, but these have {width}")
        return boxes.center.new_zeros(*boxes.mask.shape, self.feature_width)


def _floor(xyz: Tensor) -> Tensor:
    """The (B, 1) height of the floor under (B, N, 3) points."""
    return xyz[..., 2].topk(int(FLOOR_QUANTILE * xyz.shape[1]) + 1, largest=False).values[:, -1:]


def _room_boxes(foreground: Tensor) -> Tensor:
    """The (B, K) boxes that span a room: those in the foreground, or the first slot if there are none."""
    first = torch.arange(foreground.shape[1], device=foreground.device) == 0
    return foreground | (first & ~foreground.any(1, keepdim=True))


def _shape(boxes: Detections, low: Tensor, high: Tensor, floor: Tensor) -> Tensor:
    """(B, K, SHAPE_CHANNELS) sizes and places in a room from (B, 1, 3) `low` to `high`."""
    size = boxes.size
    bottom, top = ops.bounds(boxes.center, size)
    sides = torch.cat([size[..., :2].sort().values, size[..., 2:]], -1)
    heights = torch.stack([bottom[..., 2], top[..., 2]], -1) - floor[..., None]
    walls = torch.minimum(bottom - low, high - top)[..., :2].sort().values.clamp(min=0)
    room = (high - low)[..., :2].sort().values.expand_as(walls)
    return torch.cat([_log(sides), heights, _log(walls), torch.exp(-4 * walls), _log(room) / 2], -1)


def _color_contrasts(colors: Tensor, in_room: Tensor) -> Tensor:
    """(B, K, COLOR_CHANNELS) brightness, hue, and brightness against the room's, each spread by about 1."""
    brightness = colors.mean(-1, keepdim=True)
    room_brightness = (brightness * in_room).sum(1, keepdim=True) / in_room.sum(1, keepdim=True)
    return torch.cat([5 * brightness, 20 * (colors - brightness), 5 * (brightness - room_brightness)], -1)


def _to_nearest_wall(boxes: Detections, low: Tensor, high: Tensor) -> Tensor:
    """(B, K, 3) unit vectors. In a corner, that is the wall along which the box is longer."""
    reach = 0.2 * boxes.size
    distances = torch.cat([(boxes.center - reach - low)[..., :2], (high - boxes.center - reach)[..., :2]], -1)
    axes = torch.eye(3, device=low.device, dtype=low.dtype)[:2]
    return torch.cat([-axes, axes])[distances.argmin(-1)]


def as_detections(boxes: Boxes, classes: int) -> Detections:
    """Given boxes as those of a detector that is sure of them."""
    center, size, mask = boxes.center, boxes.size, boxes.mask
    class_prob = boxes.label[..., None] == torch.arange(classes, device=center.device)
    foreground = mask if boxes.neighbor is None else boxes.neighbor
    return Detections(center, size, mask.to(size.dtype), class_prob.to(size.dtype), foreground, center)


@torch.no_grad()
def point_weights(xyz: Tensor, floor: Tensor, boxes: Detections) -> Tensor:
    """The (B, K, N) weight of (B, N, 3) points in each box's mean. A box without points has only zeros.

    Points of the (B, 1) floor count for no box. A point in several boxes counts most for the smallest and
    likeliest, so a pillow does not colour its bed.
    """
    low, high = ops.bounds(boxes.center, boxes.size + 2 * MARGIN)
    inside = (xyz[..., 2] > floor + 2 * MARGIN)[:, None]
    for axis, values in enumerate(xyz.mT.contiguous().split(1, 1)):
        inside = inside & (values.clamp(low[..., axis, None], high[..., axis, None]) == values)
    weights = inside.to(xyz.dtype).mul_((boxes.objectness / (high - low).prod(-1))[..., None])
    for axis in (1, 2):  # a point is shared out among its boxes, and then each box's weights add up to 1
        weights /= weights.sum(axis, keepdim=True).clamp(min=1e-9)
    return weights


class NeighborEncoder(nn.Module):
    """An object and the boxes nearest to it, each with how it relates to the object, attend to each other.

    With `walls`, it also sees them as someone does who faces the object's wall, and it passes over the
    object's duplicates. It then needs the output of a `LabelEncoder`.
    """

    def __init__(
        self, count: int, width: int, heads: int, dropout: float, layers: int = 1, *, walls: bool = False
    ) -> None:
        super().__init__()
        self.count, self.walls = count, walls
        self.relations = projector(RELATION_CHANNELS + (WALL_CHANNELS if walls else 0), width)
        self.blocks = BlockSpec(width, heads, 2 * width, dropout).stack(layers)
        self.norm = nn.LayerNorm(width)

    def forward(self, found: BoxOutput, scene: Tensor, box: Tensor) -> Cloud:
        """(C,) scenes and boxes -> (C, count, width) tokens at their boxes, the object's own first."""
        boxes, scenes = found.detections, scene[:, None]
        rows, present = self._nearest(boxes, scene, box)
        center, size = boxes.center[scenes, rows], boxes.size[scenes, rows]
        own_center, own_size = center[:, :1], size[:, :1]

        place = places(center, own_center, found.middle[scene])
        bearing = F.normalize(place[..., :3], dim=-1, eps=0.05)
        (low, high), (own_low, own_high) = ops.bounds(center, size), ops.bounds(own_center, own_size)
        shared = (torch.minimum(high, own_high) - torch.maximum(low, own_low)).clamp(min=0)
        covers = [(shared / (one + MARGIN))[..., :2].prod(-1) for one in (size, own_size)]  # seen from above
        stacked = [(4 * step[..., 2]).tanh() for step in (low - own_high, own_low - high)]
        gap, class_prob = gaps(center, size, own_center, own_size), boxes.class_prob[scenes, rows]
        alike, itself = (class_prob * class_prob[:, :1]).sum(-1), (rows == box[:, None]).to(gap.dtype)
        scalars = torch.stack([*covers, *stacked, _log(gap), torch.exp(-4 * gap), alike, 3 * itself], -1)

        relations = [place, bearing, scalars]
        if self.walls:
            assert found.to_wall is not None
            relations.append(_facing_wall(center, size, found.to_wall[scene, box, None]))

        tokens = ops.index_scenes(found.features, scenes, rows)
        tokens = (tokens + self.relations(torch.cat(relations, -1))) * present[..., None]
        for block in self.blocks:
            tokens = block(tokens)
        return Cloud(center, self.norm(tokens))

    def _nearest(self, boxes: Detections, scene: Tensor, box: Tensor) -> tuple[Tensor, Tensor]:
        """The (C, count) boxes by their gap to each object, and which slots the room fills."""
        center, size = boxes.center[scene], boxes.size[scene]
        own_center, own_size = boxes.center[scene, box, None], boxes.size[scene, box, None]
        # The centres settle the order of the boxes that touch it.
        distance = gaps(center, size, own_center, own_size) + 0.1 * (center - own_center).norm(dim=-1)
        hidden = ~boxes.foreground[scene]
        if self.walls:
            hidden = hidden | (ops.box_iou(center, size, own_center, own_size) > SAME_OBJECT)
        distance = distance.masked_fill(hidden, torch.inf).scatter(1, box[:, None], -1)
        distance, rows = F.pad(distance, (0, self.count), value=torch.inf).topk(self.count, largest=False)
        present = distance < torch.inf
        return rows.where(present, box[:, None]), present


def _facing_wall(center: Tensor, size: Tensor, to_wall: Tensor) -> Tensor:
    """(C, L, WALL_CHANNELS) for someone who looks at the first of (C, L, 3) boxes along (C, 1, 3) `to_wall`.

    The channels: how far behind and left of that box each is, the direction of this, its depth and its width.
    """
    own_center = center[:, :1]
    offset = places(center, own_center, own_center - to_wall)[..., :2]
    depth = (size * to_wall.abs()).sum(-1, keepdim=True)
    width = size[..., :2].sum(-1, keepdim=True) - depth
    return torch.cat([offset, F.normalize(offset, dim=-1, eps=0.05), _log(depth), _log(width)], -1)


def _log(metres: Tensor) -> Tensor:
    """log(x + 0.05), with x in metres."""
    return (metres + 0.05).log()
