"""Average precision and recall of boxes, as VoteNet's evaluation computes them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

THRESHOLDS = (0.25, 0.5)


class RankedBoxes(NamedTuple):
    """A scene's Q boxes, each entered under every class."""

    confidence: np.ndarray  # (Q, classes)
    correct: np.ndarray  # (thresholds, Q, classes) bool
    truths: np.ndarray  # (classes,) how many true boxes the scene has


def rank_boxes(iou: np.ndarray, confidence: np.ndarray, label: np.ndarray) -> RankedBoxes:
    """Judge boxes by their (Q, K) overlap with the true ones, (Q, classes) scores and the (K,) true classes.

    Under each class a box claims the true box that it overlaps most, and the most confident claim is correct.
    """
    correct = np.zeros((len(THRESHOLDS), *confidence.shape), bool)
    for index in np.unique(label):
        order = np.argsort(-confidence[:, index], kind="stable")
        overlap = iou[order][:, label == index]
        claim, best = overlap.argmax(1), overlap.max(1)
        for level, threshold in enumerate(THRESHOLDS):
            close = best > threshold
            _, first = np.unique(claim[close], return_index=True)
            correct[level, order[close][first], index] = True
    return RankedBoxes(confidence, correct, np.bincount(label, minlength=confidence.shape[1]))


def precision_and_recall(scenes: Sequence[RankedBoxes]) -> tuple[np.ndarray, np.ndarray]:
    """AP and final recall x 100, each (thresholds, classes). Both are NaN for a class without true boxes."""
    confidence = np.concatenate([scene.confidence for scene in scenes])
    correct = np.concatenate([scene.correct for scene in scenes], axis=1)
    truths = np.sum([scene.truths for scene in scenes], axis=0)
    truths = np.where(truths > 0, truths, np.nan)
    correct = np.take_along_axis(correct, np.argsort(-confidence, axis=0, kind="stable")[None], axis=1)
    precision = correct.cumsum(1) / np.arange(1, len(confidence) + 1)[:, None]
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    return 100 * (envelope * correct).sum(1) / truths, 100 * correct.sum(1) / truths
