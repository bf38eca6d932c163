"""Seeded clouds that strain the kernels, and the checks that every back end must pass on them."""

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment

from densecap3d import ops
from densecap3d.ops import reference
from densecap3d.ops.assignment import linear_assignment
from densecap3d.structures.detections import Detections

KINDS = ("room", "lattice", "duplicates", "one spot", "line", "outliers", "far apart", "holes", "no number")


def cloud(kind, n, seed=0):
    """(2, n, 3) points."""
    random = np.random.default_rng(seed)
    xyz = random.random((2, n, 3)) * [4, 3, 1] - 1
    rare = random.random((2, n)) < 0.05
    match kind:
        case "lattice":  # ties, and distances that equal the radius
            xyz = np.round(xyz * 4) / 4
        case "duplicates":
            xyz = xyz[:, random.integers(min(n, 7), size=n)]
        case "one spot":
            xyz[:] = 2.5
        case "line":
            xyz[..., 1:] = 0
        case "outliers":  # the squares of the largest overflow
            xyz[rare] *= 10.0 ** random.integers(2, 37, (rare.sum(), 1))
        case "far apart":
            xyz[:, ::2] += 3e5
        case "holes":
            rare[0, 0] = True
            xyz[rare, random.integers(3, size=rare.sum())] = random.choice(
                [np.nan, np.inf, -np.inf], rare.sum()
            )
        case "no number":
            xyz[0], xyz[1] = np.nan, np.inf
    return torch.from_numpy(xyz).float()


def detections(center, size, objectness, label):
    class_prob = torch.nn.functional.one_hot(label, 18).float()
    return Detections(center, size, objectness, class_prob, objectness > 0.5, center)


def crowded_boxes(p, seed=0):
    """Boxes in the room of `cloud` that overlap, tie in objectness, and are often empty."""
    generator = torch.Generator().manual_seed(seed)
    center, size = torch.rand(2, 2, p, 3, generator=generator)
    objectness = torch.randint(12, (2, p), generator=generator) / 11
    return detections(
        center * 0.8 - 0.6, size + 0.2, objectness, torch.randint(2, (2, p), generator=generator)
    )


def check_sampling(xyz, count, device="cpu"):
    picks = ops.farthest_point_sample(xyz.to(device), count)
    torch.testing.assert_close(picks, reference.farthest_point_sample(xyz, count).to(device))


def check_balls(xyz, m, radius, count, device="cpu"):
    centers = torch.cat([xyz[:, :m], xyz[:, :2] + 0.3, xyz[:, :1] + 50], 1)
    expected = reference.ball_query(xyz, centers, float(np.float32(radius) ** 2), count)
    found = ops.ball_query(xyz.to(device), centers.to(device), radius, count)
    torch.testing.assert_close(found, expected.to(device))


def check_suppression(boxes, xyz, device="cpu"):
    moved = Detections(**{name: value.to(device) for name, value in vars(boxes).items()})
    ranked, kept = ops.suppress(moved, xyz.to(device))
    for b, points in enumerate(xyz):
        center, size, score = boxes.center[b], boxes.size[b], boxes.objectness[b]
        low, high = ops.bounds(center, size)
        label, iou = boxes.class_prob[b].argmax(-1), ops.box_iou(center[:, None], size[:, None], center, size)
        order = sorted(range(len(score)), key=lambda i: -score[i])
        full = [i for i in order if ((low[i] <= points) & (points <= high[i])).all(-1).sum() >= 5]
        winners = []
        for i in full or order[:1]:
            if not any(label[i] == label[j] and iou[i, j] > 0.25 for j in winners):
                winners.append(i)
        assert ranked[b].nonzero()[:, 0].tolist() == sorted(i for i in winners if score[i] > 0.05)
    assert torch.equal(kept, ranked & moved.foreground)


def check_assignment(k, p, levels, device="cpu"):
    """Costs of few `levels` have many cheapest pairings, so it is their cost that must equal SciPy's."""
    generator = torch.Generator().manual_seed(k * p)
    cost = torch.randint(levels, (4, k, p), generator=generator) / levels - 0.7
    absent = torch.rand(4, k, generator=generator) < torch.tensor([[0], [0.3], [0.7], [1]])
    cost[absent] = torch.inf
    paired = linear_assignment(cost.to(device)).cpu()
    assert (paired[absent] == -1).all()
    for matrix, columns in zip(cost.double(), paired, strict=True):
        real = matrix[matrix[:, 0].isfinite()].numpy()
        rows = (columns >= 0).nonzero()[:, 0]
        assert len(rows) == len(columns[rows].unique()) == min(real.shape)
        assert matrix[rows, columns[rows]].sum() == pytest.approx(real[linear_sum_assignment(real)].sum())
