"""The contracts of an objective and of a detector's loss."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor, nn

from densecap3d.models.network import Network
from densecap3d.structures.batch import Batch
from densecap3d.structures.scan import References

Terms = dict[str, Tensor]
"""Unweighted scalars by name."""


class Targets(NamedTuple):
    """The proposal matched to each of a batch's C captions."""

    scene: Tensor  # (C,)
    proposal: Tensor  # (C,)
    counted: Tensor  # (C,) false for padding, and where the caption's box got no proposal


class Outputs(NamedTuple):
    """A step's forward pass, as far as all objectives share it."""

    network: Network[Any]
    found: Any  # what it detected
    matched: Tensor  # (B, K) the proposal matched to each box slot, or -1
    targets: Targets


class Objective(nn.Module, ABC):
    """Loss terms. A subclass's constructor first takes the network, so that it can size heads of its own."""

    @abstractmethod
    def forward(self, outputs: Outputs, batch: Batch) -> Terms:
        """This step's terms."""

    def weight(self, term: str) -> float:
        """A term's weight in the total. One that weighs 0 is only logged."""
        return 1.0

    def setup(self, references: References) -> None:
        """Called before training, with the training captions."""

    def before_replay(self, batch: Batch) -> None:
        """Called before a CUDA graph runs in place of `forward`, for the work that only the host can do."""


class DetectionLoss(nn.Module, ABC):
    """The objective that also matches proposals to true boxes, for all others to build on."""

    @abstractmethod
    def forward(self, found: Any, batch: Batch) -> tuple[Terms, Tensor]:
        """The terms, and the (B, K) proposal matched to each box slot, or -1."""

    def weight(self, term: str) -> float | None:
        """A term's weight in the total; None to leave it to the module."""
        return None
