"""Imported weights give what the authors' own code gives."""

import numpy as np
import pytest
import torch
from tests.golden import golden_batch, read_json

from densecap3d.checkpoints.published import import_weights
from densecap3d.ops import box_iou
from densecap3d.training import BiCAModule, CaptioningModule

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def imported(real_data, name):
    weights = real_data / "weights"
    return CaptioningModule.from_checkpoint(
        import_weights(weights / name, weights / "ScanRefer_vocabulary.json")
    ).eval()


@pytest.fixture(scope="module")
def vote2cap(real_data):
    return imported(real_data, "vote2cap_fixture.pth")


@pytest.fixture(scope="module")
def spacap3d(real_data):
    return imported(real_data, "spacap3d_fixture.pth")


def assert_proposals(scene, path):
    golden = np.load(path)
    for name in ("query_xyz", "center", "size", "objectness", "class_prob"):
        np.testing.assert_allclose(getattr(scene, name), golden[name], rtol=0, atol=1e-3, err_msg=name)
    np.testing.assert_array_equal(scene.kept, golden["kept"])


def assert_losses(terms, golden):
    assert {name: float(value) for name, value in terms.items()} == pytest.approx(golden, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(("beams", "key"), [(1, "greedy"), (5, "beam5")])
def test_vote2cap_boxes_and_captions(real_data, vote2cap, beams, key):
    (scene,) = vote2cap.predictor.describe_points(golden_batch(real_data).points, beams)
    assert_proposals(scene, real_data / "golden/vote2cap_fixture.npz")
    assert scene.captions == read_json(real_data, "golden/vote2cap_fixture.json")[key]


def first_captions(real_data, module):
    first = {}
    for record in read_json(real_data, "scanrefer/ScanRefer_filtered_train.json"):
        first.setdefault(record["object_id"], record["token"])
    return golden_batch(real_data, module.vocabulary, [first])


def test_vote2cap_losses(real_data, vote2cap):
    total, terms = vote2cap.losses(first_captions(real_data, vote2cap))
    assert_losses(terms | {"total": total}, read_json(real_data, "golden/vote2cap_fixture.json")["loss"])


def test_vote2cap_pp(real_data):
    module, golden = (
        imported(real_data, "vote2cap_pp_fixture.pth"),
        read_json(real_data, "golden/vote2cap_pp_fixture.json"),
    )
    assert sum(value.numel() for value in module.parameters()) == 12_481_703 - 264_706  # the angle heads
    batch = first_captions(real_data, module)
    (greedy,), (beam,) = (module.predictor.describe_points(batch.points, beams) for beams in (1, 5))
    assert_proposals(greedy, real_data / "golden/vote2cap_pp_fixture.npz")
    assert greedy.captions == golden["greedy"]
    assert [
        ours if theirs else None for ours, theirs in zip(beam.captions, golden["beam5"], strict=True)
    ] == golden["beam5"]
    total, terms = module.losses(batch)
    assert_losses(terms | {"total": total}, golden["loss"])


def test_bica_parameter_count(vote2cap):
    assert sum(value.numel() for value in BiCAModule().build(vote2cap.vocabulary).parameters()) == 16_692_126


@pytest.mark.parametrize(
    ("name", "columns", "found"),
    [("votenet_xyz_color_normal", range(10), 44), ("votenet_xyz", (0, 1, 2, 9), 40)],
)
def test_published_votenet(real_data, name, columns, found):
    batch = golden_batch(real_data)
    (scene,) = imported(real_data, f"{name}.pth").predictor.describe_points(batch.points[..., list(columns)])
    assert_proposals(scene, real_data / f"golden/{name}.npz")
    assert scene.captions == []
    overlap = box_iou(scene.center[scene.kept, None], scene.size[scene.kept, None], batch.center, batch.size)
    assert (overlap.amax(0) > 0.25).sum() == found


def test_spacap3d_captions(real_data, spacap3d):
    found, _ = spacap3d.predictor.propose(golden_batch(real_data).points)
    assert spacap3d.predictor.caption(found, [range(256)]) == [
        read_json(real_data, "golden/spacap3d_fixture.json")["greedy"]
    ]


def test_spacap3d_losses(real_data, spacap3d):
    golden = read_json(real_data, "golden/spacap3d_fixture.json")
    captions = [{key: tokens} for key, tokens in golden["loss_captions"].items()]
    batch = golden_batch(real_data, spacap3d.vocabulary, captions)
    (total, terms), detection = spacap3d.losses(batch), spacap3d.losses(batch, ["detection"]).total / 10
    assert_losses(terms | {"detection": detection, "total": total}, golden["loss"])


@pytest.mark.gpu
def test_vote2cap_on_a_gpu(real_data):
    """A close call in sampling or grouping may fall the other way there, so a few proposals may differ."""
    module, golden = (
        imported(real_data, "vote2cap_fixture.pth").cuda(),
        np.load(real_data / "golden/vote2cap_fixture.npz"),
    )
    (scene,) = module.predictor.describe_points(golden_batch(real_data).points.cuda())
    same = np.abs(scene.center.numpy() - golden["center"]).max(1) < 1e-3
    assert same.sum() >= 250
    assert len(set(read_json(real_data, "golden/vote2cap_fixture.json")["beam5"]) - set(scene.captions)) <= 2
