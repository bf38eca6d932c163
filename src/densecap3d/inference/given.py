"""Captions for boxes that another detector, or a person, has drawn."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch.nn import functional as F

from densecap3d.data.checks import check_boxes
from densecap3d.data.poses import axis_of_boxes, check_frame
from densecap3d.formats.labels import Labels, read_labels
from densecap3d.geometry.frame import CORNERS, UPRIGHT, Frame
from densecap3d.geometry.pose import Scale
from densecap3d.inference.preparation import Prepared
from densecap3d.ops.boxes import box_iou
from densecap3d.prediction.decoding import DecodingName
from densecap3d.prediction.predictor import Located, Predictor
from densecap3d.structures.classes import OTHERS
from densecap3d.structures.detections import DescribedObject, Description, Proposals
from densecap3d.structures.errors import InputError
from densecap3d.structures.names import class_index
from densecap3d.structures.scan import Scan

DescriptionT = TypeVar("DescriptionT", bound=Description)

CONTEXT = 1.5
"""Metres beyond a part's core in which boxes are still shown to the captioner, as its objects' neighbours."""
NEAR_IOU = 0.25
"""The IoU from which a network's own proposal is about the same object as a given box."""


def read_boxes(path: Path, scan: Scan, source: Scan | Path | str) -> Labels:
    """A file's boxes for the scan that was read from `source`. Another scan's are refused."""
    names = (scan.name,) if isinstance(source, Scan) else (str(source), scan.name)
    labels = read_labels(path, *names)
    if labels.name not in (None, *names):
        raise InputError(f"{path}: has the boxes of {labels.name!r}, and none for {scan.name!r}")
    check_frame(labels, scan, None if isinstance(source, Scan) else Path(source))
    return labels


def stated_pose(labels: Labels, up: str | None, scale: Scale) -> tuple[str | None, Scale]:
    """The up axis and scale that the options or the label file give. Both must say the same."""
    if scale == "auto" and labels.scale:  # as in `describe`'s file, which has the estimate
        scale = None
    own_up = None if labels.up is None else Frame.along(labels.up).up
    for key, option, own in (("up", up, own_up), ("scale", scale, labels.scale)):
        if option is not None and own is not None and option != own:
            raise InputError(f"{labels.path}: its {key} is {own}, and --{key} is {option}. Leave out one")
    return up or own_up, scale or labels.scale


def with_drawn_objects(description: DescriptionT, labels: Labels, prepared: Prepared) -> DescriptionT:
    """The description with a file's boxes as they are, and with the axes that training would give them."""
    up = axis_of_boxes(labels, prepared.frame) if labels.up is None else labels.up
    upright, objects = Frame.along(up), []
    for one in labels.objects:
        yaw = one.yaw or 0.0
        sides = np.abs(UPRIGHT[upright.up]) @ one.size
        corners = one.center + CORNERS @ (sides[:, None] * replace(upright, yaw=yaw).axes)  # (8, 3)
        drawn = DescribedObject(
            label=one.label,
            score=1.0 if one.score is None else one.score,
            center=tuple(one.center.tolist()),
            size=tuple(one.size.tolist()),
            yaw=yaw,
            caption=None,
            corners=tuple(map(tuple, corners.tolist())),
            captions=one.captions,
            id=one.id,
        )
        objects.append(drawn)

    parts = zip(prepared.parts, prepared.caption_points[..., :3].cpu().numpy(), strict=True)
    xyz = np.concatenate([points + part.origin for part, points in parts])
    names = [f"object {index} ({one.label})" for index, one in enumerate(objects)]
    warnings = check_boxes(prepared.scan.name, xyz, *_model_boxes(objects, prepared.frame), names)
    axes, _ = labels.model_frame(up)
    notes = (*description.notes, *labels.notes, *warnings)
    return replace(description, objects=objects, up=up, axes=axes, notes=notes)


def with_captions(
    description: DescriptionT,
    captioner: Predictor,
    prepared: Prepared,
    beams: int | None,
    decoding: DecodingName | None,
) -> DescriptionT:
    """The description with captions. Each object is captioned in the part of the scan whose core holds it."""
    objects = description.objects
    center, size = _model_boxes(objects, prepared.frame)
    classes, notes = _classes([found.label for found in objects], captioner)
    captions: dict[int, str] = {}
    for part, points in zip(prepared.parts, prepared.caption_points, strict=True):
        near = np.flatnonzero(part.holds(center, CONTEXT))
        own = part.holds(center[near], 0)
        if not own.any():
            continue
        given = _as_proposals(center[near] - part.origin, size[near], classes[near], len(captioner.classes))
        located, _ = captioner.propose(points[None], given=[given])
        if not captioner.network.needs_boxes:
            own &= _has_proposal(located, given)
        chosen = np.flatnonzero(own).tolist()
        (texts,) = captioner.caption(located, [chosen], beams, decoding)
        captions.update(zip(near[chosen].tolist(), texts, strict=True))
    if len(captions) < len(objects):
        notes.append(
            f"{len(objects) - len(captions)} of the {len(objects)} boxes have no caption, since this model "
            "describes its own proposals and has none there. The box captioner describes any box."
        )
    objects = [replace(found, caption=captions.get(index)) for index, found in enumerate(objects)]
    return replace(description, objects=objects, notes=(*description.notes, *notes))


def _as_proposals(center: np.ndarray, size: np.ndarray, classes: np.ndarray, class_count: int) -> Proposals:
    middles, sides = torch.from_numpy(center).float(), torch.from_numpy(size).float()
    every = torch.ones(len(center), dtype=torch.bool)
    class_prob = F.one_hot(torch.from_numpy(classes), class_count).float()
    return Proposals(middles, sides, every.float(), class_prob, middles, every, every)


def _has_proposal(located: Located, given: Proposals) -> np.ndarray:
    """(K,) whether the proposal that stands for each given box is on the same object."""
    assert located.proposal is not None
    proposal = located.proposal[0, : len(given.center)]
    own = located.found.detections
    center, size = own.center[0, proposal].cpu(), own.size[0, proposal].cpu()
    # A picture's box may be thinner than the error of any proposal.
    iou = box_iou(given.center, given.size.clamp(min=0.1), center, size.clamp(min=0.1))
    return (iou >= NEAR_IOU).numpy()


def _classes(labels: Sequence[str], captioner: Predictor) -> tuple[np.ndarray, list[str]]:
    """(K,) the captioner's class for each label, and a note that names the labels that it has none for."""
    if not captioner.network.needs_boxes:  # it reads no box's class
        return np.zeros(len(labels), np.int64), []
    indices = {label: class_index(label, captioner.classes) for label in dict.fromkeys(labels)}
    unknown = [label for label, index in indices.items() if index is None]
    notes = []
    if unknown:
        others = class_index(OTHERS, captioner.classes)
        if others is None:
            (nearest,) = get_close_matches(unknown[0], captioner.classes, 1, 0)
            raise InputError(
                f"the captioner has no class {unknown[0]!r}, and none for others; the nearest is {nearest!r}"
            )
        indices |= dict.fromkeys(unknown, others)
        notes.append(
            f"The captioner has no class for {', '.join(map(repr, unknown))}. It takes them for "
            f'"{OTHERS}", so their captions may name another object.'
        )
    return np.array([indices[label] for label in labels], np.int64), notes


def _model_boxes(objects: Sequence[DescribedObject], frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    """The (K, 3) centres and sizes of the axis-aligned boxes around them, in the model's frame."""
    corners = frame.to_model(np.reshape([found.corners for found in objects], (-1, 8, 3)))
    return corners.mean(1), np.ptp(corners, axis=1)
