"""What a part's output or gradient must not depend on."""

import torch
from tests.tiny import tiny_module

from densecap3d.models.fitting import BoxFitter
from densecap3d.structures.batch import Boxes
from densecap3d.text.vocabulary import SPECIALS, Vocabulary


def test_a_boxs_prompt_does_not_depend_on_the_other_scenes_of_its_batch():
    torch.manual_seed(0)
    module = tiny_module("boxes", neighbors=4).build(Vocabulary([*SPECIALS, "a"]))
    network = module.network.eval()
    points, center = torch.rand(2, 200, module.features.channels), torch.rand(2, 5, 3)
    points[1, :, :2] += 7  # the second room lies elsewhere
    center[1, :, :2] += 7
    boxes = Boxes(center, torch.rand(2, 5, 3), torch.randint(18, (2, 5)), torch.ones(2, 5, dtype=torch.bool))

    def last_scenes_prompts(points, boxes):
        found, _ = network.locate(points, None, boxes)
        return network.prompt(found, torch.full((5,), len(points) - 1), torch.arange(5)).context

    alone = last_scenes_prompts(points[1:], Boxes(*(part[1:] for part in boxes[:4])))
    torch.testing.assert_close(last_scenes_prompts(points, boxes), alone)


def test_the_fitted_box_teaches_the_features_and_not_the_box_that_it_started_from():
    torch.manual_seed(0)
    center, size, features = (torch.rand(1, 2, 3, requires_grad=True) for _ in range(3))
    fit = BoxFitter(8, 4, 3, 1)(torch.rand(1, 50, 4), center, size, features)
    (fit.center.sum() + fit.size.sum() + fit.member.sum()).backward()
    assert features.grad.any()
    assert center.grad is None
    assert size.grad is None
