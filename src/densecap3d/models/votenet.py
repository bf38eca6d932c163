"""VoteNet (Qi et al., ICCV 2019) as Scan2Cap and SpaCap3D use it, with axis-aligned boxes."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from densecap3d.models.layers import MLP, full_precision, take
from densecap3d.models.network import Voted
from densecap3d.models.pointnet import Cloud, FeaturePropagation, SetAbstraction, Voting
from densecap3d.structures.batch import Groups
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.detections import Detections
from densecap3d.structures.errors import InputError, require_positive
from densecap3d.structures.inputs import Grouping

# Scan2Cap's mean size of each class, against which the published detectors predict.
MEAN_SIZES = (
    (0.77504910, 0.94897728, 0.96542059),
    (1.86903267, 1.83214712, 1.19222992),
    (0.61214778, 0.61928731, 0.70480848),
    (1.44113898, 1.60452036, 0.83652295),
    (1.04780726, 1.20164188, 0.63457007),
    (0.56101232, 0.60847217, 1.71950401),
    (1.07894895, 0.82033996, 1.16921199),
    (0.84171092, 1.35047945, 1.68989250),
    (0.23051737, 0.47640499, 0.56569256),
    (1.45484899, 1.97119895, 0.28643280),
    (1.07858031, 1.53705113, 0.86501906),
    (1.43119644, 0.76923111, 1.64982673),
    (0.62969194, 0.70871287, 1.31433587),
    (0.43925034, 0.41569594, 1.70002748),
    (0.58504462, 0.57878438, 0.72029611),
    (0.51158693, 0.50960673, 0.31287360),
    (1.17320759, 1.05987140, 0.51812528),
    (0.43294385, 0.51933507, 0.48437456),
)
# The head's channels. Axis-aligned boxes need no heading, but published files hold its two channels.
HEAD = {
    "objectness": 2,
    "shift": 3,
    "heading_class": 1,
    "heading_residual": 1,
    "size_class": len(CLASSES),
    "size_residual": 3 * len(CLASSES),
    "semantic": len(CLASSES),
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


@dataclass(frozen=True)
class VoteNetFound(Voted):
    head: dict[str, Tensor]  # the (B, P, channels) outputs named in HEAD
    mean_sizes: Tensor  # (classes, 3)
    signed_size: Tensor  # (B, P, 3) as decoded, which can be negative
    features: Tensor  # (B, P, width)


class VoteNet(nn.Module):
    """Points to a fixed number of box proposals."""

    mean_sizes: Tensor

    def __init__(self, config: VoteNetConfig, channels: int) -> None:
        super().__init__()
        width, wide = config.width, 2 * config.width
        self.level1 = SetAbstraction(config.level1, channels - 3, [width // 2, width // 2, width])
        self.level2 = SetAbstraction(config.level2, width, [width, width, wide])
        self.level3 = SetAbstraction(config.level3, wide, [width, width, wide])
        self.level4 = SetAbstraction(config.level4, wide, [width, width, wide])
        self.up3, self.up2 = (FeaturePropagation([2 * wide, wide, wide]) for _ in range(2))
        self.voting = Voting(wide)
        self.gather_votes = SetAbstraction(config.proposals, wide, [width] * 3)
        self.head = MLP([width] * 3, sum(HEAD.values()))
        self.register_buffer("mean_sizes", torch.tensor(MEAN_SIZES), persistent=False)

    def forward(self, points: Tensor, groups: Groups | None) -> VoteNetFound:
        first, rows = self.level1.sample(Cloud(points[..., :3].contiguous(), points[..., 3:]), groups)
        second = self.level2(first)
        third = self.level3(second)
        votes = self.voting(self.up2(self.up3(self.level4(third), third), second))
        (xyz, features), _ = self.gather_votes.sample(votes)

        head = dict(
            zip(HEAD, full_precision(self.head(features)).split(list(HEAD.values()), -1), strict=True)
        )
        size_class = head["size_class"].argmax(-1)
        size = self.mean_sizes[size_class] * (1 + residual_of(head, size_class))
        detections = Detections(
            center=xyz + head["shift"],
            size=size.abs(),
            objectness=head["objectness"].softmax(-1)[..., 1],
            class_prob=head["semantic"].softmax(-1),
            foreground=head["objectness"][..., 1] > head["objectness"][..., 0],
            query_xyz=xyz,
        )
        rows = rows[:, : second.xyz.shape[1]]
        return VoteNetFound(
            detections, rows, take(points, rows), votes.xyz, head, self.mean_sizes, size, features
        )


def residual_of(head: dict[str, Tensor], size_class: Tensor) -> Tensor:
    """Each proposal's (B, P, 3) size residual for the (B, P) class given."""
    return (
        head["size_residual"].unflatten(-1, (-1, 3)).take_along_dim(size_class[..., None, None], 2)[:, :, 0]
    )
