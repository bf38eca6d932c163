import numpy as np
import pytest
import torch
from tests.ops.clouds import KINDS, check_suppression, cloud, crowded_boxes, detections

from densecap3d import ops
from densecap3d.structures.detections import Detections


def cubes(xs, objectness, labels=None):
    """Unit cubes along the x axis."""
    center = torch.tensor([[[x, 0.0, 0.0] for x in xs]])
    labels = torch.tensor([labels or [0] * len(xs)])
    return detections(center, torch.ones_like(center), torch.tensor([objectness]), labels)


def ranked(boxes, xyz=None):
    xyz = boxes.center.repeat(1, 5, 1) if xyz is None else xyz
    return ops.suppress(boxes, xyz)[0][0].nonzero()[:, 0].tolist()


def test_only_a_survivor_of_the_same_class_suppresses(backend):
    assert ranked(cubes([0, 0.5, 1, 0], [0.9, 0.8, 0.7, 0.6], [0, 0, 0, 1])) == [0, 2, 3]


def test_a_box_needs_five_points_and_its_faces_count(backend):
    xyz = torch.tensor([[[0.5, 0.5, -0.5]] * 5 + [[3.0, 0, 0]] * 4])
    assert ranked(cubes([0, 3, -0.1], [0.6, 0.9, 0.9]), xyz) == [0]


def test_the_best_box_stays_if_all_are_empty(backend):
    assert ranked(cubes([0, 3, torch.nan], [0.6, 0.7, 0.9]), torch.full((1, 9, 3), 50.0)) == [1]


def test_unlikely_boxes_are_ranked_but_not_kept(backend):
    boxes = cubes([0, 2, 4], [0.05, 0.06, 0.9])
    masks = ops.suppress(boxes, boxes.center.repeat(1, 5, 1))
    assert [mask.tolist() for mask in masks] == [[[False, True, True]], [[False, False, True]]]


@pytest.mark.parametrize("field", ["center", "size", "objectness", "class_prob"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_box_that_is_not_finite_is_never_ranked_and_suppresses_nothing(backend, field, value):
    boxes, xyz = cubes([0, 0], [0.9, 0.8]), torch.zeros(1, 5, 3)
    getattr(boxes, field)[0, 0] = value
    assert ranked(boxes, xyz) == [1]
    getattr(boxes, field)[0, 1] = value
    assert ranked(boxes, xyz) == []


@pytest.mark.parametrize("kind", KINDS)
def test_suppression_follows_the_rule(backend, kind):
    for n, p in [(9, 1), (150, 60), (5000, 60)]:
        check_suppression(crowded_boxes(p, seed=n), cloud(kind, n))


@pytest.mark.parametrize("name", ["votenet_xyz", "votenet_xyz_color_normal", "vote2cap_fixture"])
def test_the_references_keep_the_same_boxes(backend, real_data, name):
    golden = {key: torch.from_numpy(v)[None] for key, v in np.load(real_data / f"golden/{name}.npz").items()}
    xyz = torch.from_numpy(np.load(real_data / "golden/input.npz")["points"])[None, :, :3]
    objectness, class_prob = golden["objectness"], golden["class_prob"]
    foreground = objectness > 0.5
    if name == "vote2cap_fixture":  # its background competes with each class
        foreground = class_prob.amax(-1) > 1 - objectness
    boxes = Detections(
        golden["center"], golden["size"], objectness, class_prob, foreground, golden["query_xyz"]
    )
    assert torch.equal(ops.suppress(boxes, xyz)[1], golden["kept"])
