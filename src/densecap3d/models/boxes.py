"""The box captioner: it is given boxes and their classes, and reads the colours of the points in them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densecap3d import ops
from densecap3d.models.attention import BlockSpec
from densecap3d.models.captioner import Captioner, Prompt
from densecap3d.models.language import gpt2_decoder
from densecap3d.models.layers import MLP, projector
from densecap3d.models.network import Architecture, Network
from densecap3d.models.parts import Found, Parts
from densecap3d.models.pointnet import Cloud
from densecap3d.models.surroundings import PLACE_CHANNELS, gaps, places
from densecap3d.structures.batch import Boxes, Groups
from densecap3d.structures.detections import Detections
from densecap3d.structures.errors import InputError, require_positive, require_rates
from densecap3d.structures.scan import FLOOR_QUANTILE

MARGIN = 0.02  # metres around a box within which a point is still its own, and twice that above the floor
POINT_WIDTH = 32
SHAPE_CHANNELS, RELATION_CHANNELS = 11, PLACE_CHANNELS + 11


@dataclass(frozen=True)
class BoxEncoderConfig:
    """The shape of the part that stands in a detector's place.

    Args:
        width: Channels of a box's feature, and of every later token.
    """

    width: int = 128


@dataclass(frozen=True)
class BoxCaptionerConfig(Architecture):
    """The network's shape.

    Args:
        detector: The encoder of single boxes.
        heads: Attention heads.
        dropout: Dropout in the transformer blocks.
        neighbors: How many boxes an object's caption is written from: its own, and the nearest.
        encoder_layers: Layers of self-attention among those.
        caption_layers: Layers of the caption decoder.
        caption_hidden: Its feed-forward width.
        caption_length: The most tokens in a caption, `eos` included.
    """

    free = (*Architecture.free, "neighbors")
    replaced: ClassVar = {"captioner": ("caption_*",)}

    detector: BoxEncoderConfig = BoxEncoderConfig()
    heads: int = 4
    dropout: float = 0.0
    neighbors: int = 16
    encoder_layers: int = 1
    caption_layers: int = 2
    caption_hidden: int = 256
    caption_length: int = 32

    def __post_init__(self) -> None:
        require_positive(self, "heads", "neighbors", "encoder_layers")
        require_positive(self, "caption_layers", "caption_hidden", "caption_length")
        require_rates(self, "dropout")
        if (width := self.detector.width) < 1 or width % (2 * self.heads):
            raise InputError(f"the width, {width}, must be a multiple of twice the {self.heads} heads")

    def build(self, channels: int, vocab_size: int, classes: Sequence[str], parts: Parts) -> "BoxCaptioner":
        if parts.backbone or parts.detector:
            raise InputError("the box captioner takes no backbone and no detector: it is given its boxes")
        if channels == 3:
            raise InputError("the box captioner needs a channel beside xyz: set model.features.color")
        width = self.detector.width
        encoder = BoxEncoder(channels, len(classes), width)
        if not vocab_size:
            return BoxCaptioner(encoder)
        prompter = NeighborEncoder(self.neighbors, width, self.heads, self.dropout, self.encoder_layers)
        if parts.captioner:
            return BoxCaptioner(encoder, prompter, parts.captioner(width, vocab_size))
        spec = BlockSpec(width, self.heads, self.caption_hidden, self.dropout)
        decoder = gpt2_decoder(spec, self.caption_layers, vocab_size, self.caption_length, cross=True)
        return BoxCaptioner(encoder, prompter, decoder)


@dataclass(frozen=True)
class BoxOutput(Found):
    """Boxes with a feature each. Only those in the `foreground` can be another's neighbour."""

    features: Tensor  # (B, K, width)
    middle: Tensor  # (B, 1, 3) of the room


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
        xyz, center, size = points[..., :3], boxes.center, boxes.size
        low, high = xyz.amin(1, keepdim=True), xyz.amax(1, keepdim=True)
        floor = xyz[..., 2].topk(int(FLOOR_QUANTILE * xyz.shape[1]) + 1, largest=False).values[:, -1:]
        # Colours spread by about 0.2, and the 8 brings their small differences in hue within reach.
        colors = point_weights(xyz, floor, boxes) @ self.colors(8 * points[..., 3:])

        bottom, top = ops.bounds(center, size)
        sides = torch.cat([size[..., :2].sort().values, size[..., 2:]], -1)
        heights = torch.stack([bottom[..., 2], top[..., 2]], -1) - floor[..., None]
        walls = torch.minimum(bottom - low, high - top)[..., :2].sort().values.clamp(min=0)
        room = (high - low)[..., :2].sort().values.expand_as(walls)
        shape = torch.cat([_log(sides), heights, _log(walls), torch.exp(-4 * walls), _log(room) / 2], -1)

        features = self.mlp(torch.cat([3 * boxes.class_prob, shape, colors], -1))
        return BoxOutput(boxes, features, (low + high) / 2)


