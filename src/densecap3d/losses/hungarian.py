"""The set loss of 3DETR: match proposals to boxes one to one in each decoder layer, then compare."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, distributed
from torch.nn import functional as F

from densecap3d.ops.boxes import box_giou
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

    All layers and scenes reach the host in one transfer. Non-finite costs count as very high.
    """
    boxes = center[:, :, None], size[:, :, None], batch.center[:, :, None], batch.size[:, :, None]
    prob = logits.softmax(-1).mT.take_along_dim(batch.label[None, :, :, None].clamp(min=0), 2)
    cost = -weights.giou * box_giou(*boxes) - weights.label * prob
    if weights.center:
        cost += weights.center * (boxes[0] - boxes[2]).abs().sum(-1)
    cost = cost.nan_to_num(WORST_COST, WORST_COST, WORST_COST).masked_fill(
        ~batch.present[..., None], torch.inf
    )

    costs = cost.cpu().numpy()
    matched = np.full(costs.shape[:3], -1)
    for scene in range(costs.shape[1]):
        slots = np.flatnonzero(np.isfinite(costs[0, scene, :, 0]))
        for layer in range(len(costs)):
            rows, proposals = linear_sum_assignment(costs[layer, scene, slots])
            matched[layer, scene, slots[rows]] = proposals
    return torch.from_numpy(matched).to(cost.device, non_blocking=True)


def set_losses(
    logits: Tensor,
    center: Tensor,
    size: Tensor,
    extent: Tensor,
    batch: Batch,
    matched: Tensor,
    background: float,
) -> dict[str, Tensor]:
    """The four unweighted terms, each summed over the layers.

    Centres and sizes are compared as shares of the (B, 1, 3) `extent`. `background` is the weight of an
    unmatched proposal in the class term.
    """
    paired, rows = matched >= 0, matched.clamp(min=0)[..., None]
    center, size = center.take_along_dim(rows, 2), size.take_along_dim(rows, 2)
    per_box = {
        "giou": 1 - box_giou(center, size, batch.center, batch.size),
        "center": ((center - batch.center).abs() / extent).sum(-1),
        "size": ((size - batch.size).abs() / extent).sum(-1),
    }
    boxes = _mean_over_processes(batch.present.sum()).clamp(min=1)

    none = logits.shape[-1] - 1
    # Column 0 takes the unmatched slots.
    labels = matched.new_full((*matched.shape[:2], logits.shape[2] + 1), none)
    labels = labels.scatter(2, matched + 1, batch.label.expand_as(matched))[..., 1:]
    weights = torch.where(labels == none, background, 1.0)
    entropy = F.cross_entropy(logits.flatten(0, 2), labels.flatten(), reduction="none").view_as(weights)
    cls = ((entropy * weights).sum((1, 2)) / weights.sum((1, 2))).sum()
    return {"cls": cls} | {name: (values * paired).sum() / boxes for name, values in per_box.items()}


def _mean_over_processes(count: Tensor) -> Tensor:
    if distributed.is_available() and distributed.is_initialized():
        distributed.all_reduce(count)
        return count / distributed.get_world_size()
    return count
