"""Losses on each token's vote, class and size."""

import torch
from torch import Tensor
from torch.nn import functional as F

from densecap3d.ops import batched_gather
from densecap3d.structures.batch import Batch

THINNEST = 0.01  # metres added to a size, so that a flat box has a logarithm


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of the values where the mask is true, and 0 if it is true nowhere."""
    return (values * mask).sum() / (mask.sum() + 1e-6)


def vote_loss(votes: Tensor, seed_rows: Tensor, batch: Batch) -> Tensor:
    """The mean L1 distance from (B, S, 3) votes to the middle of their object's sampled points.

    `seed_rows` (B, S) are the points that voted. With (L, B, S, 3) votes, the L means are summed.
    """
    xyz = batch.points[..., :3]
    slots = (batch.point_box + 1)[..., None].expand_as(xyz)  # slot 0 takes the points of no object
    empty = xyz.new_zeros(len(xyz), batch.box_mask.shape[1] + 1, 3)
    low, high = (empty.scatter_reduce(1, slots, xyz, end, include_self=False) for end in ("amin", "amax"))
    seed_slots = batch.point_box.gather(1, seed_rows) + 1
    targets = batched_gather((low + high) / 2, seed_slots)
    return masked_mean((votes - targets).abs().sum(-1), seed_slots > 0)


def member_loss(logits: Tensor, rows: Tensor, assigned: Tensor, batch: Batch) -> Tensor:
    """The cross-entropy of (B, P, M) logits that the points in `rows` are on the (B, P) `assigned` box."""
    member = batch.point_box.gather(1, rows.flatten(1)).view_as(rows) == assigned[..., None]
    entropy = F.binary_cross_entropy_with_logits(logits, member.to(logits.dtype), reduction="none")
    return masked_mean(entropy.mean(2), assigned >= 0)


def token_loss(logits: Tensor, log_size: Tensor, seed_rows: Tensor, batch: Batch) -> Tensor:
    """The cross-entropy of (B, S, classes + 1) logits plus, on objects, the L1 error of log sizes."""
    slots = batch.point_box.gather(1, seed_rows)
    on_object, slots = slots >= 0, slots.clamp(min=0)
    labels = torch.where(on_object, batch.label.gather(1, slots), logits.shape[-1] - 1)
    targets = (batched_gather(batch.size, slots) + THINNEST).log()
    errors = (log_size - targets).abs().sum(-1)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten()) + masked_mean(errors, on_object)
