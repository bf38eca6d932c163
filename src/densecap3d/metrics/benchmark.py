"""The arithmetic of the online benchmark's evaluator, oddities included."""

import re

import numpy as np

RESCAN = re.compile(r"scene\d+_(?!00$)\d+")  # the benchmark has only the first scan of each room
MIN_OBJECTNESS = 0.05  # for mAP
MIN_EDGE = 1e-3


def overlaps(boxes: np.ndarray, true_boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (P, K) IoU and "GIoU" of (P, 6) and (K, 6) centres and sizes.

    The evaluator's GIoU looks for the footprints' overlap in the x-z plane, where there is never any. What is
    left of it is the sum of both volumes over the volume that encloses them, less 1.
    """
    (center, size), (true_center, true_size) = np.split(boxes[:, None], 2, -1), np.split(true_boxes, 2, -1)
    with np.errstate(all="ignore"):
        lows = center - size / 2, true_center - true_size / 2
        highs = center + size / 2, true_center + true_size / 2
        shared = (np.minimum(*highs) - np.maximum(*lows)).clip(min=0).prod(-1)
        iou = shared / (size.prod(-1) + true_size.prod(-1) - shared + 1e-8)
        hull = (np.maximum(*highs) - np.minimum(*lows)).prod(-1)
        both = size.clip(min=MIN_EDGE).prod(-1) + true_size.clip(min=MIN_EDGE).prod(-1)
        giou = np.where((hull > 2e-8) & (both > 4e-8), both / hull - 1, 0)
    return np.nan_to_num(iou), np.where(np.isfinite(hull), giou, -1)


def assign(giou: np.ndarray) -> np.ndarray:
    """(K,) the prediction that each object gets: one to one, but the first for any object left over."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and only this protocol needs it

    predictions, objects = linear_sum_assignment(-giou)
    assigned = np.zeros(giou.shape[1], np.int64)
    assigned[objects] = predictions
    return assigned


def f1(total: np.ndarray | float, objects: np.ndarray | float, predictions: np.ndarray | float) -> np.ndarray:
    """The harmonic mean of precision and recall, given the `total` of the hits' sentence scores."""
    return np.divide(2 * total, objects + predictions)
