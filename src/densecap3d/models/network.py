"""What training, evaluation and inference expect of a network."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor, nn

from densecap3d.models.language import CaptionDecoder, Prompt
from densecap3d.structures.batch import Groups
from densecap3d.structures.detections import Detections
from densecap3d.structures.inputs import Grouping


@dataclass(frozen=True)
class Found:
    """A detector's output. Each network adds what its losses and its caption head read."""

    detections: Detections


@dataclass(frozen=True)
class Voted(Found):
    """The output of a detector that votes."""

    seed_rows: Tensor  # (B, S) the input point that each vote started from
    seed_inputs: Tensor  # (B, S, channels) that point
    votes: Tensor  # (B, S, 3)


FoundT = TypeVar("FoundT", bound=Found)


class Network(nn.Module, ABC, Generic[FoundT]):
    """A detector and, unless it is built without a vocabulary, the parts that caption its proposals.

    The direct children are the parts that a phase can freeze. `detector` is the one that detection trains,
    and `decoder` writes the captions.
    """

    detector: nn.Module
    decoder: CaptionDecoder
    grouping: Grouping | None = None
    """The first sampling and grouping, if there is one for the loader's workers to do ahead."""

    @abstractmethod
    def detect(self, points: Tensor, groups: Groups | None = None, *, for_loss: bool = False) -> FoundT:
        """Propose boxes for (B, N, channels) points. `for_loss` asks for what only training needs, too."""

    @abstractmethod
    def prompt(self, found: FoundT, scene: Tensor, proposal: Tensor) -> Prompt:
        """The decoder's prompt for C >= 1 proposals, given as (C,) scene rows and (C,) proposal rows."""
