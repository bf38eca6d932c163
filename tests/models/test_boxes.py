import pytest
import torch
from tests.tiny import tiny_module

from densecap3d import ops
from densecap3d.models.box_encoders import as_detections, point_weights
from densecap3d.structures.batch import Boxes
from densecap3d.structures.inputs import Features
from densecap3d.text.vocabulary import SPECIALS, Vocabulary
from densecap3d.training.noise import BoxNoise


def room(count, scenes=1):
    torch.manual_seed(count)
    center, size = torch.rand(scenes, count, 3) * 4, torch.rand(scenes, count, 3) + 0.5
    boxes = Boxes(
        center, size, torch.randint(18, (scenes, count)), torch.ones(scenes, count, dtype=torch.bool)
    )
    return torch.rand(scenes, 2000, 6) * torch.tensor([5, 4, 3, 0.2, 0.2, 0.2]), boxes


@pytest.fixture(scope="module", params=["points", "boxes"])
def tokens(request):
    """The first box's tokens."""
    torch.manual_seed(0)
    module = tiny_module("boxes", neighbors=6, detector={"width": 24, "reads": request.param})
    module.features = Features(normal=False, height=False)
    network = module.build(Vocabulary([*SPECIALS, "a"])).network.eval()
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
    padded = Boxes(*(torch.cat([part[:, order], part], 1) for part in boxes[:4]))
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
    assert float((~noisy.neighbor).float().mean()) == pytest.approx(0.15, abs=0.02)
    assert float((noisy.label != boxes.label).float().mean()) == pytest.approx(0.09, abs=0.02)
    torch.testing.assert_close(BoxNoise(0, 0, 0)(boxes)[:4], boxes[:4])


def test_a_box_is_confused_with_its_lookalike_in_another_scene():
    size = torch.tensor([[0.2, 0.21, 2], [2.1, 0.3, 0.2]])[..., None].expand(2, 3, 3)
    mask = torch.tensor([[True, True, True], [True, True, False]])
    boxes = Boxes(size / 2, size, torch.arange(6).view(2, 3), mask)
    torch.manual_seed(0)
    drawn = torch.stack([BoxNoise(0, 0, 0, confuse=1)(boxes).label for _ in range(50)])
    assert [set(labels.tolist()) for labels in drawn.flatten(1).T[:5]] == [
        {0, 4},
        {1, 4},
        {2, 3},
        {3, 2},
        {4, 1},
    ]


def test_a_coarsened_scene_has_only_scanrefers_classes():
    classes = ("office chair", "chair", "couch", "pillow", "others")
    boxes = room(5)[1]._replace(label=torch.arange(5)[None])
    assert BoxNoise(0, 0, 0, coarsen=1)(boxes, classes).label.tolist() == [[1, 1, 2, 4, 4]]


def test_colour_noise_changes_brightness_more_than_hue():
    _, boxes = room(50, scenes=200)
    color = BoxNoise(color=0.1)(boxes._replace(color=torch.zeros_like(boxes.center))).color
    brightness = color.mean(-1, keepdim=True)
    assert float(brightness.std()) == pytest.approx(0.1 / 3**0.5, rel=0.1)
    assert 0 < (color - brightness).std() < 0.3 * brightness.std()


def test_an_objects_duplicate_is_not_its_neighbour_but_a_name_reaches_its_prompt():
    module = tiny_module("boxes", detector={"width": 24, "reads": "boxes"})
    network = module.build(Vocabulary([*SPECIALS, "chair", "bed"])).network.eval()
    center = torch.tensor([[[0.0, 0, 0], [0.1, 0, 0], [1, 0, 0]]])
    label, first = torch.tensor([[2, 2, 4]]), torch.tensor([0])  # two chairs and a table
    boxes = Boxes(center, torch.ones_like(center), label, label > 0, color=torch.zeros_like(center))
    found, _ = network.locate(torch.empty(1, 0, 6), None, boxes)
    assert network.prompter(found, first, first).xyz[0, :3, 0].tolist() == [0, 1, 0]

    network.prompt(found, first, first).context[..., 0].sum().backward()
    assert network.decoder.embedding.weight.grad.any(1).tolist() == [False] * 4 + [True, False]
