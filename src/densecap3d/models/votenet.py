"""VoteNet (Qi et al., ICCV 2019) as Scan2Cap and SpaCap3D use it, with axis-aligned boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor

from densecap3d import ops
from densecap3d.models.layers import MLP
from densecap3d.models.parts import Backbone, Detector, Parts, Scene, Tokens, VoteOutput
from densecap3d.models.pointnet import Cloud, FeaturePropagation, SetAbstraction, Voting
from densecap3d.structures.batch import Groups
from densecap3d.structures.detections import Detections
from densecap3d.structures.errors import InputError, require_positive
from densecap3d.structures.inputs import Grouping

# Scan2Cap's mean size of each class, against which the published detectors predict.
MEAN_SIZES = {
    "cabinet": (0.77504910, 0.94897728, 0.96542059),
    "bed": (1.86903267, 1.83214712, 1.19222992),
    "chair": (0.61214778, 0.61928731, 0.70480848),
    "sofa": (1.44113898, 1.60452036, 0.83652295),
    "table": (1.04780726, 1.20164188, 0.63457007),
    "door": (0.56101232, 0.60847217, 1.71950401),
    "window": (1.07894895, 0.82033996, 1.16921199),
    "bookshelf": (0.84171092, 1.35047945, 1.68989250),
    "picture": (0.23051737, 0.47640499, 0.56569256),
    "counter": (1.45484899, 1.97119895, 0.28643280),
    "desk": (1.07858031, 1.53705113, 0.86501906),
    "curtain": (1.43119644, 0.76923111, 1.64982673),
    "refrigerator": (0.62969194, 0.70871287, 1.31433587),
    "shower curtain": (0.43925034, 0.41569594, 1.70002748),
    "toilet": (0.58504462, 0.57878438, 0.72029611),
    "sink": (0.51158693, 0.50960673, 0.31287360),
    "bathtub": (1.17320759, 1.05987140, 0.51812528),
    "others": (0.43294385, 0.51933507, 0.48437456),
}


@dataclass(frozen=True)
class VoteNetConfig:
    """The detector's shape. The defaults are the paper's.

    Args:
        width: Channels of a proposal. The backbone's layers have half, the same and twice as many.
        level1: The first grouping of the backbone.
        level2: The second, whose centres are the seeds that vote.
        level3: The third.
        level4: The fourth.
        proposals: The grouping that turns votes into proposals.
    """

    width: int = 128
    level1: Grouping = Grouping(2048, 0.2, 64)
    level2: Grouping = Grouping(1024, 0.4, 32)
    level3: Grouping = Grouping(512, 0.8, 16)
    level4: Grouping = Grouping(256, 1.2, 16)
    proposals: Grouping = Grouping(256, 0.3, 16)

    def __post_init__(self) -> None:
        require_positive(self, "width")
        if not self.level1.centers >= self.level2.centers >= self.level3.centers >= self.level4.centers >= 3:
            raise InputError("each level must have 3 centers or more, and no more than the one before")

    def build(self, channels: int, classes: Sequence[str], parts: Parts) -> Detector:
        """VoteNet on PointNet++, or the ones that are handed in."""
        backbone = parts.backbone(channels) if parts.backbone else PointNet2(channels, self)
        if parts.detector:
            return parts.detector(backbone, classes)
        return VoteNet(backbone, classes, self.width, self.proposals)


class PointNet2(Backbone):
    """PointNet++: four set abstractions, and two propagations back to the second."""

    farthest_first = True

    def __init__(self, channels: int, config: VoteNetConfig = VoteNetConfig()) -> None:
        super().__init__()
        width, wide = config.width, 2 * config.width
        self.width, self.grouping = wide, config.level1
        self.level1 = SetAbstraction(config.level1, channels - 3, [width // 2, width // 2, width])
        self.level2 = SetAbstraction(config.level2, width, [width, width, wide])
        self.level3 = SetAbstraction(config.level3, wide, [width, width, wide])
        self.level4 = SetAbstraction(config.level4, wide, [width, width, wide])
        self.up3, self.up2 = (FeaturePropagation([2 * wide, wide, wide]) for _ in range(2))

    def forward(self, points: Tensor, groups: Groups | None) -> Tokens:
        """(B, N, channels) -> (B, level2.centers, 2 x width)."""
        first, rows = self.level1.sample(Cloud(points[..., :3].contiguous(), points[..., 3:]), groups)
        second = self.level2(first)
        third = self.level3(second)
        seeds = self.up2(self.up3(self.level4(third), third), second)
        return Tokens(rows[:, : seeds.xyz.shape[1]], seeds.features)


@dataclass(frozen=True)
class VoteNetOutput(VoteOutput):
    """VoteNet's output."""

    head: dict[
        str, Tensor
    ]  # the head's (B, P, channels) outputs by name; size_residual is (B, P, classes, 3)
    mean_sizes: Tensor  # (classes, 3)
    signed_size: Tensor  # (B, P, 3) as decoded, which can be negative


class VoteNet(Detector):
    """Tokens vote for object centres, and each cluster of votes gives a box.

    Args:
        backbone: Gives the tokens.
        classes: Their names. A class that ScanRefer lacks starts from the mean size of its "others".
        width: Channels of a proposal.
        proposals: The grouping that turns votes into proposals.
    """

    mean_sizes: Tensor

    def __init__(
        self,
        backbone: Backbone,
        classes: Sequence[str],
        width: int = 128,
        proposals: Grouping = VoteNetConfig.proposals,
    ) -> None:
        super().__init__(backbone, width, proposals.centers)
        # Axis-aligned boxes need no heading, but published files hold its two channels.
        self.outputs = {"objectness": 2, "shift": 3, "heading_class": 1, "heading_residual": 1}
        self.outputs |= {
            "size_class": len(classes),
            "size_residual": 3 * len(classes),
            "semantic": len(classes),
        }
        self.voting = Voting(backbone.width)
        self.gather_votes = SetAbstraction(proposals, backbone.width, [width] * 3)
        self.head = MLP([width] * 3, sum(self.outputs.values()))
        sizes = [MEAN_SIZES.get(name, MEAN_SIZES["others"]) for name in classes]
        self.register_buffer("mean_sizes", torch.tensor(sizes), persistent=False)

    def forward(self, scene: Scene, for_loss: bool) -> VoteNetOutput:
        """(B, S) tokens -> (B, P) boxes."""
        votes = self.voting(scene.tokens)
        (xyz, features), _ = self.gather_votes.sample(votes)
        outputs = ops.full_precision(self.head(features)).split(list(self.outputs.values()), -1)
        head = dict(zip(self.outputs, outputs, strict=True))
        head["size_residual"] = rearrange(
            head["size_residual"], "b p (classes xyz) -> b p classes xyz", xyz=3
        )
        size_class = head["size_class"].argmax(-1)
        residual = head["size_residual"].take_along_dim(size_class[..., None, None], 2).squeeze(2)
        size = self.mean_sizes[size_class] * (1 + residual)
        detections = Detections(
            center=xyz + head["shift"],
            size=size.abs(),
            objectness=head["objectness"].softmax(-1)[..., 1],
            class_prob=head["semantic"].softmax(-1),
            foreground=head["objectness"][..., 1] > head["objectness"][..., 0],
            query_xyz=xyz,
        )
        return VoteNetOutput(
            detections, scene, features, scene.tokens.features, votes.xyz, head, self.mean_sizes, size
        )
