"""Captions for boxes that another detector, or a person, has drawn."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from densecap3d.formats.labels import Labels, read_labels
from densecap3d.geometry.frame import CORNERS, UPRIGHT, Frame
from densecap3d.inference.preparation import Prepared
from densecap3d.prediction.decoding import DecodingName
from densecap3d.prediction.predictor import Predictor
from densecap3d.structures.classes import OTHERS
from densecap3d.structures.detections import DescribedObject, Proposals
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Scan

CONTEXT = 1.5
"""Metres beyond a part's core in which boxes are still shown to the captioner, as its objects' neighbours."""
FAR = 0.5
"""Metres from the nearest point beyond which a box is not one of that scan."""


def read_boxes(path: Path, scan: Scan, source: object) -> Labels:
    """A file's boxes for the scan that was read from `source`. Another scan's are refused."""
    names = (scan.name,) if source is scan else (str(source), scan.name)
    labels, frame = read_labels(path, *names), "scannet-aligned" if scan.aligned else "file"
    if labels.name not in (None, *names):
        raise InputError(f"{path}: has the boxes of {labels.name!r}, and none for {scan.name!r}")
    if labels.frame not in (None, frame):
        raise InputError(f"{path}: its boxes are in the frame {labels.frame!r}, and {scan.name} in {frame!r}")
    return labels


def drawn_objects(labels: Labels, prepared: Prepared) -> list[DescribedObject]:
    """A file's boxes as they are, with a score of 1 and no captions."""
    upright, objects = Frame.along(labels.stated_up(prepared.frame.axes[2])), []
    for label, center, size, yaw in zip(labels.labels, labels.center, labels.size, labels.yaw, strict=True):
        edges = (size @ np.abs(UPRIGHT[upright.up]).T)[:, None] * replace(upright, yaw=yaw).axes
        corners = tuple(map(tuple, (center + CORNERS @ edges).tolist()))
        objects.append(
            DescribedObject(
                label, 1.0, tuple(center.tolist()), tuple(size.tolist()), float(yaw), None, corners
            )
        )
    _require_points(objects, prepared)
    return objects


def caption_objects(
    captioner: Predictor,
    prepared: Prepared,
    objects: Sequence[DescribedObject],
    beams: int | None,
    decoding: DecodingName | None,
) -> list[DescribedObject]:
    """The objects with captions. Each is captioned in the part of the scan whose core holds it."""
    center, size = _model_boxes(objects, prepared.frame)
    label = torch.tensor([_class_of(found.label, captioner) for found in objects], dtype=torch.int64)
    captions: dict[int, str] = {}
    for part, points in zip(prepared.parts, prepared.caption_points, strict=True):
        near = np.flatnonzero(part.holds(center, CONTEXT))
        if not len(own := np.flatnonzero(part.holds(center[near], 0))):
            continue
        at, sides = (
            torch.tensor(values, dtype=torch.float32) for values in (center[near] - part.origin, size[near])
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


def _model_boxes(objects: Sequence[DescribedObject], frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """The (K, 3) centres and sizes of the axis-aligned boxes around them, in the model's frame."""
    corners = frame.to_model(np.reshape([found.corners for found in objects], (-1, 8, 3)))
    return corners.mean(1), np.ptp(corners, axis=1)


def _require_points(objects: Sequence[DescribedObject], prepared: Prepared) -> None:
    """Refuse boxes of another frame or unit: one that is far from every point, or most of them empty."""
    scan, advice = prepared.scan, "Boxes must be in the scan's own frame and units"
    parts = zip(prepared.parts, prepared.caption_points[..., :3].cpu().numpy(), strict=True)
    xyz = np.concatenate([points + part.origin for part, points in parts])
    boxes = zip(*_model_boxes(objects, prepared.frame), strict=True)
    gaps = np.array([(np.abs(xyz - center) - size / 2).max(1).min() for center, size in boxes])
    if (gaps > FAR).any():
        worst = objects[int(gaps.argmax())]
        where = np.round(worst.center, 2).tolist()
        raise InputError(f"{scan.name}: the {worst.label} at {where} lies outside the scan. {advice}")
    if 2 * (empty := (gaps > 0).sum()) > max(len(objects), 2):
        raise InputError(f"{scan.name}: {empty} of the {len(objects)} boxes hold no point. {advice}")
