"""Captions for boxes that another detector, or a person, has drawn."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

import numpy as np
import torch
from torch.nn import functional as F

from densecap3d.formats.labels import Labels
from densecap3d.geometry.frame import CORNERS
from densecap3d.inference.preparation import Prepared
from densecap3d.prediction.decoding import DecodingName
from densecap3d.prediction.predictor import Predictor
from densecap3d.structures.classes import OTHERS
from densecap3d.structures.detections import DescribedObject, Proposals
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Scan

CONTEXT = 1.5
"""Metres beyond a part's core in which boxes are still shown to the captioner, as its objects' neighbours."""


def drawn_objects(labels: Labels, scan: Scan) -> list[DescribedObject]:
    """A file's boxes as they are, with a score of 1 and no captions."""
    axes, sizes = labels.model_frame(scan.up)
    corners = labels.center[:, None] + (CORNERS * sizes[:, None]) @ axes
    columns = (
        labels.labels,
        labels.center.tolist(),
        labels.size.tolist(),
        labels.yaw.tolist(),
        corners.tolist(),
    )
    return [
        DescribedObject(label, 1.0, tuple(center), tuple(size), yaw, None, tuple(map(tuple, points)))
        for label, center, size, yaw, points in zip(*columns, strict=True)
    ]


def caption_objects(
    captioner: Predictor,
    prepared: Prepared,
    objects: Sequence[DescribedObject],
    beams: int | None,
    decoding: DecodingName | None,
) -> list[DescribedObject]:
    """The objects with captions. Each is captioned in the part of the scan whose core holds it."""
    corners = prepared.frame.to_model(np.reshape([found.corners for found in objects], (-1, 8, 3)))
    center, size = corners.mean(1), np.ptp(corners, axis=1)
    label = torch.tensor([_class_of(found.label, captioner) for found in objects], dtype=torch.int64)
    captions: dict[int, str] = {}
    for part, points in zip(prepared.parts, prepared.caption_points, strict=True):
        near = np.flatnonzero(part.holds(center, CONTEXT))
        if not len(own := np.flatnonzero(part.holds(center[near], 0))):
            continue
        at, sides = (
            torch.tensor(values, dtype=torch.float32) for values in (center[near] - part.origin, size[near])
        )
        _require_points(
            at[own], sides[own], points[:, :3].cpu(), [objects[row] for row in near[own]], prepared.scan
        )
        every, class_prob = (
            torch.ones(len(near), dtype=torch.bool),
            F.one_hot(label[near], len(captioner.classes)),
        )
        given = Proposals(at, sides, every.float(), class_prob.float(), at, every, every)
        located, _ = captioner.propose(points[None], given=[given])
        captions |= zip(
            near[own].tolist(), captioner.caption(located, [own.tolist()], beams, decoding)[0], strict=True
        )
    return [replace(found, caption=captions.get(row)) for row, found in enumerate(objects)]


def _class_of(label: str, captioner: Predictor) -> int:
    """Only a network that reads the boxes' classes needs to know them."""
    classes = [name.casefold() for name in captioner.classes]
    for name in (label.casefold(), OTHERS):
        if name in classes:
            return classes.index(name)
    if not captioner.network.needs_boxes:
        return 0
    nearest = get_close_matches(label, captioner.classes, 1, 0)[0]
    raise InputError(f"the captioner has no class {label!r}, and none for others; the nearest is {nearest!r}")


def _require_points(
    center: torch.Tensor,
    size: torch.Tensor,
    xyz: torch.Tensor,
    objects: Sequence[DescribedObject],
    scan: Scan,
) -> None:
    """Refuse boxes that lie nowhere near the scan, as those of another frame or unit do."""
    gap = torch.maximum(xyz.amin(0) - center - size / 2, center - size / 2 - xyz.amax(0)).amax(1)
    if (outside := gap > 0.5).any():
        first = objects[int(outside.nonzero()[0])]
        raise InputError(
            f"{scan.name}: the {first.label} at {np.round(first.center, 2).tolist()} lies outside the scan. "
            "Boxes must be in the scan's own frame and units"
        )
