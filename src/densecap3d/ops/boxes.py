"""Overlap of axis-aligned boxes, given as centre and size. All functions broadcast over leading axes."""

import torch
from torch import Tensor


def bounds(center: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest and highest corner."""
    return center - size / 2, center + size / 2


def _volume(edges: Tensor) -> Tensor:
    x, y, z = edges.unbind(-1)  # the gradient of `prod` synchronises with the host
    return x * y * z


def _intersection(center_a: Tensor, size_a: Tensor, center_b: Tensor, size_b: Tensor) -> Tensor:
    (low_a, high_a), (low_b, high_b) = bounds(center_a, size_a), bounds(center_b, size_b)
    return _volume((torch.minimum(high_a, high_b) - torch.maximum(low_a, low_b)).clamp(min=0))


def box_iou(center_a: Tensor, size_a: Tensor, center_b: Tensor, size_b: Tensor) -> Tensor:
    """Intersection over union; 0 for two flat boxes."""
    intersection = _intersection(center_a, size_a, center_b, size_b)
    return intersection / (_volume(size_a) + _volume(size_b) - intersection).clamp(min=1e-8)


def box_giou(center_a: Tensor, size_a: Tensor, center_b: Tensor, size_b: Tensor) -> Tensor:
    """Generalised IoU. Edges count as at least 1 mm in the volumes, so flat boxes have a gradient."""
    intersection = _intersection(center_a, size_a, center_b, size_b)
    union = (_volume(size_a.clamp(min=1e-3)) + _volume(size_b.clamp(min=1e-3)) - intersection).clamp(min=1e-8)
    (low_a, high_a), (low_b, high_b) = bounds(center_a, size_a), bounds(center_b, size_b)
    hull = _volume((torch.maximum(high_a, high_b) - torch.minimum(low_a, low_b)).clamp(min=1e-3))
    return intersection / union - (hull - union) / hull
