"""Boxes to caption in place of a detector's."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from densecap3d.data.datamodule import ScanDataModule
from densecap3d.formats.predictions import CaptionedBoxes, read_predictions
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.detections import Proposals
from densecap3d.structures.errors import InputError


class GivenBoxes:
    """Each scan's true boxes, or those of a file in the benchmark's format."""

    def __init__(self, boxes: Path | str, data: ScanDataModule, split: Any) -> None:
        self.source, self.data, self.kind = boxes, data, "truth" if boxes == "truth" else "file"
        self.scenes: dict[str, Proposals] = {}
        names = data.scene_ids(split, described=bool(data.references(split)))
        if self.kind == "truth":
            if split == "predict" and not any(len(data.objects(name)) for name in names):
                raise InputError(
                    "these scans have no true boxes to caption: give a detector's as --evaluation.boxes FILE"
                )
            return
        if not isinstance(content := read_predictions(Path(boxes)), CaptionedBoxes):
            raise InputError(f"{boxes} holds captions without boxes, and evaluation.boxes needs a submission")
        if data.classes != CLASSES:
            raise InputError(f"{boxes} has ScanRefer's {len(CLASSES)} classes, and the data has others")
        if missing := [name for name in names if name not in content.scenes]:
            raise InputError(f"{boxes} lacks {len(missing)} of the {len(names)} scans, such as {missing[0]}")
        self.scenes = {name: _without_placeholder(content.scenes[name]) for name in names}

    def __getitem__(self, scene_id: str) -> Proposals:
        if self.kind == "file":
            return self.scenes[scene_id]
        true = self.data.objects(scene_id)
        center, size = torch.tensor(true.center), torch.tensor(true.size)
        class_prob = F.one_hot(torch.tensor(true.label), len(self.data.classes)).float()
        every = torch.ones(len(true), dtype=torch.bool)
        return Proposals(center, size, every.float(), class_prob, center, every, every)


def _without_placeholder(scene: Proposals) -> Proposals:
    """A submission gives an empty scan a cube of no class and no confidence, which is no object."""
    real = (scene.objectness > 0) | scene.class_prob.any(1)
    return replace(scene, ranked=real, kept=real, captions=[])
