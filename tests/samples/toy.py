"""The model that the docs of the first release showed, which must keep running as it is."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from densecap3d.losses.hungarian import MatchingCost, match, set_losses
from densecap3d.models.attention import BlockSpec
from densecap3d.models.language import CaptionDecoder, Prompt
from densecap3d.models.network import Found, Network
from densecap3d.models.pointnet import Cloud, SetAbstraction
from densecap3d.structures.detections import Detections
from densecap3d.structures.inputs import Grouping
from densecap3d.training import CaptioningModule


@dataclass(frozen=True)
class ToyFound(Found):
    logits: Tensor
    features: Tensor


class Toy(Network[ToyFound]):
    grouping = Grouping(centers=32, radius=0.8, neighbors=16)

    def __init__(self, width: int, channels: int, words: int):
        super().__init__()
        pool = SetAbstraction(self.grouping, channels - 3, [width, width])
        self.detector = nn.ModuleDict({"pool": pool, "head": nn.Linear(width, 19 + 3 + 3)})
        if words:
            spec = BlockSpec(width, heads=2, hidden=width, dropout=0.1)
            self.decoder = CaptionDecoder(spec, 1, words, length=20, cross=False, tied=True)

    def detect(self, points, groups=None, *, for_loss=False):
        (xyz, features), _ = self.detector.pool.sample(Cloud(points[..., :3], points[..., 3:]), groups)
        logits, shift, size = self.detector.head(features).float().split([19, 3, 3], -1)
        prob = logits.softmax(-1)
        objectness = 1 - prob[..., -1]
        boxes = Detections(xyz + shift, size.exp(), objectness, prob[..., :-1], objectness > 0.5, xyz)
        return ToyFound(boxes, logits, features)

    def prompt(self, found, scene, proposal):
        return Prompt(self.decoder.place(found.features[scene, proposal, None], 0))


class ToyModule(CaptioningModule):
    def __init__(self, width: int = 32, **kwargs):
        super().__init__(**kwargs)
        self.width = width

    def build_network(self, channels, words):
        return Toy(self.width, channels, words)

    def detection_losses(self, found, batch):
        layer = found.logits[None], found.detections.center[None], found.detections.size[None]
        matched = match(*layer, batch, MatchingCost())
        return set_losses(*layer, torch.ones_like(batch.center[:, :1]), batch, matched, 0.25), matched[0]
