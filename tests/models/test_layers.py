import copy

import pytest
import torch

from densecap3d.models.attention import BlockSpec, recording
from densecap3d.models.layers import MLP, Dropout
from densecap3d.models.pointnet import Cloud, SetAbstraction
from densecap3d.models.spacap3d import RelationHead, StdNorm
from densecap3d.ops import balls, dense, index_flat
from densecap3d.ops.precision import forward_pass
from densecap3d.structures.inputs import Grouping


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("channels", "threads"), [(0, 1), (2, 3), (12, 1)])
def test_set_abstraction_without_padding_equals_the_padded_one(monkeypatch, training, channels, threads):
    monkeypatch.setattr(balls, "SHARED_ROWS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    packed = SetAbstraction(Grouping(20, 0.3, 8), channels, [8, 8, 12]).double().train(training)
    for value in packed.mlp.norms.parameters():
        torch.nn.init.normal_(value)
    padded = copy.deepcopy(packed)
    cloud = Cloud(
        *(torch.rand(2, 90, width, dtype=torch.float64, requires_grad=True) for width in (3, channels))
    )
    direction = torch.randn(2, 20, 12, dtype=torch.float64)

    def outcome(layer):
        features = layer(cloud).features
        features.backward(direction, retain_graph=True)  # which must leave the graph fit for another pass
        return (
            features,
            torch.autograd.grad(features, [*cloud, *layer.parameters()], direction),
            layer.state_dict(),
        )

    ours = outcome(packed)
    monkeypatch.setattr(balls, "PackedBalls", balls.PaddedBalls)
    torch.testing.assert_close(ours, outcome(padded), rtol=1e-9, atol=1e-9)


def test_gathering_few_neighbours_equals_masking(monkeypatch):
    block = BlockSpec(16, 2, 16, 0.0).stack(1)[0]
    tokens = Cloud(torch.rand(2, 1100, 3), torch.randn(2, 1100, 16))
    with recording(block) as records:
        gathered = block(tokens.features, dense.radius_mask(tokens.xyz, 0.08))
        monkeypatch.setattr(dense, "FEW_NEIGHBORS", 1100)
        masked = block(tokens.features, dense.radius_mask(tokens.xyz, 0.08))
    few, many = (record["weights"].shape[-1] for record in records["self_attention"])
    assert 1 < few < 16 < many
    torch.testing.assert_close(gathered, masked)


def test_recorded_attention_equals_fused_attention():
    block, tokens = BlockSpec(16, 2, 16, 0.0).stack(1)[0], torch.randn(2, 9, 16)
    mask = (torch.rand(2, 1, 9, 9) < 0.5) | torch.eye(9, dtype=torch.bool)
    with recording(block):
        recorded = block(tokens, mask)
    assert block.self_attention.records is None
    torch.testing.assert_close(recorded, block(tokens, mask))


def test_dropout_has_its_rate_and_gradient_and_follows_the_seed():
    values = torch.ones(1001, 333, requires_grad=True)
    dropped = Dropout(0.1)(values)
    assert (dropped == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert torch.equal(torch.autograd.grad(dropped.sum(), values)[0], dropped)
    assert not torch.equal(Dropout(0.1)(values), dropped)
    torch.manual_seed(0)
    assert torch.equal(Dropout(0.1)(values), dropped)


def test_std_norm_is_the_published_formula():
    values = torch.randn(5, 128)
    expected = (values - values.mean(-1, keepdim=True)) / (values.std(-1, keepdim=True) + 1e-6)
    torch.testing.assert_close(StdNorm(128)(values), expected)


def test_relation_head_equals_an_mlp_on_all_pair_features():
    head, weights, values = RelationHead(16), torch.rand(1, 4, 7, 7), torch.randn(1, 4, 7, 4)
    pairs = (weights[..., None] * values[:, :, None]).permute(0, 2, 3, 1, 4).flatten(3)
    rows = torch.tensor([5, 0, 3])
    expected = head.rest(head.first(pairs).relu())[:, rows][:, :, rows]
    torch.testing.assert_close(head(weights, values, rows[None]).flatten(3), expected)


@pytest.mark.parametrize("shape", [(70, 12), (3, 5, 12)])
def test_a_linear_map_as_a_convolution_is_the_same(monkeypatch, shape):
    inputs = [torch.randn(size, requires_grad=True) for size in (shape, (7, 12), (7,))]
    monkeypatch.setattr(dense, "AVX512", True)
    monkeypatch.setattr(dense, "LARGE_PRODUCT", 0)
    ours, plain = dense.linear(*inputs), torch.nn.functional.linear(*inputs)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), inputs) for out in (ours, plain)))


@pytest.mark.parametrize("mask_shape", [(3, 1, 6, 6), (3, 1, 1, 6), (6, 6)])
def test_attention_in_pieces_has_the_gradient_of_what_it_computed(monkeypatch, mask_shape):
    monkeypatch.setattr(dense, "PIECE", 1)
    block, mask = BlockSpec(4, 2, 4, 0.3).stack(1)[0].double(), torch.rand(mask_shape) < 0.6
    mask[..., 0] = True

    def dropped(tokens):
        torch.manual_seed(1)
        return block(tokens, mask)

    tokens = torch.randn(3, 6, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(dropped, tokens, fast_mode=True)
    for layer in block.modules():
        if isinstance(layer, Dropout):
            layer.p = 1e-9
    torch.testing.assert_close(dropped(tokens), block.eval()(tokens, mask))


@pytest.mark.parametrize("hooked", ["linears.0", "linears.1", "linears.2", "norms.1"])
def test_a_loss_on_a_hooked_activation_has_the_right_gradient(hooked):
    layer, cloud = SetAbstraction(Grouping(5, 0.5, 4), 6, [4, 4, 4]).double(), torch.rand(1, 20, 9).double()
    taken = []
    layer.mlp.get_submodule(hooked).register_forward_hook(lambda _, inputs, output: taken.append(output))

    def loss(features):
        before = [layer(Cloud(cloud[..., :3], features)).features, taken[-1]]
        return sum(values.sin().sum() for values in before)

    features = cloud[..., 3:].clone().requires_grad_()
    assert torch.autograd.gradcheck(loss, features)
    total, seen = loss(features), taken[-1].detach().clone()
    total.backward()
    assert torch.equal(taken[-1], seen)


def test_gradients_of_half_precision_rows_add_up_in_float32():
    table = torch.zeros(1, 1, 1, dtype=torch.bfloat16, requires_grad=True)
    index_flat(table, torch.zeros(1024, dtype=torch.int64)).sum().backward()
    assert table.grad.item() == 1024  # a sum in bf16 stops at 256


def test_weights_that_are_cast_at_once_get_the_gradients_of_autocast():
    used, unused, values = MLP([4, 4], 2, norm=False), MLP([4, 4], norm=False), torch.randn(3, 4)
    used.output.bias.requires_grad_(False)
    layers, gradients = [*used.linears, used.output, *unused.linears], []
    for cast in (layers, []):
        used.zero_grad()
        with torch.autocast("cpu", torch.bfloat16), forward_pass(cast, values.device):
            used(values).float().square().sum().backward()
        gradients.append([value.grad for value in (*used.parameters(), *unused.parameters())])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
