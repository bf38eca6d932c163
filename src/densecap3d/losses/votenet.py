"""VoteNet's box losses, in which each proposal answers for the box nearest to its cluster."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from densecap3d.losses.votes import masked_mean
from densecap3d.ops import batched_gather
from densecap3d.structures.batch import Batch

POSITIVE_WITHIN, NEGATIVE_BEYOND = 0.3, 0.6  # metres from a box's centre
POSITIVE_WEIGHT, NEGATIVE_WEIGHT = 0.8, 0.2
FAR = 1e6  # the squared distance to a slot without a box


class Assignment(NamedTuple):
    box: Tensor  # (B, P) the slot nearest to each proposal
    positive: Tensor  # (B, P) bool
    negative: Tensor  # (B, P) bool; a proposal that is neither is ignored
    proposal: Tensor  # (B, K) the proposal nearest to each slot


def _squared_distances_to_boxes(xyz: Tensor, batch: Batch) -> Tensor:
    return (
        (xyz[:, :, None] - batch.center[:, None]).square().sum(-1).masked_fill(~batch.box_mask[:, None], FAR)
    )


@torch.no_grad()
def assign(query_xyz: Tensor, batch: Batch) -> Assignment:
    """Pair (B, P, 3) cluster centres with box centres."""
    squared = _squared_distances_to_boxes(query_xyz, batch)
    nearest, box = squared.min(2)
    distance = (nearest + 1e-6).sqrt()
    return Assignment(box, distance < POSITIVE_WITHIN, distance > NEGATIVE_BEYOND, squared.argmin(1))


def votenet_losses(
    head: dict[str, Tensor], center: Tensor, mean_sizes: Tensor, batch: Batch, assignment: Assignment
) -> dict[str, Tensor]:
    """The unweighted terms for the head's named outputs and the decoded (B, P, 3) centres."""
    box, positive, negative, _ = assignment
    label = batch.label.gather(1, box).clamp(min=0)
    mean = mean_sizes[label]
    wanted = batched_gather(batch.size, box) / mean - 1
    residual = head["size_residual"].take_along_dim(label[..., None, None], 2).squeeze(2)
    heading = head["heading_residual"][..., 0]
    squared = _squared_distances_to_boxes(center, batch)

    def entropy(name: str, target: Tensor) -> Tensor:
        return F.cross_entropy(head[name].flatten(0, 1), target.flatten(), reduction="none").view(
            target.shape
        )

    objectness = entropy("objectness", positive.long()) * torch.where(
        positive, POSITIVE_WEIGHT, NEGATIVE_WEIGHT
    )
    per_positive = {
        "heading_residual": F.huber_loss(heading, torch.zeros_like(heading), reduction="none"),
        "size_class": entropy("size_class", label),
        "size_residual": F.huber_loss(residual, wanted, reduction="none").mean(-1),
        "semantic": entropy("semantic", label),
    }
    return {
        "objectness": masked_mean(objectness, positive | negative),
        "center": masked_mean(squared.amin(2), positive) + masked_mean(squared.amin(1), batch.box_mask),
    } | {name: masked_mean(values, positive) for name, values in per_positive.items()}
