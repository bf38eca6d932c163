"""BiCA's own steps, against their formulas written out for one object at a time."""

import math

import pytest
import torch

from densecap3d.models.bica import ContextualAttention
from densecap3d.models.pointnet import Cloud
from densecap3d.models.surroundings import places

WIDTH, GAMMA, LAMBDA = 6, 0.7, -1.3


def attended(query, rows):
    weights = [math.exp(float(query @ row) / math.sqrt(WIDTH)) for row in rows]
    return sum(weight * row for weight, row in zip(weights, rows, strict=True)) / sum(weights)


def formula(kind, objects, context, scene, row):
    own = objects.features[scene, row]
    if kind == "none":
        return [own]
    if kind == "knn":
        order = sorted(range(40), key=lambda k: math.dist(objects.xyz[scene, row], context.xyz[scene, k]))
        return [own, sum(context.features[scene, k] for k in order[:16]) / 16]
    o4c = GAMMA * attended(own, context.features[scene])
    return [own, o4c] if kind == "o4c" else [own, o4c, LAMBDA * attended(o4c, objects.features[scene])]


@pytest.mark.parametrize("kind", ["none", "knn", "o4c", "o4c+c4o"])
@torch.no_grad()
def test_an_object_is_joined_with_its_context(kind):
    torch.manual_seed(0)
    objects, context = (Cloud(torch.rand(2, count, 3), torch.randn(2, count, WIDTH)) for count in (5, 40))
    attention = ContextualAttention(kind)
    for gate, value in zip(attention.parameters(), (GAMMA, LAMBDA), strict=False):
        gate.fill_(value)
    joined = attention(objects, None if kind == "none" else context)
    for scene in range(2):
        for row in range(5):
            torch.testing.assert_close(
                joined[scene, row], torch.cat(formula(kind, objects, context, scene, row))
            )


def test_places_are_told_as_seen_from_the_middle_of_the_room():
    middle, own = torch.tensor([[[1.0, 1.0, 0.0]]]), torch.tensor([[[1.0, 4.0, 1.0]]])  # looking along +y
    behind, left, above = [1.0, 6.0, 1.0], [0.5, 4.0, 1.0], [1.0, 4.0, 2.5]
    expected = [[2, 0, 0, 2, 3], [0, 0.5, 0, 0.5, 3], [0, 0, 1.5, 1.5, 3]]
    torch.testing.assert_close(
        places(torch.tensor([[behind, left, above]]), own, middle)[0], torch.tensor(expected)
    )
