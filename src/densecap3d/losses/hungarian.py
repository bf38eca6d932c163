"""The set loss of 3DETR: match proposals to boxes one to one in each decoder layer, then compare."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed
from torch.nn import functional as F

from densecap3d.ops.assignment import linear_assignment
from densecap3d.ops.boxes import box_giou, box_iou
from densecap3d.structures.batch import Batch

WORST_COST = 1e6


@dataclass(frozen=True)
class MatchingCost:
    """The cost of giving a box to a proposal.

    Args:
        giou: The weight of minus their generalised IoU.
        label: The weight of minus the probability of the box's class.
        center: The weight of the L1 distance in metres between their centres.
    """

    giou: float = 2.0
    label: float = 1.0
    center: float = 0.0


@torch.no_grad()
def match(logits: Tensor, center: Tensor, size: Tensor, batch: Batch, weights: MatchingCost) -> Tensor:
    """For (L, B, P, ...) predictions, the (L, B, K) proposal of each box slot, or -1.

    Non-finite costs count as very high.
    """
    boxes = center[:, :, None], size[:, :, None], batch.center[:, :, None], batch.size[:, :, None]
    scene = torch.arange(len(batch.label), device=logits.device)[:, None]
    prob = logits.softmax(-1).mT[:, scene, batch.label.clamp(min=0)]  # (L, B, K, P)
    cost = -weights.giou * box_giou(*boxes) - weights.label * prob
    if weights.center:
        cost += weights.center * (boxes[0] - boxes[2]).abs().sum(-1)
    cost = cost.nan_to_num(WORST_COST, WORST_COST, WORST_COST)
    return linear_assignment(cost.masked_fill(~batch.box_mask[..., None], torch.inf))


@torch.no_grad()
def assign(center: Tensor, size: Tensor, batch: Batch, matched: Tensor, overlap: float) -> Tensor:
    """The (L, B, P) box slot that each proposal learns, or -1.

    That is its match. A proposal without one learns the box that it overlaps most, at an IoU above `overlap`.
    """
    slots = torch.arange(matched.shape[2], device=matched.device).expand_as(matched)
    # Column 0 takes the unmatched slots.
    assigned = matched.new_full((*matched.shape[:2], center.shape[2] + 1), -1).scatter(2, matched + 1, slots)
    assigned = assigned[..., 1:]
    if overlap >= 1:
        return assigned
    iou = box_iou(center[..., None, :], size[..., None, :], batch.center[:, None], batch.size[:, None])
    most, slot = (iou * batch.box_mask[:, None]).max(-1)
    return torch.where((assigned < 0) & (most > overlap), slot, assigned)


def set_losses(
    logits: Tensor,
    center: Tensor,
    size: Tensor,
    extent: Tensor,
    batch: Batch,
    matched: Tensor,
    background: float,
    overlap: float = 1.0,
) -> dict[str, Tensor]:
    """The four unweighted terms, each summed over the layers.

    Centres and sizes are compared as shares of the (B, 1, 3) `extent`. `background` is the weight of an
    unassigned proposal in the class term. See `assign` for `overlap`.
    """
    assigned = assign(center, size, batch, matched, overlap)
    paired, slots = assigned >= 0, assigned.clamp(min=0)
    scene = torch.arange(len(batch.label), device=slots.device)[:, None]
    true_center, true_size, label = (
        values[scene, slots] for values in (batch.center, batch.size, batch.label)
    )
    per_pair = {
        "giou": 1 - box_giou(center, size, true_center, true_size),
        "center": ((center - true_center).abs() / extent).sum(-1),
        "size": ((size - true_size).abs() / extent).sum(-1),
    }
    # A box that got no proposal counts too, as in the authors' code.
    pairs = _mean_over_processes(torch.maximum(paired.sum() / len(paired), batch.box_mask.sum())).clamp(min=1)

    labels = torch.where(paired, label, logits.shape[-1] - 1)
    weights = torch.where(paired, 1.0, background)
    entropy = F.cross_entropy(logits.flatten(0, 2), labels.flatten(), reduction="none").view_as(weights)
    cls = ((entropy * weights).sum((1, 2)) / weights.sum((1, 2))).sum()
    return {"cls": cls} | {name: (values * paired).sum() / pairs for name, values in per_pair.items()}


def _mean_over_processes(count: Tensor) -> Tensor:
    if distributed.is_available() and distributed.is_initialized():
        distributed.all_reduce(count)
        return count / distributed.get_world_size()
    return count
