from types import SimpleNamespace

import pytest
import torch
from tests.tiny import NETWORKS, tiny_module

from densecap3d.models.surroundings import ObjectTokens


@pytest.mark.parametrize("sample", ["votes", "tokens"])
@pytest.mark.parametrize(("share", "kept"), [(0.5, 24), (0.01, 16)])  # of 48 votes, for 16 queries
def test_queries_start_from_the_votes_likeliest_to_be_an_objects(sample, share, kept):
    torch.manual_seed(0)
    detector = NETWORKS["bica"]["detector"] | {"foreground": share, "sample": sample}
    network = tiny_module("bica", detector=detector).build(None).network
    found = network.detect(torch.rand(2, 200, 10) * 3)
    background = found.token_predictions.logits.softmax(-1)[..., -1]
    ranks = background.argsort(1).argsort(1)
    is_query = (found.votes[:, :, None] == found.detections.query_xyz[:, None]).all(-1).any(2)
    assert is_query.sum(1).tolist() == [16, 16]
    assert ranks[is_query].max() < kept


def test_object_tokens_pass_over_repeats_of_a_likelier_box():
    center = torch.tensor([[[x, 0.0, 0.0] for x in (0.1, 0, 3, 6, 3.1)]])
    boxes = SimpleNamespace(
        center=center,
        size=torch.ones_like(center),
        objectness=torch.tensor([[0.8, 0.9, 0.7, 0.1, 0.6]]),
        class_prob=torch.zeros(1, 5, 18),
    )
    found = SimpleNamespace(
        detections=boxes, scene=SimpleNamespace(low=torch.zeros(1, 1, 3), extent=torch.ones(1, 1, 3))
    )
    _, centers = ObjectTokens(4, 18, 8)(found, torch.tensor([0]), torch.tensor([2]))
    assert centers[0, :, 0].tolist() == pytest.approx([0, 3, 6, 0.1])
