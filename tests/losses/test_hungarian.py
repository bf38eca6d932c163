from itertools import permutations
from types import SimpleNamespace

import pytest
import torch

from densecap3d.losses.hungarian import MatchingCost, assign, match, set_losses
from densecap3d.ops import box_giou


def problem(seed, proposals=5):
    torch.manual_seed(seed)
    batch = SimpleNamespace(
        center=torch.rand(2, 4, 3),
        size=torch.rand(2, 4, 3),
        label=torch.randint(18, (2, 4)),
        box_mask=torch.tensor([[True, False, True, True], [False] * 4]),
    )
    return [torch.rand(3, 2, proposals, width) for width in (19, 3, 3)], batch


@pytest.mark.parametrize("seed", range(5))
def test_each_layer_gets_the_cheapest_matching(seed):
    (logits, center, size), batch = problem(seed)
    matched, slots = match(logits, center, size, batch, MatchingCost()), [0, 2, 3]
    assert (matched[:, ~batch.box_mask] == -1).all()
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
    assert set(match(logits, center, size, batch, MatchingCost())[:, batch.box_mask].flatten().tolist()) == {
        2,
        3,
        4,
    }


def test_more_boxes_than_proposals_leave_some_unmatched():
    predictions, batch = problem(0, proposals=2)
    assert match(*predictions, batch, MatchingCost())[0, 0].sort().values.tolist() == [-1, -1, 0, 1]


def along_x(xs):
    """Centres of unit cubes. A shift of d leaves an IoU of (1 - d) / (1 + d)."""
    return torch.tensor([[[x, 0.0, 0.0] for x in xs]])


def crowded():
    """Two boxes and a cropped one. Proposals 0 and 1 are matched crosswise, and the others have no match."""
    true, center = along_x([0, 5, 9]), along_x([5, 0.1, 0.5, 0.9, 9, 5.2])[None]
    batch = SimpleNamespace(
        center=true,
        size=torch.ones_like(true),
        label=torch.tensor([[2, 4, 6]]),
        box_mask=torch.tensor([[True, True, False]]),
    )
    return center, torch.ones_like(center), batch, torch.tensor([[[1, 0, -1]]])


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [(1.0, [1, 0, -1, -1, -1, -1]), (0.1, [1, 0, 0, -1, -1, 1]), (0.0, [1, 0, 0, 0, -1, 1])],
)
def test_proposals_without_a_match_learn_the_present_box_that_they_overlap(overlap, expected):
    assert assign(*crowded(), overlap).flatten().tolist() == expected


def test_a_match_outranks_a_larger_overlap():
    center, size, batch, _ = crowded()
    assert assign(center, size, batch, torch.tensor([[[0, 1, -1]]]), 0.1)[0, 0, :2].tolist() == [0, 1]


def test_box_terms_are_means_over_the_assigned_proposals():
    center, size, batch, matched = crowded()
    logits = 100 * torch.eye(19)[[4, 2, 2, 18, 18, 4]][None, None]
    terms = set_losses(logits, center, size, torch.ones(1, 1, 3), batch, matched, 0.25, overlap=0.1)
    assert terms["center"] == pytest.approx((0 + 0.1 + 0.5 + 0.2) / 4)
    assert terms["cls"] == terms["size"] == 0


def test_box_terms_are_divided_by_the_mean_box_count_of_the_processes(monkeypatch):
    center, size, batch, matched = crowded()

    def center_term():
        logits = torch.zeros(1, 1, 6, 19)
        return set_losses(logits, center, size, torch.ones(1, 1, 3), batch, matched, 0.25)["center"]

    assert center_term() == pytest.approx(0.1 / 2)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda count: count.add_(6))  # the other's boxes
    assert center_term() == pytest.approx(0.1 / 4)


def test_the_centre_cost_prefers_the_nearest_proposal():
    center, size, batch, _ = crowded()
    cost = MatchingCost(giou=0, label=0, center=1)
    assert match(torch.zeros(1, 1, 6, 19), center, size, batch, cost).flatten().tolist() == [1, 0, -1]
