import pytest
import torch
from tests.tiny import tiny_module

from densecap3d import ops
from densecap3d.models.boxes import as_detections, point_weights
from densecap3d.structures.batch import Boxes
from densecap3d.text.vocabulary import SPECIALS, Vocabulary
from densecap3d.training.boxes import BoxNoise


def room(count, scenes=1):
    torch.manual_seed(count)
    center, size = torch.rand(scenes, count, 3) * 4, torch.rand(scenes, count, 3) + 0.5
    boxes = Boxes(
        center, size, torch.randint(18, (scenes, count)), torch.ones(scenes, count, dtype=torch.bool)
    )
    return torch.rand(scenes, 2000, 10) * torch.tensor([5, 4, 3, *[0.2] * 7]), boxes


@pytest.fixture(scope="module")
def tokens():
    """The first box's tokens."""
    torch.manual_seed(0)
    network = tiny_module("boxes", neighbors=6).build(Vocabulary([*SPECIALS, "a"])).network.eval()
    first = torch.tensor([0])
    return lambda points, boxes: network.prompt(network.locate(points, None, boxes)[0], first, first).context


def test_a_point_counts_most_for_its_smallest_box_and_the_floor_for_none():
    bed, pillow, empty = [0, 0, 0.3, 2, 2, 0.8], [0, 0, 0.6, 0.4, 0.4, 0.2], [5, 5, 1, 1, 1, 1]
    center, size = torch.tensor([[bed, pillow, empty, pillow]]).split(3, -1)
    xyz = torch.tensor([[[0, 0, 0.6], [0.8, 0, 0.5], [0.8, 0, 0.01], [1.1, 0, 0.5]]])
    boxes = as_detections(Boxes(center, size, torch.zeros(1, 4), torch.arange(4)[None] < 3), 1)
    expected = torch.tensor([[0.013, 0.987, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
    torch.testing.assert_close(point_weights(xyz, torch.zeros(1, 1), boxes)[0], expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("count", [1, 3, 20])
def test_the_order_of_the_boxes_their_padding_and_the_rooms_pose_change_nothing(tokens, count):
    points, boxes = room(count)
    expected, order = tokens(points, boxes), torch.cat([torch.tensor([0]), torch.randperm(count - 1) + 1])
    padded = Boxes(*(torch.cat([part[:, order], part], 1) for part in boxes))
    padded.mask[:, count:] = False
    torch.testing.assert_close(tokens(points, padded), expected)

    def turn(xyz):
        return xyz[..., [1, 0, 2]] * torch.tensor([-1, 1, 1]) + torch.tensor([3, -2, 1])

    turned = boxes._replace(center=turn(boxes.center), size=boxes.size[..., [1, 0, 2]])
    points = torch.cat([turn(points[..., :3]), points[..., 3:]], -1)
    torch.testing.assert_close(tokens(points, turned), expected, rtol=0, atol=1e-4)


def test_an_object_is_told_its_colours_and_its_near_neighbours_but_not_the_far_ones(tokens):
    points, boxes = room(20)
    expected, by_distance = (
        tokens(points, boxes),
        (boxes.center - boxes.center[:, :1]).norm(dim=-1)[0].argsort(),
    )
    for row, matters in ((by_distance[1], True), (by_distance[-1], False)):
        label = boxes.label.clone()
        label[0, row] = (label[0, row] + 1) % 18
        assert torch.allclose(tokens(points, boxes._replace(label=label)), expected) != matters
    points[..., 3] += 0.2
    assert not torch.allclose(tokens(points, boxes), expected, atol=1e-3)


def test_noise_runs_from_none_to_a_poor_detectors():
    _, boxes = room(50, scenes=200)
    noisy = BoxNoise(jitter=0.15, drop=0.3, relabel=0.2)(boxes)
    iou = ops.box_iou(*noisy[:2], *boxes[:2]).mean(1)
    assert (iou.max() > 0.95, 0.4 < iou.min() < 0.6) == (True, True)
    assert float((~noisy.mask).float().mean()) == pytest.approx(0.15, abs=0.02)
    assert float((noisy.label != boxes.label).float().mean()) == pytest.approx(0.09, abs=0.02)
    torch.testing.assert_close(BoxNoise(0, 0, 0)(boxes), boxes)
