"""Average precision and recall of boxes, as VoteNet's evaluation computes them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from densecap3d.structures.scan import Objects

THRESHOLDS = (0.25, 0.5)
SIZES = ("small", "medium", "large")
VOLUMES = (0.05, 0.3)  # cubic metres between those sizes, which cut ScanNet's boxes roughly in thirds


class RankedBoxes(NamedTuple):
    """A scene's Q boxes, each entered under every class."""

    confidence: np.ndarray  # (Q, classes)
    correct: np.ndarray  # (thresholds, Q, classes) bool
    size: np.ndarray  # (thresholds, Q, classes) the index in SIZES of the true box if correct, else its own
    truths: np.ndarray  # (sizes, classes) how many true boxes the scene has


def size_groups(edges: np.ndarray) -> np.ndarray:
    """(Q,) the index in `SIZES` of boxes with (Q, 3) edges."""
    return np.digitize(edges.prod(1), VOLUMES).astype(np.int8)


def rank_boxes(iou: np.ndarray, confidence: np.ndarray, edges: np.ndarray, objects: Objects) -> RankedBoxes:
    """Judge boxes by their (Q, K) overlap with the true ones, (Q, classes) scores and (Q, 3) edges.

    Under each class a box claims the true box that it overlaps most, and the most confident claim is correct.
    """
    own_size, true_size = size_groups(edges), size_groups(objects.size)
    correct = np.zeros((len(THRESHOLDS), *confidence.shape), bool)
    size = np.broadcast_to(own_size[:, None], correct.shape).copy()
    claims = np.zeros(iou.shape, bool)
    for index in set(objects.label.tolist()):
        members = np.flatnonzero(objects.label == index)
        claims[np.arange(len(iou)), members[iou[:, members].argmax(1)]] = True
    for level, threshold in enumerate(THRESHOLDS) if len(iou) else ():
        close = claims & (iou > threshold)
        best, found = np.where(close, confidence[:, objects.label], -1).argmax(0), close.any(0)
        winners = level, best[found], objects.label[found]
        correct[winners], size[winners] = True, true_size[found]
    truths = np.zeros((len(SIZES), confidence.shape[1]), np.int64)
    np.add.at(truths, (true_size, objects.label), 1)
    return RankedBoxes(confidence, correct, size, truths)


class Ranking:
    """The boxes of many scenes, by falling confidence under each class."""

    def __init__(self, scenes: Sequence[RankedBoxes]) -> None:
        confidence, correct, size, truths = zip(*scenes, strict=True)
        order = np.argsort(-np.concatenate(confidence).T, kind="stable")[None]
        self.correct, self.size = (
            np.take_along_axis(np.concatenate(parts, 1).transpose(0, 2, 1), order, 2)
            for parts in (correct, size)
        )
        self.truths = np.sum(truths, axis=0)

    def precision_and_recall(self, sizes: Sequence[str] = SIZES) -> tuple[np.ndarray, np.ndarray]:
        """AP and final recall x 100, each (thresholds, classes), leaving out boxes of other sizes.

        Both are NaN for a class without true boxes.
        """
        wanted = np.isin(SIZES, sizes)
        counted, truths = wanted[self.size], self.truths[wanted].sum(0)
        correct, truths = self.correct & counted, np.where(truths > 0, truths, np.nan)
        precision = correct.cumsum(2) / counted.cumsum(2).clip(min=1)
        envelope = np.maximum.accumulate(precision[..., ::-1], axis=2)[..., ::-1]
        return 100 * (envelope * correct).sum(2) / truths, 100 * correct.sum(2) / truths
