"""The contracts of a backbone and of a detector, which a config can hand to any model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from densecap3d import ops
from densecap3d.models.captioner import Captioner
from densecap3d.models.pointnet import Cloud
from densecap3d.structures.batch import Groups
from densecap3d.structures.detections import Detections
from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import Grouping


class Tokens(NamedTuple):
    """A backbone's output."""

    rows: Tensor  # (B, S) the input point that each token stands on
    features: Tensor  # (B, S, width)


@dataclass(frozen=True)
class Scene:
    """A batch of scenes as S tokens each, in farthest-point order: any first few spread over the room."""

    tokens: Cloud
    rows: Tensor  # (B, S) the input point that each token stands on
    inputs: Tensor  # (B, S, channels) that point
    low: Tensor  # (B, 1, 3) the scene's lowest corner
    extent: Tensor  # (B, 1, 3)
    points: Tensor  # (B, N, channels) all of the input

    def normalised(self, xyz: Tensor) -> Tensor:
        """(B, N, 3) positions as shares of the scene, from 0 to 1."""
        return (xyz - self.low) / self.extent

    def require(self, count: int, setting: str) -> None:
        """Refuse a setting that asks for more tokens than there are."""
        if count > self.rows.shape[1]:
            raise InputError(f"{setting} is {count}, but the backbone gives only {self.rows.shape[1]} tokens")


class Backbone(nn.Module, ABC):
    """Points to tokens, in any order. Its constructor first takes the number of input channels."""

    width: int
    """Channels of a token."""
    grouping: Grouping | None = None
    """The first sampling and grouping, if there is one for the loader's workers to do ahead."""
    farthest_first: ClassVar[bool] = False
    """Whether the tokens come in farthest-point order already."""

    @abstractmethod
    def forward(self, points: Tensor, groups: Groups | None) -> Tokens:
        """(B, N, channels) points, xyz first, and the outcome of `grouping` if it is at hand."""

    def encode(self, points: Tensor, groups: Groups | None) -> Scene:
        """The tokens as detectors and caption heads read them."""
        rows, features = self(points, groups)
        xyz = points[..., :3].contiguous()
        if not self.farthest_first:
            order = ops.farthest_point_sample(ops.batched_gather(xyz, rows), rows.shape[1])
            rows, features = rows.gather(1, order), ops.batched_gather(features, order)
        inputs, low = ops.batched_gather(points, rows), xyz.amin(1, keepdim=True)
        extent = (xyz.amax(1, keepdim=True) - low).clamp(min=0.1)
        return Scene(Cloud(inputs[..., :3].contiguous(), features), rows, inputs, low, extent, points)


@dataclass(frozen=True)
class Found:
    """What a network finds. Each adds what its losses and its caption head read."""

    detections: Detections


@dataclass(frozen=True)
class DetectorOutput(Found):
    """What every `Detector` gives."""

    scene: Scene
    features: Tensor  # (B, P, width) of each proposal
    memory: Tensor  # (B, S, memory_width) the scene's tokens as the detector read them


@dataclass(frozen=True)
class VoteOutput(DetectorOutput):
    """The output of a detector that votes."""

    votes: Tensor  # (B, S, 3) where each token puts the centre of its object


class Detector(nn.Module, ABC):
    """Tokens to boxes. A subclass's constructor first takes the backbone and the names of the classes.

    Args:
        backbone: Gives the tokens.
        width: Channels of a proposal's feature.
        proposals: How many boxes a scene gets.
    """

    def __init__(self, backbone: Backbone, width: int, proposals: int) -> None:
        super().__init__()
        self.backbone, self.width, self.proposals = backbone, width, proposals
        self.memory_width = backbone.width

    @abstractmethod
    def forward(self, scene: Scene, for_loss: bool) -> DetectorOutput:
        """P proposals for each of B scenes. `for_loss` asks for what only training needs, too."""


@dataclass(frozen=True)
class Parts:
    """Constructors that take the place of a model's own."""

    backbone: Callable[[int], Backbone] | None = None
    detector: Callable[[Backbone, Sequence[str]], Detector] | None = None
    captioner: Callable[[int, int], Captioner] | None = None
