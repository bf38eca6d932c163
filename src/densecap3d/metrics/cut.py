"""The objectness under which a box costs more F1 than it earns, for `describe` and for the benchmark."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from densecap3d.metrics import benchmark
from densecap3d.metrics.corpus import Corpus
from densecap3d.metrics.evaluator import Evaluator, with_markers
from densecap3d.metrics.matching import box_rows, described_rows
from densecap3d.ops.boxes import box_iou
from densecap3d.ops.merging import drop_repeats, merge_overlaps
from densecap3d.ops.suppression import MIN_OBJECTNESS
from densecap3d.structures.detections import Proposals
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Objects, References

THRESHOLD = 0.5
"""The IoU from which the benchmark scores a box's caption."""
FOUND_IOU = 0.25
"""The IoU above which a box that `describe` shows has found an object."""


class JudgedBoxes(NamedTuple):
    """The S boxes that `describe` would show of one scene without a cut, best first."""

    objectness: np.ndarray  # (S,)
    true: np.ndarray  # (S,) bool: the box finds an object that no better box has found
    objects: int  # how many true objects the scene has


def judge_boxes(proposals: Proposals, objects: Objects) -> JudgedBoxes:
    """All that `detection_cut` needs of one scene. Classes and captions play no part."""
    merged = merge_overlaps(proposals)
    shown = drop_repeats(merged.center, merged.size, merged.objectness, merged.ranked)
    boxes = torch.from_numpy(box_rows(merged))[shown, None]  # (S, 1, 6)
    true_boxes = torch.from_numpy(box_rows(objects))  # (K, 6)
    iou = box_iou(*boxes.split(3, -1), *true_boxes.split(3, -1)).numpy()  # (S, K)
    true = np.zeros(len(shown), bool)
    for index, overlaps in enumerate(iou):
        if overlaps.max(initial=0) > FOUND_IOU:
            true[index] = True
            iou[:, overlaps.argmax()] = 0
    return JudgedBoxes(merged.objectness[shown].double().numpy(), true, len(objects))


def detection_cut(scenes: Sequence[JudgedBoxes]) -> float | None:
    """The lowest score to show that gives these scenes the best F1, or None if no box is true.

    The cut lies halfway between the last box that it shows and the first that it hides.
    """
    if not any(scene.true.any() for scene in scenes):
        return None
    objectness = np.concatenate([scene.objectness for scene in scenes])
    true = np.concatenate([scene.true for scene in scenes])
    order = np.argsort(-objectness, kind="stable")
    last_shown = objectness[order]
    first_hidden = np.append(last_shown[1:], MIN_OBJECTNESS)
    objects = sum(scene.objects for scene in scenes)
    f1 = benchmark.f1(true[order].cumsum(), objects, np.arange(1, len(order) + 1))
    f1[last_shown == first_hidden] = 0  # no cut parts equal scores
    best = f1.argmax()
    return float(last_shown[best] + first_hidden[best]) / 2


class Cut(NamedTuple):
    """The lowest objectness to submit, and the `cider_f1@0.5` with it and with all boxes."""

    objectness: float
    f1: float
    uncut_f1: float


def choose_cut(scenes: Mapping[str, Proposals], truth: Mapping[str, Objects], references: References) -> Cut:
    """The cut for `write_submission` that gives the best `cider_f1@0.5`, and the lowest of equally good ones.

    Every objectness that occurs is tried, with the assignment that the benchmark would then make.

    Args:
        scenes: The validation scans' proposals, with a caption for each kept one.
        truth: Their true boxes.
        references: Their captions. Those of other scans are left out.

    Example:
        write_submission(path, test_scenes, choose_cut(val_scenes, truth, references).objectness)
    """
    evaluator = Evaluator({key: texts for key, texts in references.items() if key[0] in scenes}, "benchmark")
    if not evaluator.sentences:
        raise InputError("a cut is chosen on scans with described objects, and these have none")
    corpus = Corpus(list(evaluator.sentences.values()))
    documents = {key: row for row, key in enumerate(evaluator.sentences)}

    # Only a box that overlaps an object enough can earn anything, so only those captions are scored.
    pairs, candidates, owners = [], [], []
    for scene_id, described in evaluator.described.items():
        proposals, objects = scenes[scene_id], truth[scene_id]
        kept, rows = proposals.kept.numpy(), described_rows(objects, described)
        iou, giou = benchmark.overlaps(box_rows(proposals)[kept], box_rows(objects)[rows])
        pairs.append((proposals.objectness.double().numpy()[kept], giou, iou >= THRESHOLD))
        for box, column in np.argwhere(iou >= THRESHOLD):
            candidates.append(with_markers(proposals.captions[box]))
            owners.append(documents[scene_id, int(objects.object_id[rows[column]])])
    ciders = np.split(100 * corpus.cider(candidates, owners), np.cumsum([hit.sum() for *_, hit in pairs]))

    # Each scan starts with one box whatever the cut. Every further box, best first, adds a gain to the total.
    start, levels, gains = 0.0, [np.zeros(0)], [np.zeros(0)]
    for (objectness, giou, hit), cider in zip(pairs, ciders, strict=False):
        if len(order := np.argsort(-objectness, kind="stable")):
            totals = _totals(order, giou, hit, cider)
            start += totals[0]
            levels.append(objectness[order[1:]])
            gains.append(np.diff(totals))
    level, gain = np.concatenate(levels), np.concatenate(gains)
    order = np.argsort(-level, kind="stable")
    total = start + np.append(0, gain[order].cumsum())
    cuts = np.unique(np.append(level, [0, 1]))
    passed = np.searchsorted(-level[order], -cuts, "right")
    scores = benchmark.f1(total[passed], len(documents), len(pairs) + passed)
    return Cut(float(cuts[scores.argmax()]), float(scores.max()), float(scores[0]))


def _totals(order: np.ndarray, giou: np.ndarray, hit: np.ndarray, cider: np.ndarray) -> np.ndarray:
    """(P,) what a scan earns with the first 1 to P boxes of `order`. `cider` has a score for each `hit`."""
    earned, objects = np.zeros(hit.shape), np.arange(hit.shape[1])
    earned[hit] = cider
    subsets = (np.sort(order[: count + 1]) for count in range(len(order)))
    return np.array([earned[boxes[benchmark.assign(giou[boxes])], objects].sum() for boxes in subsets])
