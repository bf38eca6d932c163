from dataclasses import replace

import pytest
import torch
from tests.tiny import built_with_batch, tiny_module

from densecap3d.data.transforms import Augmentation
from densecap3d.losses.relations import box_relations, relation_labels

ANCHOR = ([0, 2], [0, 1], [0, 0.8])


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        (([3, 4], [-2, -1], [0, 0.9]), [1, -1, 0]),
        (([1.5, 2.5], [-0.5, 0.5], [0.75, 1.25]), [1, -1, 1]),
        (([1.25, 1.875], [0.125, 0.5], [0.5, 0.75]), [1, -1, 1]),
        (([0.75, 1.25], [0.125, 0.875], [0.125, 0.5]), [0, 0, 0]),
        (([-0.25, 4], [-3, 1.25], [-0.5, 2]), [1, -1, 0]),
        (([0.125, 2.125], [0.25, 1.25], [0.25, 1]), [0, 1, 1]),
        (([0, 2.21875], [0, 0.5], [-1, -0.25]), [0, -1, -1]),
        (([1, 2], [0.125, 1], [1.5, 2]), [1, 0, 1]),
    ],
)
def test_worked_examples(box, expected):
    ends = torch.tensor([box, ANCHOR])
    relations = box_relations(ends.mean(-1), ends[..., 1] - ends[..., 0])
    assert relations[0, 1].tolist() == (-relations[1, 0]).tolist() == expected


@pytest.mark.parametrize("seed", range(5))
def test_relations_are_antisymmetric_with_ties_and_flat_boxes(seed):
    center, size = torch.randint(0, 8, (2, 3, 30, 3), generator=torch.Generator().manual_seed(seed)) / 4
    relations = box_relations(center, size)
    assert torch.equal(relations, -relations.transpose(1, 2))
    assert relations.unique().tolist() == [-1, 0, 1]


@pytest.mark.parametrize("seed", range(6))
def test_labels_are_those_of_the_mirrored_and_turned_boxes(rooms, tmp_path, monkeypatch, seed):
    monkeypatch.setenv("PL_GLOBAL_SEED", str(seed))
    exact = Augmentation(mirror=True, quarter_turns=True, shift=0.5)
    _, batch = built_with_batch(tiny_module("spacap3d"), rooms, tmp_path, exact)
    pairs = batch.box_mask[:, :, None] & batch.box_mask[:, None]
    assert torch.equal(relation_labels(batch)[pairs], box_relations(batch.center, batch.size)[pairs])


def test_small_turns_leave_the_labels_alone(rooms, tmp_path):
    module = tiny_module("spacap3d")
    _, batch = built_with_batch(module, rooms, tmp_path, Augmentation(yaw=5, tilt=5))
    _, still = built_with_batch(module, rooms, tmp_path)
    assert not torch.equal(batch.center, still.center)
    assert torch.equal(relation_labels(batch), box_relations(still.center, still.size))
    mirrored = replace(batch, turn=torch.diag(torch.tensor([-1.0, 1, 1])).expand(2, 3, 3))
    assert torch.equal(relation_labels(mirrored), relation_labels(batch) * torch.tensor([-1, 1, 1]))
