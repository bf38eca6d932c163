"""What training, evaluation and inference expect of a network."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from densecap3d import ops
from densecap3d.models.captioner import Captioner, Prompt
from densecap3d.models.layers import Linear
from densecap3d.models.parts import Found, Parts
from densecap3d.ops.precision import forward_pass
from densecap3d.structures.batch import Boxes, Groups
from densecap3d.structures.inputs import Grouping

__all__ = ["Architecture", "Found", "Network"]

FoundT = TypeVar("FoundT", bound=Found)


class Network(nn.Module, ABC, Generic[FoundT]):
    """A detector and, unless it is built without a vocabulary, the parts that caption its proposals.

    Its parts are its direct children. `detector` finds the boxes, and `decoder` writes the captions.
    """

    detector: Any
    decoder: Captioner
    grouping: Grouping | None = None
    """The first sampling and grouping, if there is one for the loader's workers to do ahead."""
    needs_boxes: ClassVar[bool] = False
    """Whether it only captions boxes that it is given."""

    def forward(self, points: Tensor, groups: Groups | None = None, *, for_loss: bool = False) -> FoundT:
        """Propose boxes for (B, N, channels) points."""
        return self.detect(points, groups, for_loss=for_loss)

    def detect(self, points: Tensor, groups: Groups | None = None, *, for_loss: bool = False) -> FoundT:
        """The work of `forward`. Override it if `detector` is no `Detector`."""
        return self.detector(self.detector.backbone.encode(points, groups), for_loss)

    @abstractmethod
    def prompt(self, found: FoundT, scene: Tensor, proposal: Tensor) -> Prompt:
        """The decoder's prompt for C >= 1 proposals, given as (C,) scene rows and (C,) proposal rows."""

    def locate(self, points: Tensor, groups: Groups | None, boxes: Boxes) -> tuple[FoundT, Tensor]:
        """What it takes to caption given (B, K) boxes: proposals, and the (B, K) one that stands for each.

        That is the proposal with the highest generalised IoU, as in training.
        """
        found = self(points, groups)
        own = found.detections.center[:, None], found.detections.size[:, None]
        overlap = ops.box_giou(boxes.center[:, :, None], boxes.size[:, :, None], *own)
        return found, overlap.nan_to_num(-1).argmax(2)

    def forward_pass(self, device: torch.device) -> AbstractContextManager[None]:
        """The context in which a step launches the fewest kernels."""
        casts = torch.is_autocast_enabled(device.type)
        return forward_pass(
            [one for one in self.modules() if isinstance(one, Linear)] if casts else [], device
        )


@dataclass(frozen=True)
class Architecture:
    """A dataclass of all the settings that shape a network. Those of its detector are under `detector`."""

    free: ClassVar[tuple[str, ...]] = ("*dropout", "*.centers", "*.neighbors", "caption_length")
    """Patterns of the settings that may change under trained weights, as they leave their meaning alone."""
    replaced: ClassVar[dict[str, tuple[str, ...]]] = {}
    """For each part that can be handed in, patterns of the settings that only the model's own reads."""

    def build(self, channels: int, vocab_size: int, classes: Sequence[str], parts: Parts) -> Network[Any]:
        """The network for this many input channels and words; its detector alone for 0 words."""
        raise NotImplementedError
