"""From a network's proposals to the boxes that a person would keep. Scoring has its own, looser rules."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from densecap3d.geometry.frame import Frame
from densecap3d.geometry.parts import Part
from densecap3d.ops.merging import drop_repeats, merge_overlaps
from densecap3d.structures.detections import DescribedObject, Proposals
from densecap3d.structures.errors import InputError

VOTENET_SHARE = 0.93
"""The share of a scan's best score from which a VoteNet without a cut shows a box.

Its own test takes too much for an object: on real scans, half of the boxes that pass it are false.
"""
SEAM = 0.25
"""Metres past its core in which a part still reports, so that no object falls between two parts."""


class Selection(NamedTuple):
    """The boxes to show of a scan."""

    scenes: list[Proposals]  # each part's, in the whole scan's frame, with `kept` marking those to show
    hidden: int  # how many more a lowest score of 0 would show


def select_objects(
    scenes: Sequence[Proposals], parts: Sequence[Part], min_score: float | None, share_of_best: float = 0.0
) -> Selection:
    """Merge the proposals of a scan's parts into one box for each object, and hide the unlikely ones.

    Args:
        scenes: Each part's proposals.
        parts: Where the parts lie.
        min_score: The lowest score to show. Without it, the network's own test of what is an object decides.
        share_of_best: Without `min_score`, a box also needs this share of the scan's best score.
    """
    if min_score is not None and not 0 <= min_score <= 1:
        raise InputError(f"min_score must be from 0 to 1, not {min_score}")
    scenes = [_placed(merge_overlaps(scene), part) for scene, part in zip(scenes, parts, strict=True)]
    center, size, score, ranked, foreground = (
        torch.cat([getattr(scene, name) for scene in scenes])
        for name in ("center", "size", "objectness", "ranked", "kept")
    )
    if min_score is None:
        likely = foreground & (score >= share_of_best * score.where(foreground, 0).max())
    else:
        likely = ranked & (score >= min_score)
    shown = torch.zeros_like(likely)
    shown[drop_repeats(center, size, score, likely)] = True
    hidden = len(drop_repeats(center, size, score, ranked)) - int(shown.sum())
    scenes = [replace(scene, kept=own) for scene, own in zip(scenes, shown.chunk(len(scenes)), strict=True)]
    return Selection(scenes, max(hidden, 0))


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


def _placed(scene: Proposals, part: Part) -> Proposals:
    """A part's proposals in the whole scan's frame. Only those in its core stay ranked and kept."""
    origin = torch.from_numpy(part.origin).float()
    center = scene.center + origin
    in_core = torch.from_numpy(part.holds(center.numpy(), SEAM))
    return replace(
        scene,
        center=center,
        query_xyz=scene.query_xyz + origin,
        ranked=scene.ranked & in_core,
        kept=scene.kept & in_core,
    )
