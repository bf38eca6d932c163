"""A detector's mistakes, made on purpose in training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
from torch import Tensor

from densecap3d.structures.batch import Boxes
from densecap3d.structures.classes import CLASSES, OTHERS
from densecap3d.structures.errors import require_shares
from densecap3d.structures.names import class_index

HUE_SHARE = 0.3
"""How much each colour channel varies by itself, against how much all three vary together."""


@dataclass(frozen=True)
class BoxNoise:
    """What is done to the boxes in training. Each scene gets from none to all of the first five.

    Args:
        jitter: The standard deviation of each face of a box, as a share of the box's size.
        drop: The chance that a box is missing from the surroundings of the others.
        relabel: The chance that a box gets the class of a random one of its scene.
        confuse: The chance that a box gets the class of the most similar box in the batch's other scenes.
        color: The standard deviation of the brightness of a box that comes with a colour; 1 is white.
        coarsen: The chance that a scene has only ScanRefer's 18 classes, as most detectors do.
    """

    jitter: float = 0.15
    drop: float = 0.3
    relabel: float = 0.05
    confuse: float = 0.0
    color: float = 0.0
    coarsen: float = 0.0

    def __post_init__(self) -> None:
        require_shares(self, "jitter", "drop", "relabel", "confuse", "color", "coarsen")

    def for_distillation(self) -> Self:
        """This noise with fewer dropped and confused boxes.

        The teacher has named the true ones. A student that often cannot see them learns to be vague.
        """
        return replace(self, drop=self.drop / 3, confuse=self.confuse / 3)

    def __call__(self, boxes: Boxes, classes: tuple[str, ...] = CLASSES) -> Boxes:
        """(B, K) boxes as a detector might have found them. A dropped box stays, but is no `neighbor`."""
        center, size, label, color = boxes.center, boxes.size, boxes.label, boxes.color
        strength = torch.rand_like(center[:, :1, 0])  # (B, 1)

        def happens(chance: float) -> Tensor:
            return torch.rand_like(center[..., 0]) < chance * strength

        low = self.jitter * strength[..., None] * torch.randn_like(size)
        high = self.jitter * strength[..., None] * torch.randn_like(size)
        dropped = happens(self.drop)
        relabelled = happens(self.relabel)
        shuffled = (torch.rand_like(center[..., 0]) * boxes.mask).argsort(1, descending=True)
        label = torch.where(relabelled, label.gather(1, shuffled), label)
        if self.confuse:
            label = torch.where(happens(self.confuse), _lookalike_labels(boxes), label)
        if self.coarsen:
            coarse = torch.tensor(_coarse_labels(classes)).to(label.device, non_blocking=True)
            label = torch.where(torch.rand_like(strength) < self.coarsen, coarse[label], label)
        if self.color and color is not None:
            shift = torch.randn_like(color[..., :1]) + HUE_SHARE * torch.randn_like(color)
            color = color + self.color * strength[..., None] * shift

        neighbor = boxes.mask if boxes.neighbor is None else boxes.neighbor
        return boxes._replace(
            center=center + size * (low + high) / 2,
            size=size * (high - low).exp(),
            label=label,
            neighbor=neighbor & ~dropped,
            color=color,
        )


def _lookalike_labels(boxes: Boxes) -> Tensor:
    """(B, K) for each box, the label of the box in another scene that is nearest in size and height.

    A box keeps its own label if no other scene has a box.
    """
    scenes, slots = boxes.mask.shape
    sides = torch.cat([boxes.size[..., :2].sort().values, boxes.size[..., 2:]], -1)
    looks = torch.cat([(sides + 0.05).log(), 2 * boxes.center[..., 2:]], -1).flatten(0, 1)  # (B x K, 4)
    scene = torch.arange(scenes, device=looks.device).repeat_interleave(slots)
    allowed = boxes.mask.flatten() & (scene[:, None] != scene)
    nearest = torch.cdist(looks, looks).masked_fill(~allowed, torch.inf).argmin(1)
    labels = boxes.label.flatten()
    return torch.where(allowed.any(1), labels[nearest], labels).view(scenes, slots)


@cache
def _coarse_labels(classes: Sequence[str]) -> list[int]:
    """For each class, the one that it becomes when a detector with ScanRefer's classes has named it."""
    coarse = []
    for own, name in enumerate(classes):
        among_18 = class_index(name, CLASSES)
        index = class_index(OTHERS if among_18 is None else CLASSES[among_18], classes)
        coarse.append(own if index is None else index)
    return coarse
