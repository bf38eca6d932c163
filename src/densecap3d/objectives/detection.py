"""The losses of the two shipped detectors, and the weights of the papers' terms."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from densecap3d.losses import hungarian
from densecap3d.losses.hungarian import MatchingCost, match, set_losses
from densecap3d.losses.votenet import assign, votenet_losses
from densecap3d.losses.votes import member_loss, token_loss, vote_loss
from densecap3d.models.detr import DetrOutput
from densecap3d.models.votenet import VoteNetOutput
from densecap3d.objectives.base import DetectionLoss, Terms
from densecap3d.structures.batch import Batch
from densecap3d.structures.errors import InputError, require_shares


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
        revote: The vote loss of the queries' positions after each layer, if the detector has `refinements`.
        member: The cross-entropy of which points are a box's own, if the detector has `fit_points`.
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
    revote: float = 10.0
    member: float = 20.0

    def __post_init__(self) -> None:
        require_shares(self, "overlap")


@dataclass(frozen=True)
class SpaCap3DLoss:
    """The weights of the loss terms. The defaults are the paper's: ten times VoteNet's for detection.

    Args:
        vote: The L1 distance from votes to their objects' centres.
        objectness: The cross-entropy of being near a box.
        center: The squared distance between predicted and true centres, both ways.
        heading_residual: Keeps the unused heading at 0.
        size_class: The cross-entropy of the class whose mean size the box starts from.
        size_residual: The Huber loss of the size relative to that mean.
        semantic: The cross-entropy of the class.
        caption: The cross-entropy per slot of a caption, and the SCST loss.
        relation: The cross-entropy of the token-to-token relations.
    """

    vote: float = 10.0
    objectness: float = 5.0
    center: float = 10.0
    heading_residual: float = 10.0
    size_class: float = 1.0
    size_residual: float = 10.0
    semantic: float = 1.0
    caption: float = 1.0
    relation: float = 0.1


class SetLoss(DetectionLoss):
    """The vote-query detector's: votes, and 3DETR's set loss in every decoder layer."""

    def __init__(self, weights: BiCALoss = BiCALoss()) -> None:
        super().__init__()
        self.weights = weights

    def forward(self, found: DetrOutput, batch: Batch) -> tuple[Terms, Tensor]:
        """(L, B, P) predictions against the batch's (B, K) boxes."""
        _require(found, DetrOutput, self)
        weights, rows = self.weights, found.scene.rows
        matched = match(*found.layers, batch, weights.matching)
        terms = {"vote": vote_loss(found.votes, rows, batch)}
        terms |= set_losses(
            *found.layers, found.scene.extent, batch, matched, weights.background, weights.overlap
        )
        if found.token_predictions:
            terms["guess"] = token_loss(*found.token_predictions, rows, batch)
        if fit := found.fit:
            assigned = hungarian.assign(
                fit.center[None], fit.size[None], batch, matched[-1:], weights.overlap
            )
            terms["member"] = member_loss(fit.member, fit.rows, assigned[0], batch)
        if found.refined_xyz:
            terms["revote"] = vote_loss(
                torch.stack(found.refined_xyz), rows.gather(1, found.query_tokens), batch
            )
        return terms, matched[-1]

    def weight(self, term: str) -> float | None:
        return getattr(self.weights, term, None)


class VoteNetLoss(DetectionLoss):
    """VoteNet's: votes, and each proposal against the box nearest to its cluster."""

    def __init__(self, weights: SpaCap3DLoss = SpaCap3DLoss()) -> None:
        super().__init__()
        self.weights = weights

    def forward(self, found: VoteNetOutput, batch: Batch) -> tuple[Terms, Tensor]:
        """(B, P) predictions against the batch's (B, K) boxes."""
        _require(found, VoteNetOutput, self)
        assignment = assign(found.detections.query_xyz, batch)
        terms = votenet_losses(found.head, found.detections.center, found.mean_sizes, batch, assignment)
        return {"vote": vote_loss(found.votes, found.scene.rows, batch)} | terms, assignment.proposal

    def weight(self, term: str) -> float | None:
        return getattr(self.weights, term, None)


def _require(found: Any, kind: type, loss: DetectionLoss) -> None:
    if not isinstance(found, kind):
        raise InputError(
            f"{type(loss).__name__} cannot train a detector that gives a {type(found).__name__}: "
            "hand in its loss as --model.detection_loss"
        )
