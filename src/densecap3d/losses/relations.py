"""SpaCap3D's token-to-token spatial relations."""

import torch
from torch import Tensor
from torch.nn import functional as F

from densecap3d.losses.votes import masked_mean
from densecap3d.ops.boxes import bounds
from densecap3d.ops.shapes import ragged
from densecap3d.structures.batch import Batch

LOWER, UPPER, SAME = 0.3, 0.7, 0.1  # shares of a box's length


def box_relations(center: Tensor, size: Tensor) -> Tensor:
    """For (..., K, 3) boxes, (..., K, K, 3) values of +1, 0 or -1: where box i lies relative to box j."""
    low, high = bounds(center, size)
    low_i, high_i, size_i = (values[..., :, None, :] for values in (low, high, size))
    low_j, high_j, size_j = (values[..., None, :, :] for values in (low, high, size))

    beyond = (high_i > high_j) & (low_i >= low_j)
    inside = (high_i <= high_j) & (high_i > low_j + UPPER * size_j) & (low_i > low_j + LOWER * size_j)
    around = (low_i < low_j) & (low_j < low_i + LOWER * size_i) & (high_j < low_i + UPPER * size_i)
    same = ((high_i - high_j).abs() <= SAME * size_j) & ((low_i - low_j).abs() <= SAME * size_j)
    ahead = (beyond | inside | around) & ~(same | same.transpose(-2, -3))
    above = low_i - low_j >= LOWER * size_j
    positive = torch.cat([ahead[..., :2], above[..., 2:]], -1).long()
    return positive - positive.transpose(-2, -3)


def relation_labels(batch: Batch) -> Tensor:
    """The (B, K, K, 3) relations of the batch's boxes, in the frame of its points.

    They are read off the boxes as they were before augmentation, because small turns inflate boxes, and
    then follow the scene's mirrorings and quarter turns.
    """
    at_rest = box_relations(batch.rest_center, batch.rest_size)
    return (at_rest[..., None, :] * batch.turn.long()[:, None, None]).sum(-1)


def counted_tokens(positive: Tensor) -> Tensor:
    """(B, K) rows that hold every positive of a (B, P) mask, where K is as low as shapes allow."""
    most = max(int(positive.sum(1).max()), 1) if ragged(positive.device) else None
    return positive.byte().argsort(dim=1, descending=True, stable=True)[:, :most]


def relation_loss(logits: Tensor, box: Tensor, counted: Tensor, batch: Batch) -> Tensor:
    """Cross-entropy summed over the axes and averaged over pairs of counted tokens.

    `logits` is (B, K, K, 3, 3), with the classes in the order +1, 0, -1. `box` and `counted` are (B, K).
    """
    scene = torch.arange(len(box), device=box.device)[:, None, None]
    labels = 1 - relation_labels(batch)[scene, box[:, :, None], box[:, None]]
    # With the three classes first, the softmax runs along all the pairs at once.
    entropy = F.cross_entropy(
        logits.movedim(-1, 0).flatten(1)[None], labels.flatten()[None], reduction="none"
    )
    return masked_mean(entropy.view(labels.shape).sum(-1), counted[:, :, None] & counted[:, None])
