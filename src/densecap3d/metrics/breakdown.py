"""Where a caption score comes from: each object, class and size, and what went wrong."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from densecap3d.formats.evidence import BADLY_BOXED, FOUND, MISSED, ObjectEvidence
from densecap3d.metrics.detection import SIZES, size_groups
from densecap3d.metrics.matching import SceneResult, box_rows
from densecap3d.structures.scan import ObjectKey, Objects

Found = dict[str, dict[ObjectKey, str]]
"""The matched objects' captions, by their scores' suffix: "@0.25" and then "@0.5", or only the empty one."""

ATTAINABLE = "attainable_cider"
LOSSES = {MISSED: "missed", BADLY_BOXED: "badly_boxed", FOUND: "badly_described"}


def gather_evidence(
    references: Mapping[ObjectKey, list[str]],
    found: Found,
    columns: Mapping[str, list[float]],
    truth: Mapping[str, Objects],
    scenes: Mapping[str, SceneResult],
    classes: Sequence[str],
) -> list[ObjectEvidence]:
    """A row for each object of `references`. `columns` has their sentence scores, in the same order."""
    known: dict[ObjectKey, dict[str, Any]] = defaultdict(dict)
    for scene_id, objects in truth.items():
        arrays = objects.object_id, objects.label, size_groups(objects.size), box_rows(objects)
        for object_id, label, size, box in zip(*(array.tolist() for array in arrays), strict=True):
            known[scene_id, object_id].update(label=classes[label], size_group=SIZES[size], true_box=box)
    for scene_id, scene in scenes.items():
        for object_id, (box, iou, label, objectness, owner) in scene.closest.items():
            known[scene_id, object_id].update(
                box=box, iou=iou, box_label=classes[label], objectness=objectness, box_object_id=owner
            )
    loose, tight = found[min(found)], found[max(found)]
    return [
        ObjectEvidence(
            seed=0,
            scene_id=key[0],
            object_id=key[1],
            outcome=FOUND if key in tight else BADLY_BOXED if key in loose else MISSED,
            caption=tight.get(key, loose.get(key)),
            references=references[key],
            scores=dict(zip(columns, scores, strict=True)),
            predictions=scenes[key[0]].predictions if scenes else None,
            **known[key],
        )
        for key, *scores in zip(references, *columns.values(), strict=True)
    ]


def scores_by(
    evidence: Sequence[ObjectEvidence], group_of: Callable[[ObjectEvidence], str | None], order: Sequence[str]
) -> dict[str, dict[str, float]]:
    """Per score and group, the mean sentence score; and each group's `objects`. Empty groups are left out."""
    members = defaultdict(list)
    for row in evidence:
        members[group_of(row)].append(row.scores)
    groups = {group: members[group] for group in order if group in members}
    if not groups:
        return {}
    return {
        name: {group: fmean([scores[name] for scores in rows]) for group, rows in groups.items()}
        for name in evidence[0].scores
    } | {"objects": {group: len(rows) for group, rows in groups.items()}}


def lost_cider(evidence: Sequence[ObjectEvidence], score: str) -> dict[str, float]:
    """The `attainable` CIDEr, and how much of the gap down to `score` each kind of object accounts for."""
    if not evidence or ATTAINABLE not in evidence[0].scores:
        return {}
    lost = dict.fromkeys(LOSSES.values(), 0.0)
    for row in evidence:
        lost[LOSSES[row.outcome]] += (row.scores[ATTAINABLE] - row.scores[score]) / len(evidence)
    if "@" not in score:  # another evaluator matched these, and its misses may have had a box
        del lost[LOSSES[BADLY_BOXED]]
    return {"attainable": fmean([row.scores[ATTAINABLE] for row in evidence])} | lost
