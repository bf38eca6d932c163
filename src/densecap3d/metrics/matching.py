"""Which proposal each true object gets, under each protocol."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np
import torch

from densecap3d.metrics import benchmark
from densecap3d.metrics.detection import THRESHOLDS, RankedBoxes, rank_boxes
from densecap3d.ops.boxes import box_iou
from densecap3d.structures.detections import Proposals
from densecap3d.structures.scan import Objects

Protocol = Literal["vote2cap", "scan2cap", "strict", "benchmark", "leo"]
SCAN2CAP_SLOTS = 128  # Scan2Cap pads the true boxes to this many, with empty ones at the origin


class Match(NamedTuple):
    """The proposal that an object got, and the overlap of their boxes."""

    proposal: int
    iou: float


class ClosestBox(NamedTuple):
    """The box that an object got at the highest threshold, or else the kept one that overlaps it most."""

    box: list[float]  # centre and size
    iou: float
    label: int
    objectness: float
    object_id: int | None  # the true object that the protocol assigned this box to, at any IoU


@dataclass(frozen=True)
class SceneResult:
    """All that scoring needs of one scene, small enough to send between processes."""

    scene_id: str
    boxes: RankedBoxes
    matches: dict[float, dict[int, Match]]  # per threshold, by the id of a described object
    closest: dict[int, ClosestBox]  # by the id of a described object that a kept box touches
    truth: Objects
    predictions: int  # how many proposals were kept
    captions: dict[int, str] = field(default_factory=dict)  # by proposal, without `sos` and `eos`

    @property
    def needed(self) -> list[int]:
        """The proposals whose captions are scored, in rising order."""
        return sorted({match.proposal for matches in self.matches.values() for match in matches.values()})

    def with_captions(self, captions: Mapping[int, str]) -> Self:
        """This result with a caption for each needed proposal. Other captions are dropped."""
        return replace(self, captions={proposal: captions[proposal] for proposal in self.needed})


def match_scene(
    scene_id: str, proposals: Proposals, objects: Objects, described: Sequence[int], protocol: Protocol
) -> SceneResult:
    """Match proposals to the true boxes, and keep the matches of the `described` object ids."""
    boxes = box_rows(proposals)
    kept = np.arange(len(boxes)) if protocol == "leo" else np.flatnonzero(proposals.kept.numpy())
    objectness, class_prob = proposals.objectness.double().numpy(), proposals.class_prob.double().numpy()
    rows = described_rows(objects, described)
    pairs: Iterator[tuple[int, int]]  # of a proposal and a true box. A later one wins over an earlier one
    if protocol == "benchmark":  # which sees only the submitted boxes, and only the described objects
        iou, giou = benchmark.overlaps(boxes, box_rows(objects))
        assigned = kept[benchmark.assign(giou[kept][:, rows])].tolist() if len(kept) else []
        pairs = zip(assigned, rows.tolist(), strict=False)
        ranked, counted = kept[objectness[kept] > benchmark.MIN_OBJECTNESS], rows
    else:
        own, true = torch.from_numpy(boxes)[:, None], torch.from_numpy(box_rows(objects))
        iou = box_iou(*own.split(3, -1), *true.split(3, -1)).nan_to_num(0, 0, 0).numpy()
        if protocol == "leo":
            pairs = _best_proposals(iou, rows)
        else:
            pairs = _picks(proposals, objects, iou, kept, protocol)
        ranked, counted = np.flatnonzero(proposals.ranked.numpy()), np.arange(len(objects))

    matches: dict[float, dict[int, Match]] = {threshold: {} for threshold in THRESHOLDS}
    ids, wanted = objects.object_id.tolist(), set(rows.tolist())
    assigned_to: dict[int, int] = {}
    for proposal, row in pairs:
        assigned_to[proposal] = ids[row]
        overlap = float(iou[proposal, row])
        for threshold in THRESHOLDS if row in wanted else ():
            if overlap > threshold or (overlap == threshold and protocol in ("strict", "benchmark", "leo")):
                matches[threshold][ids[row]] = Match(proposal, overlap)

    closest, labels = {}, class_prob.argmax(1)
    matched = matches[min(THRESHOLDS)] | matches[max(THRESHOLDS)]
    for row, best in zip(rows, kept[iou[kept][:, rows].argmax(0)], strict=True) if len(kept) else ():
        proposal, overlap = matched.get(ids[row], (best, float(iou[best, row])))
        if overlap > 0:
            about = int(labels[proposal]), float(objectness[proposal])
            # Under `leo` a box may serve several objects, so no other object has taken it away.
            owner = ids[row] if protocol == "leo" else assigned_to.get(int(proposal))
            closest[ids[row]] = ClosestBox(boxes[proposal].tolist(), overlap, *about, owner)

    seen = Objects(
        *(one[counted] for one in (objects.center, objects.size, objects.label, objects.object_id))
    )
    confidence = class_prob[ranked] * objectness[ranked, None]
    judged = rank_boxes(iou[ranked][:, counted], confidence, boxes[ranked, 3:], seen)
    return SceneResult(scene_id, judged, matches, closest, objects, len(kept))


def box_rows(boxes: Proposals | Objects) -> np.ndarray:
    """(N, 6) centres and sizes, in float64."""
    parts = boxes.center, boxes.size
    return np.hstack([one.double().numpy() if torch.is_tensor(one) else one for one in parts], dtype=float)


def described_rows(objects: Objects, described: Sequence[int]) -> np.ndarray:
    """The rows in `objects` of those ids that have a box, in the ids' order."""
    rows = {object_id: row for row, object_id in enumerate(objects.object_id.tolist())}
    return np.array([rows[object_id] for object_id in described if object_id in rows], np.int64)


def _best_proposals(iou: np.ndarray, rows: np.ndarray) -> Iterator[tuple[int, int]]:
    """For each of some true boxes, the proposal that overlaps it most in the (P, K) `iou`, and its row."""
    if not len(iou):
        return iter(())
    return zip(iou[:, rows].argmax(0).tolist(), rows.tolist(), strict=True)


def _picks(
    proposals: Proposals, objects: Objects, iou: np.ndarray, kept: np.ndarray, protocol: Protocol
) -> Iterator[tuple[int, int]]:
    """Each kept proposal with the one true box that it picks, the preferred ones last."""
    if not len(objects):
        return iter(())
    if protocol == "scan2cap":
        query = proposals.query_xyz.double().numpy()
        distance = np.linalg.norm(query[:, None] - objects.center, axis=2)
        pick = distance.argmin(1)
        if len(objects) < SCAN2CAP_SLOTS:
            kept = kept[(distance.min(1) <= np.linalg.norm(query, axis=1))[kept]]
    else:
        pick = iou.argmax(1)
        kept = kept[np.argsort(-iou.max(1)[kept], kind="stable")][::-1]
    return zip(kept.tolist(), pick[kept].tolist(), strict=True)
