"""BiCA's LightningModule."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from densecap3d.losses.hungarian import MatchingCost, match, set_losses
from densecap3d.losses.votes import guess_loss, vote_loss
from densecap3d.models.bica import BiCA, BiCAConfig
from densecap3d.models.detr import DetrFound
from densecap3d.structures.batch import Batch
from densecap3d.structures.errors import InputError
from densecap3d.training.checkpoints import Checkpoint
from densecap3d.training.module import CaptioningModule, Terms


@dataclass(frozen=True)
class BiCALoss:
    """The weights of the loss terms. The defaults are the paper's.

    Args:
        vote: The L1 distance from votes to their objects' centres.
        giou: One minus the generalised IoU of matched boxes.
        cls: The cross-entropy of every proposal's class.
        center: The L1 distance between matched centres, as a share of the scene.
        size: The same for sizes.
        caption: The cross-entropy per token, and the SCST loss.
        background: The weight of an unmatched proposal within `cls`.
        matching: The cost that pairs proposals with boxes.
        overlap: A proposal without a match also learns the box that it overlaps by more than this IoU.
            Suppression removes the duplicates. At 1, none does.
        guess: The error of each token's class and size, if the detector has `foreground`.
    """

    vote: float = 10.0
    giou: float = 10.0
    cls: float = 1.0
    center: float = 5.0
    size: float = 1.0
    caption: float = 5.0
    background: float = 0.25
    matching: MatchingCost = MatchingCost()
    overlap: float = 1.0
    guess: float = 10.0

    def __post_init__(self) -> None:
        if not 0 <= self.overlap <= 1:
            raise InputError(f"overlap must be from 0 to 1, not {self.overlap}")


class BiCAModule(CaptioningModule):
    """BiCA, its ablations and Vote2Cap-DETR.

    Args:
        network: The network's shape.
        loss: The weights of the loss terms.
    """

    beams = 5

    def __init__(
        self, network: BiCAConfig = BiCAConfig(), loss: BiCALoss = BiCALoss(), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.config, self.loss = network, loss

    def build_network(self, channels: int, words: int) -> BiCA:
        return BiCA(self.config, channels, words)

    def adopt(self, checkpoint: Checkpoint) -> None:
        """Also refuse a detector whose heads differ from this one's."""
        super().adopt(checkpoint)
        own, saved = self.config.detector, checkpoint.info.settings["network"]["detector"]
        sizes, foreground, flag = saved["sizes"], saved.get("foreground", 0), "--model.network.detector"
        if (own.sizes, bool(own.foreground)) != (sizes, bool(foreground)):
            raise InputError(
                f"{checkpoint.path} has other box heads: to use them, set {flag}.sizes {sizes} "
                f"and {flag}.foreground {foreground}"
            )

    def detection_losses(self, found: DetrFound, batch: Batch) -> tuple[Terms, Tensor]:
        loss = self.loss
        matched = match(*found.layers, batch, loss.matching)
        terms = set_losses(*found.layers, found.extent, batch, matched, loss.background, loss.overlap)
        if found.guesses:
            terms["guess"] = guess_loss(*found.guesses, found.seed_rows, batch)
        return {"vote": vote_loss(found.votes, found.seed_rows, batch)} | terms, matched[-1]
