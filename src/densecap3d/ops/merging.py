"""From a network's proposals to one box for each object, as a person would want them."""

from dataclasses import replace

import torch
from torch import Tensor

from densecap3d.ops.boxes import box_iou
from densecap3d.ops.suppression import MAX_IOU
from densecap3d.structures.detections import Proposals

REPEAT_IOU = 0.15
"""A box that overlaps a better one by more repeats it, whatever their classes."""


def merge_overlaps(scene: Proposals) -> Proposals:
    """Replace each ranked box and its class by the mean of all that overlap it, weighted by objectness."""
    ranked = scene.ranked
    values = torch.cat([scene.center, scene.size, scene.class_prob], 1).float()  # (P, 6 + classes)
    iou = box_iou(scene.center[ranked, None], scene.size[ranked, None], scene.center, scene.size)  # (R, P)
    itself = torch.eye(len(ranked), dtype=torch.bool)[ranked]
    weights = torch.where((iou > MAX_IOU) | itself, scene.objectness.nan_to_num(), 0)
    values[ranked] = weights / weights.sum(1, keepdim=True) @ values.nan_to_num()
    return replace(scene, center=values[:, :3], size=values[:, 3:6], class_prob=values[:, 6:])


def drop_repeats(center: Tensor, size: Tensor, score: Tensor, candidate: Tensor) -> Tensor:
    """The indices of the (P,) `candidate` boxes that repeat no better one, best first.

    No P x P matrix is made, since a whole floor has many thousands of boxes.
    """
    waiting = candidate.nonzero()[:, 0]
    waiting = waiting[score[waiting].argsort(descending=True, stable=True)]
    survivors = []
    while len(waiting):
        best, waiting = waiting[0], waiting[1:]
        survivors.append(int(best))
        waiting = waiting[box_iou(center[best], size[best], center[waiting], size[waiting]) <= REPEAT_IOU]
    return torch.tensor(survivors, dtype=torch.int64)
