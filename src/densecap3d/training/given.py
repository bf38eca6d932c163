"""Boxes to caption in place of a detector's."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from densecap3d import ops
from densecap3d.data.box_scans import BoxObjects, LabelMatch
from densecap3d.data.datamodule import ScanDataModule
from densecap3d.data.features import color_channels
from densecap3d.formats.box_files import ScanBoxes
from densecap3d.formats.predictions import CaptionedBoxes, read_boxes_to_caption
from densecap3d.models.box_encoders import SAME_OBJECT
from densecap3d.ops.suppression import MAX_IOU
from densecap3d.structures.batch import GivenProposals
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.detections import Proposals
from densecap3d.structures.errors import InputError

NEIGHBOR_SCORE = 0.3
"""A proposal under this score is captioned, but the others are not described by it."""
SURFACES = ("wall", "floor", "ceiling")
"""The same goes for a label that the model lacks and that ends in one of these, as it names no object."""


class GivenBoxes:
    """Each scan's true boxes, or those of a file: a submission, or proposals with any labels.

    Attributes:
        unknown_labels: How many of the file's boxes have each label that the model lacks.
    """

    def __init__(self, boxes: Path | str, data: ScanDataModule, split: Any) -> None:
        self.source, self.data, self.kind = boxes, data, "truth" if boxes == "truth" else "file"
        self.scenes: dict[str, Proposals] = {}
        self.unknown_labels: dict[str, int] = {}
        names = data.scene_ids(split, described=bool(data.references(split)))
        if self.kind == "truth":
            if split == "predict" and not any(len(data.objects(name)) for name in names):
                raise InputError(
                    "these scans have no true boxes to caption: give a detector's as --evaluation.boxes FILE"
                )
            return
        content = read_boxes_to_caption(Path(boxes))
        listed = content.scenes if isinstance(content, CaptionedBoxes) else content
        if missing := [name for name in names if name not in listed]:
            raise InputError(f"{boxes} lacks {len(missing)} of the {len(names)} scans, such as {missing[0]}")
        if isinstance(content, CaptionedBoxes):
            if data.classes != CLASSES:
                raise InputError(f"{boxes} has ScanRefer's {len(CLASSES)} classes, and the data has others")
            self.scenes = {name: _without_placeholder(content.scenes[name]) for name in names}
        else:
            match = LabelMatch(Path(boxes), [content[name] for name in names], data.classes)
            self.scenes = {name: _proposals(content[name], match, len(data.classes)) for name in names}
            self.unknown_labels = match.unknown

    def __getitem__(self, scene_id: str) -> Proposals:
        if self.kind == "file":
            return self.scenes[scene_id]
        true = self.data.objects(scene_id)
        center, size = torch.tensor(true.center), torch.tensor(true.size)
        class_prob = F.one_hot(torch.tensor(true.label), len(self.data.classes)).float()
        every = torch.ones(len(true), dtype=torch.bool)
        details = _details(true.color, true.features) if isinstance(true, BoxObjects) else {}
        return GivenProposals(center, size, every.float(), class_prob, center, every, every, **details)


def _proposals(boxes: ScanBoxes, match: LabelMatch, classes: int) -> GivenProposals:
    """A detector's boxes, all of them kept. Nothing here depends on the true objects.

    A box takes the class with the highest sum of scores among the boxes of its object. The neighbours are
    the confident boxes that overlap no better one.
    """
    center, size, score = (torch.from_numpy(values) for values in (boxes.center, boxes.size, boxes.score))
    iou = ops.box_iou(center[:, None], size[:, None], center, size).nan_to_num(0)  # (P, P)

    own_class = F.one_hot(torch.from_numpy(match(boxes.labels)), classes).float()  # (P, classes)
    votes = ((iou > SAME_OBJECT) * score) @ own_class
    label = (votes + 1e-6 * own_class).argmax(1)  # its own wins a tie

    is_surface = [name in match.unknown and name.lower().split()[-1] in SURFACES for name in boxes.labels]
    confident = (score >= NEIGHBOR_SCORE) & ~torch.tensor(is_surface, dtype=torch.bool)
    overlaps_better = ((iou > MAX_IOU) & confident & (score > score[:, None])).any(1)

    every = torch.ones(len(score), dtype=torch.bool)
    return GivenProposals(
        center=center,
        size=size,
        objectness=score,
        class_prob=F.one_hot(label, classes).float(),
        query_xyz=center,
        ranked=every,
        kept=every,
        neighbor=confident & ~overlaps_better,
        **_details(boxes.color, boxes.features),
    )


def _details(rgb: np.ndarray | None, features: np.ndarray | None) -> dict[str, Any]:
    """The `color` and `features` of `GivenProposals`."""
    details: dict[str, Tensor] = {}
    if rgb is not None:
        details["color"] = torch.from_numpy(color_channels(rgb))
    if features is not None:
        details["features"] = torch.from_numpy(features)
    return details


def _without_placeholder(scene: Proposals) -> Proposals:
    """A submission gives an empty scan a cube of no class and no confidence, which is no object."""
    real = (scene.objectness > 0) | scene.class_prob.any(1)
    return replace(scene, ranked=real, kept=real, captions=[])
