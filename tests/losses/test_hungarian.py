from itertools import permutations
from types import SimpleNamespace

import pytest
import torch

from densecap3d.losses.hungarian import MatchingCost, match
from densecap3d.ops import box_giou


def problem(seed, proposals=5):
    torch.manual_seed(seed)
    batch = SimpleNamespace(
        center=torch.rand(2, 4, 3),
        size=torch.rand(2, 4, 3),
        label=torch.randint(18, (2, 4)),
        present=torch.tensor([[True, False, True, True], [False] * 4]),
    )
    return [torch.rand(3, 2, proposals, width) for width in (19, 3, 3)], batch


@pytest.mark.parametrize("seed", range(5))
def test_each_layer_gets_the_cheapest_matching(seed):
    (logits, center, size), batch = problem(seed)
    matched, slots = match(logits, center, size, batch, MatchingCost()), [0, 2, 3]
    assert (matched[:, ~batch.present] == -1).all()
    for layer in range(3):

        def cost(rows, layer=layer):
            giou = box_giou(
                center[layer, 0, rows], size[layer, 0, rows], batch.center[0, slots], batch.size[0, slots]
            )
            return float((-2 * giou - logits[layer, 0].softmax(-1)[rows, batch.label[0, slots]]).sum())

        assert matched[layer, 0, slots].tolist() == min(map(list, permutations(range(5), 3)), key=cost)


def test_non_finite_proposals_are_passed_over():
    (logits, center, size), batch = problem(0)
    center[:, :, 0], logits[:, :, 1] = torch.nan, torch.inf
    assert set(match(logits, center, size, batch, MatchingCost())[:, batch.present].flatten().tolist()) == {
        2,
        3,
        4,
    }


def test_more_boxes_than_proposals_leave_some_unmatched():
    predictions, batch = problem(0, proposals=2)
    assert match(*predictions, batch, MatchingCost())[0, 0].sort().values.tolist() == [-1, -1, 0, 1]
