import numpy as np
import pytest
import torch

from densecap3d import InputError
from densecap3d.geometry.parts import Part
from densecap3d.inference.selection import select_objects
from densecap3d.structures.detections import Proposals


def cubes(*rows):
    """Unit cubes from rows of x, score, class and whether the network's own suppression left them."""
    x, score, label, ranked = map(torch.tensor, zip(*rows, strict=True))
    center = x.float()[:, None] * torch.tensor([1, 0, 0])
    return Proposals(
        center, torch.ones(len(x), 3), score, torch.eye(2)[label], center, ranked, ranked & (score > 0.5)
    )


def shown(scenes, parts=(Part(),), min_score=None, share=0):
    selected = select_objects(scenes, parts, min_score, share).scenes
    return [x for one in selected for x in one.center[one.kept, 0].tolist()]


def test_hidden_boxes_are_counted_without_their_repeats():
    scene = cubes(
        (0, 0.9, 0, True), (0.7, 0.3, 1, True), (3, 0.6, 0, True), (6, 0.2, 0, True), (9, 0.2, 0, False)
    )
    assert [select_objects([scene], [Part()], cut).hidden for cut in (0, None, 0.7, 1)] == [0, 1, 2, 3]


def test_without_a_cut_the_networks_own_test_decides_and_a_stated_one_is_absolute():
    sure, weak = (
        cubes((0, best, 0, True), (3, best - 0.03, 0, True), (6, best - 0.2, 0, True)) for best in (1, 0.6)
    )
    assert (shown([sure]), shown([weak])) == ([0, 3, 6], [0, 3])
    assert shown([sure], share=0.93) == shown([weak], share=0.93) == [0, 3]
    assert shown([weak], min_score=0.3) == [0, 3, 6]
    assert shown([weak], min_score=0.9) == shown([cubes((0, 0.4, 0, True))]) == []
    with pytest.raises(InputError, match="from 0 to 1"):
        shown([sure], min_score=float("nan"))


def test_a_repeat_of_another_class_is_dropped():
    assert shown([cubes((0.7, 0.98, 1, True), (0, 0.99, 0, True), (-0.9, 0.97, 0, True))]) == pytest.approx(
        [0, -0.9]
    )


def test_overlapping_proposals_vote_on_box_and_class():
    votes = cubes((0, 1.0, 0, True), (0.3, 0.75, 1, False), (0.5, 0.75, 1, False), (torch.nan, 0.9, 0, False))
    (scene,) = select_objects([votes], [Part()], None).scenes
    assert scene.center[scene.kept, 0].tolist() == pytest.approx([0.24])
    assert scene.class_prob[0].tolist() == pytest.approx([0.4, 0.6])


def test_an_object_on_a_seam_is_shown_once_and_one_in_the_overlap_by_its_own_part():
    left = Part(np.array([-3.0, 0, 0]), np.array([[-9, -9], [0, 9]]))
    right = Part(np.array([3.0, 0, 0]), np.array([[0, -9], [9, 9]]))
    scenes = [
        cubes((3.1, 0.98, 0, True), (5, 1.0, 0, True)),
        cubes((-3.1, 0.99, 0, True), (-0.9, 0.97, 0, True)),
    ]
    assert shown(scenes, [left, right]) == pytest.approx([-0.1, 2.1], abs=1e-6)
