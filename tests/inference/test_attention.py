from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
from tests.viz.samples import VARIANTS, room_path, untrained
from torch.nn import functional as F

from densecap3d import InputError, read_scan
from densecap3d.geometry.frame import Frame
from densecap3d.models.attention import Attention, Recordable

FIELDS = {
    "bica": "target o4c c4o tokens token_xyz",
    "local extras": "target o4c c4o tokens token_xyz",
    "o4c": "target o4c tokens token_xyz",
    "knn": "target tokens token_xyz",
    "vote2cap": "target tokens token_xyz",
    "no local tokens": "target o4c c4o",
    "spacap3d": "target neighbors relations",
    "late guide": "neighbors relations",
    "no relations": "target neighbors",
    "no encoder": "target",
    "detector": "",
}


@pytest.fixture(scope="module")
def scan(rooms):
    return read_scan(room_path(rooms))


def weights_of_describe(model, scan, beams, monkeypatch):
    """By module, the weights of each call of the fused kernel in a `describe`, which records nothing."""
    fused, calls, running = F.scaled_dot_product_attention, defaultdict(list), []

    def spy(q, k, v, *options):
        identity = torch.eye(k.shape[2]).expand(*k.shape[:2], -1, -1)
        calls[running[-1]].append(fused(q, k, identity, *options).numpy())
        return fused(q, k, v, *options)

    for name, module in model.module.network.named_modules():
        if isinstance(module, Attention):
            module.register_forward_pre_hook(lambda *_, name=name: running.append(name))
    with monkeypatch.context() as patch:
        patch.setattr(F, "scaled_dot_product_attention", spy)
        model.describe(scan, beam_size=beams)
    return calls


def by_query(weights):
    """(objects, heads, beams, keys) -> (objects x beams, heads, keys)"""
    return np.concatenate(weights.swapaxes(1, 2))


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_gives_what_it_has_for_the_objects_of_describe(variant, scan):
    model = untrained(variant)
    beams = 2 if model.module.can_caption else None
    attention = model.attention(scan, beam_size=beams)
    assert attention.description.objects == model.describe(scan, beam_size=beams).objects
    assert len(attention.objects) >= 3
    assert (attention.context_xyz is not None) == ("o4c" in FIELDS[variant])
    for index, (found, record) in enumerate(
        zip(attention.description.objects, attention.objects, strict=True)
    ):
        arrays = {name: value for name, value in vars(record).items() if isinstance(value, np.ndarray)}
        assert arrays.keys() == set(FIELDS[variant].split())
        assert " ".join(word for word in record.words if word != "eos") == (found.caption or "")
        assert attention.owner[record.proposal] == index
        for name in arrays.keys() - {"target", "token_xyz"}:
            np.testing.assert_allclose(arrays[name].sum(-1), 1, atol=1e-5)
        for name in arrays.keys() & {"target", "tokens"}:
            assert arrays[name].shape[2] == len(record.words)
    assert all(
        part.records is None for part in model.module.network.modules() if isinstance(part, Recordable)
    )


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("variant", ["bica", "spacap3d"])
def test_word_weights_are_those_of_the_search_step_that_wrote_the_word(variant, beams, scan, monkeypatch):
    model = untrained(variant)
    calls = weights_of_describe(model, scan, beams, monkeypatch)
    records = model.attention(scan, beam_size=beams).objects
    assert max(len(record.words) for record in records) > 2
    for record in records:
        for layer, step in np.ndindex(len(record.target), len(record.words)):
            # A step runs all live beams of all objects, and this word's must be among them.
            used = by_query(calls[f"decoder.blocks.{layer}.self_attention"][step])[..., :1]
            mine = record.target[layer, :, step, None]
            if record.tokens is not None:
                cross = by_query(calls[f"decoder.blocks.{layer}.cross_attention"][step])
                used = np.concatenate([used, cross], -1)
                mine = np.concatenate([mine, record.tokens[layer, :, step]], -1)
            assert np.abs(used - mine).max((1, 2)).min() < 1e-4
    assert np.ptp([record.target[-1, 0, 1] for record in records if len(record.words) > 1]) > 0.01


def test_neighbor_weights_and_relations_are_the_encoders(scan, monkeypatch):
    model = untrained("spacap3d")
    calls = weights_of_describe(model, scan, 1, monkeypatch)
    used = np.concatenate([calls[f"context.blocks.{layer}.self_attention"][0] for layer in range(2)])
    records, network = model.attention(scan).objects, model.module.network
    rows = torch.tensor([record.proposal for record in records])
    encoder = []
    network.prompt(network(model.prepare(scan).points), torch.zeros_like(rows), rows, encoder)
    logits = network.relations(**encoder[0], tokens=rows[None])  # as in training
    for index, record in enumerate(records):
        np.testing.assert_allclose(record.neighbors, used[:, :, record.proposal], atol=1e-5)
        np.testing.assert_allclose(record.relations, logits[0, :, index].softmax(-1), atol=1e-5)


def test_o4c_and_c4o_weights_rebuild_the_prefix_of_describe(scan):
    model, seen = untrained("bica"), []
    module = model.module.network.prompter.attention
    module.register_forward_hook(lambda _, clouds, joined: seen.append((*clouds, joined)))
    model.describe(scan)
    ((objects, context, joined),) = seen
    attention = model.attention(scan)
    np.testing.assert_allclose(attention.context_xyz, context.xyz[0])
    np.testing.assert_allclose(attention.query_xyz, objects.xyz[0])
    for record in attention.objects:
        _, o4c, c4o = joined[0, record.proposal].chunk(3)
        np.testing.assert_allclose(record.o4c @ context.features[0].numpy(), o4c, atol=1e-5)
        np.testing.assert_allclose(record.c4o @ objects.features[0].numpy(), c4o, atol=1e-5)


def test_positions_are_in_the_frame_of_the_file(scan, monkeypatch):
    model = untrained("bica")
    prepared, frame = model.prepare(scan), Frame("y", 0.001, 0.4, np.array([4e8, 5e3, -7e8]))
    home = model.attention(scan)
    monkeypatch.setattr(model, "prepare", lambda *_, **__: replace(prepared, frame=frame))
    away = model.attention(scan)
    np.testing.assert_array_equal(away.axes, frame.axes)
    np.testing.assert_allclose(frame.to_model(away.query_xyz), home.query_xyz, atol=1e-6)
    np.testing.assert_allclose(frame.to_model(away.context_xyz), home.context_xyz, atol=1e-6)
    np.testing.assert_allclose(
        frame.to_model(away.objects[0].token_xyz), home.objects[0].token_xyz, atol=1e-6
    )


def test_weights_on_duplicates_count_for_their_object(scan):
    attention = untrained("spacap3d").attention(scan)
    two = replace(attention, objects=attention.objects[:2], owner=np.array([1, -1, 0, 1]))
    assert two.by_object(np.array([0.125, 0.25, 0.125, 0.5])).tolist() == [0.125, 0.625]
    assert (attention.owner >= 0).sum() > len(attention.objects)


def test_a_scan_without_objects_and_a_bad_beam_size(scan):
    model = untrained("bica")
    with pytest.raises(InputError, match="beam size"):
        model.attention(scan, beam_size=0)
    model.module.network.detector.class_head.output.bias[-1] = 100
    attention = model.attention(scan)
    assert attention.objects == attention.description.objects == []
    assert (attention.owner == -1).all()
