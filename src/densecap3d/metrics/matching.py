"""Which proposal each true object gets, under each protocol."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np
import torch

from densecap3d.metrics.detection import THRESHOLDS, RankedBoxes, rank_boxes
from densecap3d.ops.boxes import box_iou
from densecap3d.structures.detections import Proposals
from densecap3d.structures.scan import Objects

Protocol = Literal["vote2cap", "scan2cap", "strict"]
SCAN2CAP_SLOTS = 128  # Scan2Cap pads the true boxes to this many, with empty ones at the origin


class Match(NamedTuple):
    """The proposal that an object got, and the overlap of their boxes."""

    proposal: int
    iou: float


@dataclass(frozen=True)
class SceneResult:
    """All that scoring needs of one scene, small enough to send between processes."""

    scene_id: str
    boxes: RankedBoxes
    matches: dict[float, dict[int, Match]]  # per threshold, by the id of a described object
    captions: dict[int, str] = field(default_factory=dict)  # by proposal, without `sos` and `eos`

    @property
    def needed(self) -> list[int]:
        """The proposals whose captions are scored, in rising order."""
        return sorted({match.proposal for matches in self.matches.values() for match in matches.values()})

    def with_captions(self, captions: Mapping[int, str]) -> Self:
        """This result with a caption for each needed proposal. Other captions are dropped."""
        return replace(self, captions={proposal: captions[proposal] for proposal in self.needed})


def match_scene(
    scene_id: str, proposals: Proposals, objects: Objects, described: Iterable[int], protocol: Protocol
) -> SceneResult:
    """Match proposals to all true boxes, and keep the matches of the `described` object ids."""
    center, size = proposals.center.double()[:, None], proposals.size.double()[:, None]
    true = torch.tensor(objects.center).double(), torch.tensor(objects.size).double()
    iou = box_iou(center, size, *true).nan_to_num(0, 0, 0).numpy()
    confidence = (proposals.class_prob.double() * proposals.objectness.double()[:, None]).numpy()
    ranked, kept = proposals.ranked.numpy(), np.flatnonzero(proposals.kept.numpy())

    matches: dict[float, dict[int, Match]] = {threshold: {} for threshold in THRESHOLDS}
    if len(objects):
        # Each proposal picks one box. Where several pick the same, the one that comes later below wins.
        if protocol == "scan2cap":
            query = proposals.query_xyz.double().numpy()
            distance = np.linalg.norm(query[:, None] - objects.center, axis=2)
            pick = distance.argmin(1)
            if len(objects) < SCAN2CAP_SLOTS:
                kept = kept[(distance.min(1) <= np.linalg.norm(query, axis=1))[kept]]
        else:
            pick = iou.argmax(1)
            kept = kept[np.argsort(-iou.max(1)[kept], kind="stable")][::-1]
        wanted = set(described)
        for proposal, box in zip(kept.tolist(), pick[kept], strict=True):
            object_id, overlap = int(objects.object_id[box]), float(iou[proposal, box])
            for threshold in THRESHOLDS if object_id in wanted else ():
                if overlap > threshold or (protocol == "strict" and overlap == threshold):
                    matches[threshold][object_id] = Match(proposal, overlap)
    boxes = rank_boxes(iou[ranked], confidence[ranked], size[:, 0].numpy()[ranked], objects)
    return SceneResult(scene_id, boxes, matches)
