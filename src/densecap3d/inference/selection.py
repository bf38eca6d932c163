"""From a network's proposals to the boxes that a person would keep. Scoring has its own, looser rules."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from densecap3d.geometry.frame import Frame
from densecap3d.geometry.parts import Part
from densecap3d.ops.merging import drop_repeats, merge_overlaps
from densecap3d.structures.detections import DescribedObject, Proposals
from densecap3d.structures.errors import InputError

SHARE_OF_BEST = 0.93
"""The lowest score that is shown by default, relative to the scan's best, so that it suits any detector."""
SEAM = 0.25
"""Metres past its core in which a part still reports, so that no object falls between two parts."""


def select_objects(
    scenes: Sequence[Proposals], parts: Sequence[Part], min_score: float | None
) -> list[Proposals]:
    """Each part's proposals in the whole scan's frame, with `kept` marking the objects to show."""
    if min_score is not None and not 0 <= min_score <= 1:
        raise InputError(f"min_score must be from 0 to 1, not {min_score}")
    scenes = [_placed(scene, part, min_score is None) for scene, part in zip(scenes, parts, strict=True)]
    center, size, score, kept = (
        torch.cat([getattr(scene, name) for scene in scenes])
        for name in ("center", "size", "objectness", "kept")
    )
    if min_score is None:
        min_score = SHARE_OF_BEST * float(score.where(kept, 0).max())
    shown = torch.zeros_like(kept)
    shown[drop_repeats(center, size, score, kept & (score >= min_score))] = True
    return [replace(scene, kept=own) for scene, own in zip(scenes, shown.chunk(len(scenes)), strict=True)]


def described_objects(scene: Proposals, frame: Frame, classes: Sequence[str]) -> list[DescribedObject]:
    """The kept proposals in the file's frame and units."""
    center, size = scene.center[scene.kept].numpy(), scene.size[scene.kept].numpy()
    captions: Sequence[str | None] = scene.captions
    columns = zip(
        scene.class_prob[scene.kept].argmax(1).tolist(),
        scene.objectness[scene.kept].tolist(),
        frame.to_file(center).tolist(),
        frame.size_to_file(size).tolist(),
        captions or [None] * len(center),
        frame.corners_to_file(center, size).tolist(),
        strict=True,
    )
    return [
        DescribedObject(
            classes[label], score, tuple(at), tuple(sides), frame.yaw, text, tuple(map(tuple, corners))
        )
        for label, score, at, sides, text, corners in columns
    ]


def _placed(scene: Proposals, part: Part, foreground: bool) -> Proposals:
    """Replace each surviving box by the mean of all that overlap it, and keep those in the part's core."""
    rows = scene.kept if foreground else scene.ranked
    scene = merge_overlaps(scene)
    origin = torch.from_numpy(part.origin).float()
    center = scene.center + origin
    return replace(
        scene,
        center=center,
        query_xyz=scene.query_xyz + origin,
        kept=rows & torch.from_numpy(part.holds(center.numpy(), SEAM)),
    )
