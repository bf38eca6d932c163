from dataclasses import replace

import pytest
import torch
from tests.tiny import built_with_batch, tiny_module

from densecap3d.losses.votes import member_loss
from densecap3d.objectives.detection import SetLoss


@pytest.fixture(scope="module")
def reversed_at_the_end(rooms, tmp_path_factory):
    """Each true box is found exactly: in the last layer by the last proposals, and before by the first.

    Gives the predictions, the batch, and the (B, K) last layer's proposal of each box slot.
    """
    module, batch = built_with_batch(tiny_module("bica-fast"), rooms, tmp_path_factory.mktemp("cache"))
    batch.box_mask[:, 4:] = False
    assert batch.box_mask[:, :4].all()
    with torch.no_grad():
        found = module.network(batch.points, for_loss=True)
    logits, center, size = found.layers
    proposals = center.shape[2] - 1 - torch.arange(4)
    logits[:], center[:] = 0, 100
    for predicted, true in ((center, batch.center), (size, batch.size)):
        predicted[:-1, :, :4] = true[:, :4]
        predicted[-1][:, proposals] = true[:, :4]
    found = replace(found, fit=found.fit._replace(center=center[-1], size=size[-1]))
    expected = torch.full(batch.box_mask.shape, -1)
    expected[:, :4] = proposals
    return found, batch, expected


def test_captions_go_to_the_proposals_that_the_last_layer_matched(reversed_at_the_end):
    found, batch, expected = reversed_at_the_end
    _, matched = SetLoss()(found, batch)
    assert matched.tolist() == expected.tolist()


def test_the_fit_learns_the_members_of_the_boxes_that_it_matched_itself(reversed_at_the_end):
    found, batch, expected = reversed_at_the_end
    assigned = torch.full(found.fit.member.shape[:2], -1)
    assigned[:, expected[0, :4]] = torch.arange(4)
    fit = found.fit._replace(member=torch.randn(found.fit.member.shape, generator=torch.manual_seed(0)))
    terms, _ = SetLoss()(replace(found, fit=fit), batch)
    torch.testing.assert_close(terms["member"], member_loss(fit.member, fit.rows, assigned, batch))
