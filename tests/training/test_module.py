from dataclasses import replace

import pytest
import torch
from tests.tiny import built_with_batch, tiny_module

MODELS = pytest.mark.parametrize("model", ["bica", "bica-fast", "spacap3d", "vote2cap-pp"])


def without_gradient(module):
    return {
        name
        for name, value in module.network.named_parameters()
        if value.grad is None or not value.grad.any()
    }


def test_the_caption_loss_reaches_the_context_branch_and_both_gates(rooms, tmp_path):
    module, batch = built_with_batch(tiny_module("bica"), rooms, tmp_path)
    module.losses(batch).terms["caption"].backward()
    reached = dict(module.network.named_parameters()).keys() - without_gradient(module)
    assert {
        "prompter.attention.o4c_gamma",
        "prompter.attention.c4o_lambda",
        "detector.backbone.tokenizer.mlp.linears.0.weight",
    } < reached
    # A key's bias shifts all scores of a query alike, so its gradient is rounding noise at most.
    assert not [
        name for name in without_gradient(module) if name.startswith("context.") and "key.bias" not in name
    ]


def test_the_relation_loss_reaches_the_encoder(rooms, tmp_path):
    module, batch = built_with_batch(tiny_module("spacap3d"), rooms, tmp_path)
    boxes = batch.center.shape[1]
    near = replace(batch, center=module.network.detect(batch.points).detections.query_xyz[:, :boxes].detach())
    module.losses(near).terms["relation"].backward()
    assert "context.position.mlp.output.weight" not in without_gradient(module)


@MODELS
def test_mixed_precision_keeps_geometry_in_float32(rooms, tmp_path, model):
    module, batch = built_with_batch(tiny_module(model), rooms, tmp_path)
    module.eval()
    exact = module.losses(batch).total
    with torch.autocast("cpu", torch.bfloat16):
        (total, terms), found = module.losses(batch), module.network.detect(batch.points)
    assert {value.dtype for value in (*terms.values(), found.votes, found.detections.size)} == {torch.float32}
    assert total.item() == pytest.approx(exact.item(), rel=0.1)


def no_objects(batch):
    empty = {
        name: getattr(batch, name)[:0]
        for name in ("caption_words", "caption_scene", "caption_box", "caption_mask")
    }
    return replace(
        batch,
        box_mask=torch.zeros_like(batch.box_mask),
        point_box=torch.full_like(batch.point_box, -1),
        **empty,
    )


def flat_boxes(batch):
    return replace(batch, size=batch.size * torch.tensor([1, 1, 0]), rest_size=batch.rest_size * 0)


def many_objects(batch):
    fields = ("center", "size", "label", "box_mask", "rest_center", "rest_size")
    return replace(batch, **{name: torch.cat([getattr(batch, name)] * 30, 1) for name in fields})


def one_point(batch):
    return replace(batch, points=batch.points[:, :1].expand_as(batch.points), groups=None)


@MODELS
@pytest.mark.parametrize("change", [no_objects, flat_boxes, many_objects, one_point])
def test_odd_scenes_train_and_are_described(rooms, tmp_path, model, change):
    module, batch = built_with_batch(tiny_module(model), rooms, tmp_path)
    batch = change(batch)
    total = module.losses(batch).total
    total.backward()
    assert total.isfinite()
    assert all(value.grad.isfinite().all() for value in module.parameters() if value.grad is not None)
    module.eval().can_caption = True
    with torch.no_grad():
        assert all(
            len(scene.captions) == scene.kept.sum()
            for scene in module.predictor.describe_points(batch.points)
        )


def test_spacap3d_weighs_each_caption_alike_however_many_share_a_pass(rooms, tmp_path):
    module, batch = built_with_batch(tiny_module("spacap3d"), rooms, tmp_path)
    module.eval()

    def loss(rows):
        fields = ("caption_words", "caption_scene", "caption_box", "caption_mask")
        return module.losses(replace(batch, **{name: getattr(batch, name)[rows] for name in fields})).terms[
            "caption"
        ]

    singles = torch.stack([loss([row]) for row in range(len(batch.caption_words))])
    torch.testing.assert_close(loss(slice(None)), singles.mean())