def as_detections(boxes: Boxes, classes: int) -> Detections:
    """Given boxes as those of a detector that is sure of them."""
    center, size, label, mask = boxes
    class_prob = label[..., None] == torch.arange(classes, device=label.device)
    return Detections(center, size, mask.to(size.dtype), class_prob.to(size.dtype), mask, center)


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
    """An object and the boxes nearest to it, each with how it relates to the object, attend to each other."""

    def __init__(self, count: int, width: int, heads: int, dropout: float, layers: int = 1) -> None:
        super().__init__()
        self.count = count
        self.relations = projector(RELATION_CHANNELS, width)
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

        tokens = ops.index_scenes(found.features, scenes, rows)
        tokens = (tokens + self.relations(torch.cat([place, bearing, scalars], -1))) * present[..., None]
        for block in self.blocks:
            tokens = block(tokens)
        return Cloud(center, self.norm(tokens))

    def _nearest(self, boxes: Detections, scene: Tensor, box: Tensor) -> tuple[Tensor, Tensor]:
        """The (C, count) boxes by their gap to each object, and which slots the room fills."""
        center, size = boxes.center[scene], boxes.size[scene]
        own_center, own_size = boxes.center[scene, box, None], boxes.size[scene, box, None]
        # The centres settle the order of the boxes that touch it.
        distance = gaps(center, size, own_center, own_size) + 0.1 * (center - own_center).norm(dim=-1)
        distance = distance.masked_fill(~boxes.foreground[scene], torch.inf).scatter(1, box[:, None], -1)
        distance, rows = F.pad(distance, (0, self.count), value=torch.inf).topk(self.count, largest=False)
        present = distance < torch.inf
        return rows.where(present, box[:, None]), present


class BoxCaptioner(Network[BoxOutput]):
    """Given boxes to captions.

    Args:
        detector: Gives each box a feature. It finds none itself.
        prompter: Describes an object by the boxes around it.
        decoder: Writes the words.
    """

    needs_boxes = True

    def __init__(
        self, detector: BoxEncoder, prompter: NeighborEncoder | None = None, decoder: Captioner | None = None
    ) -> None:
        super().__init__()
        self.detector = detector
        if prompter and decoder:
            self.prompter, self.decoder = prompter, decoder

    def detect(self, points: Tensor, groups: Groups | None = None, *, for_loss: bool = False) -> BoxOutput:
        raise InputError(
            "the box captioner finds no objects itself: name a model that does with --detector, "
            "or give the boxes with --boxes"
        )

    def locate(self, points: Tensor, groups: Groups | None, boxes: Boxes) -> tuple[BoxOutput, Tensor]:
        """Each box stands for itself."""
        slots = torch.arange(boxes.mask.shape[1], device=points.device)
        return self.detector(points, as_detections(boxes, self.detector.classes)), slots.expand_as(boxes.mask)

    def prompt(self, found: BoxOutput, scene: Tensor, proposal: Tensor) -> Prompt:
        tokens = self.prompter(found, scene, proposal).features
        return Prompt(self.decoder.place(tokens[:, :1], 0), tokens)


def _log(metres: Tensor) -> Tensor:
    """A scale on which 5 cm matter to a cup and not to a bed."""
    return (metres + 0.05).log()
