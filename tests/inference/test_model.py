from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial.transform import Rotation
from tests.formats.exports import KINDS, Y_UP, export, turn
from tests.geometry.rooms import CENTERS, flat, furnished_room, house
from tests.golden import golden_batch, read_json
from tests.inference.detectors import read_room, save_detector
from tests.viz.samples import untrained

from densecap3d import InputError, load, read_scan
from densecap3d.checkpoints.published import import_weights
from densecap3d.formats.mesh import read_mesh
from densecap3d.ops import box_iou
from densecap3d.structures.scan import Scan


@pytest.fixture(scope="module")
def ckpt(tmp_path_factory):
    return save_detector(tmp_path_factory.mktemp("model") / "a.ckpt")


@pytest.fixture(scope="module")
def model(ckpt):
    return load(ckpt)


@pytest.fixture(scope="module")
def room(rooms):
    return read_room(rooms)


def test_describing_is_repeatable_and_leaves_the_random_state(ckpt, room):
    state = torch.get_rng_state()
    model = load(str(ckpt))
    described = model.describe(room)
    assert torch.equal(state, torch.get_rng_state())
    assert list(described) == model.describe(room).objects != model.describe(room, seed=1).objects
    assert described[0].score == max(found.score for found in described.objects)
    assert {(found.caption, found.yaw) for found in described} == {(None, 0)}


def test_the_cut_of_the_weights_that_detect_is_the_default(ckpt, model, room, tmp_path):
    every = model.describe(room, min_score=0)
    content = torch.load(ckpt)
    content["densecap3d"]["cut"] = (every[2].score + every[3].score) / 2
    torch.save(content, tmp_path / "cut.ckpt")
    with_cut = load(tmp_path / "cut.ckpt")
    described = with_cut.describe(room)
    assert (described.objects, described.hidden) == (every[:3], len(every) - 3)
    assert with_cut.describe(room, min_score=0).objects == every.objects


def test_a_gpu_whose_kernels_do_not_build_gets_the_remedy_before_any_weights_are_read(monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    ones = torch.ones
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", lambda *shape, device: ones(*shape))
    monkeypatch.setattr("densecap3d.ops.devices.backend_name", lambda _: "triton")
    monkeypatch.setattr("densecap3d.ops.devices.farthest_point_sample", no_compiler)
    with pytest.raises(InputError, match="gcc and python3-dev"):
        load("missing.ckpt", "cuda")


def test_labelled_scans_stay_as_they_are(model, room):
    xyz = model.prepare(room).points[0, :, :3].numpy()
    assert set(map(tuple, xyz)) <= set(map(tuple, room.xyz))


def test_the_input_does_not_depend_on_the_files_frame(model, room):
    bare, matrix = replace(room, objects=None), turn(0.4).T @ Y_UP.T
    moved = replace(bare, xyz=room.xyz @ matrix * 100 + 5e8, normals=room.normals @ matrix)
    prepared = model.prepare(moved, up="y", scale=0.01)
    points = prepared.points[0].numpy()
    back = (prepared.frame.to_file(points[:, :3]) - 5e8) / 100 @ matrix.T
    distance, rows = torch.cdist(torch.tensor(back[:200]), torch.tensor(room.xyz).double()).min(1)
    assert distance.max() < 1e-5
    np.testing.assert_allclose(
        points[:200, 6:9], room.normals[rows] @ matrix @ prepared.frame.axes.T, atol=1e-5
    )


def test_inside_out_normals_are_replaced(model, room):
    wrong, missing = (model.prepare(replace(room, normals=normals)) for normals in (-room.normals, None))
    assert torch.equal(wrong.points, missing.points)


def test_refusals(ckpt, model, room):
    with pytest.raises(InputError, match="needs the color channels"):
        model.describe(replace(room, rgb=None))
    with pytest.raises(InputError, match="no device 'cuda:99'"):
        load(ckpt, "cuda:99")
    for shape in ((500, 10), (1, 500, 3), (0, 500, 10)):
        with pytest.raises(InputError, match=r"\(scenes, points, 10\)"):
            model.describe_points(np.zeros(shape))
    with pytest.raises(InputError, match="not finite"):
        model.describe_points(torch.full((1, 500, 10), torch.nan))


def test_a_description_names_its_frame_and_what_was_assumed(model, room):
    aligned = model.describe(room)
    assert (aligned.frame, aligned.assumed) == ("scannet-aligned", "")
    own = model.describe(Scan("room", room.xyz @ Y_UP.T * 100, room.rgb), up="y")
    assert (own.frame, own.assumed, own.scale) == ("file", "lengths are in centimetres", 0.01)
    for found in own:
        edges = np.array(found.corners)[[4, 2, 1]] - found.corners[0]
        np.testing.assert_allclose(edges / np.linalg.norm(edges, axis=1, keepdims=True), own.axes, atol=1e-6)
        np.testing.assert_allclose(np.mean(found.corners, axis=0), found.center)


def test_only_shown_boxes_of_a_floor_are_captioned_each_by_its_own_part(monkeypatch):
    model, xyz = untrained("bica"), flat(3)[0]
    scan, asked = Scan("flat", xyz, np.full(xyz.shape, 99, np.uint8)), []

    def caption(_, located, chosen, beams, decoding):
        asked.extend(chosen[0])
        return [[repr(score) for score in located.found.detections.objectness[0, chosen[0]].tolist()]]

    monkeypatch.setattr(type(model.module), "caption", caption)
    described = model.describe(scan)
    assert len(asked) == len(described) > 9
    assert [found.caption for found in described] == [repr(found.score) for found in described]
    assert np.ptp([found.center[0] for found in described]) > 8
    with pytest.raises(InputError, match=r"in \d+ parts.*Cut out one room"):
        model.attention(scan)


def test_attention_follows_the_lowest_score(room):
    model = untrained("bica")
    scores = [found.score for found in model.describe(room, min_score=0)]
    fewer = model.attention(room, min_score=scores[1])
    assert fewer.description.objects == model.describe(room, min_score=scores[1]).objects
    assert len(fewer.objects) == 2 < len(scores)


def test_captions_follow_their_boxes(real_data, tmp_path):
    weights = real_data / "weights"
    imported = import_weights(weights / "vote2cap_fixture.pth", weights / "ScanRefer_vocabulary.json")
    torch.save(imported.content, tmp_path / "a.ckpt")
    model = load(tmp_path / "a.ckpt")
    (scene,) = model.describe_points(golden_batch(real_data).points.double().numpy(), beam_size=1)
    greedy = read_json(real_data, "golden/vote2cap_fixture.json")["greedy"]
    described = model.description(model.prepare(real_data / "scannet/scans/scene0000_00"), scene)
    expected = dict(zip(map(tuple, scene.center[scene.kept].tolist()), greedy, strict=True))
    assert {found.center: found.caption for found in described} == expected


@pytest.fixture(scope="module")
def votenet(real_data):
    return load(real_data / "weights/votenet_xyz_color_normal.pth")


def count_found(truth, center, size):
    boxes = (
        torch.tensor(part).float() for part in (center[:, None], size[:, None], truth.center, truth.size)
    )
    return int((box_iou(*boxes).amax(0) > 0.25).sum())


def boxes_of(described):
    return np.array([found.center for found in described]), np.array([found.size for found in described])


@pytest.fixture(scope="module")
def aligned(real_data, votenet):
    """The scan, and how many true objects the detector finds in it on average.

    Walls fix a frame only up to quarter turns, which move that number, so the scan takes the files' turn.
    """
    scan, quarter = read_scan(real_data / "scannet/scans/scene0000_00"), turn(np.pi / 2).round().T
    truth = replace(scan.objects, center=scan.objects.center @ quarter, size=scan.objects.size @ abs(quarter))
    scan = replace(scan, xyz=scan.xyz @ quarter, normals=scan.normals @ quarter, objects=truth)
    draws = [count_found(scan.objects, *boxes_of(votenet.describe(scan, seed=seed))) for seed in range(6)]
    return scan, np.mean(draws)


@pytest.mark.parametrize("kind", KINDS)
def test_a_moved_scan_gives_the_objects_of_the_aligned_one(real_data, votenet, aligned, tmp_path, kind):
    scan, expected = aligned
    xyz, rgb, faces = read_mesh(real_data / "scannet/scans/scene0000_00/scene0000_00_vh_clean_2.ply")
    xyz = xyz @ turn(2).T + (30, -12, 5)
    saved = read_scan(export(tmp_path / kind, xyz, rgb, faces))
    *matrix, shift = np.linalg.lstsq(np.column_stack([xyz, np.ones(len(xyz))]), scan.xyz)[0]
    upright, draws = np.eye(3) if saved.up is None else Y_UP, []
    for seed in range(3):
        described = votenet.describe(saved, seed=seed)
        center, size = boxes_of(described)
        np.testing.assert_allclose(turn(described[0].yaw).T @ matrix, np.eye(3), atol=0.03)
        draws.append(count_found(scan.objects, center @ upright @ matrix + shift, size @ abs(upright)))
    # Draws differ by about 2 objects. A cloud has lost the mesh's normals, which costs about 3 more.
    assert np.mean(draws) >= expected - (3 if saved.normals is not None else 6)


@pytest.fixture(scope="module")
def shapes_only(real_data):
    return load(real_data / "weights/votenet_xyz.pth")


def assert_found(described, centers, back=np.eye(3)):
    distance = np.linalg.norm((boxes_of(described)[0] @ back)[:, None] - centers, axis=2)
    assert (distance.min(0) < 0.3).mean() > 0.9
    assert len(described) < 1.6 * len(centers)


def test_a_tilted_room_a_corner_with_y_up_and_a_hall_give_their_furniture(shapes_only):
    xyz, tilt = furnished_room().xyz, Rotation.from_rotvec([18, 18, 0], degrees=True).as_matrix()
    assert_found(shapes_only.describe(Scan("tilted", xyz @ tilt.T)), CENTERS, tilt)
    assert_found(shapes_only.describe(Scan("corner", xyz[xyz[:, 0] < 0] @ Y_UP.T)), CENTERS[:5], Y_UP)
    hall = furnished_room(height=5.5, width=9.6, points=150_000).xyz
    assert_found(shapes_only.describe(Scan("hall", hall)), CENTERS)


def test_an_empty_room_and_a_bare_corridor_have_no_objects(shapes_only):
    for extent in ((5, 4, 2.5), (10, 1.8, 2.5)):
        xyz = trimesh.sample.sample_surface(trimesh.creation.box(extent), 40_000, seed=0)[0]
        described = shapes_only.describe(Scan("bare", xyz[xyz[:, 2] < 1.24]), up="z", scale=1)
        assert (described.objects, described.hidden > 0) == ([], True)


def test_the_authors_rule_shows_most_of_what_a_modest_detector_finds(real_data, tmp_path):
    weights = real_data / "weights"
    imported = import_weights(weights / "vote2cap_pp_fixture.pth", weights / "ScanRefer_vocabulary.json")
    torch.save(imported.content, tmp_path / "a.ckpt")
    described = load(tmp_path / "a.ckpt").describe(
        real_data / "scannet/scans/scene0000_00", decoding="greedy"
    )
    assert count_found(described.scan.objects, *boxes_of(described)) >= 18


def test_a_room_without_a_unit_gives_its_furniture_on_request(shapes_only):
    scan = Scan("model", furnished_room().xyz * 0.35)
    with pytest.raises(InputError, match="--scale auto"):
        shapes_only.describe(scan)
    described = shapes_only.describe(scan, scale="auto")
    assert described.scale == pytest.approx(2.86, rel=0.15)
    assert_found(described, CENTERS, np.eye(3) / 0.35)


def test_a_flat_gives_the_furniture_of_all_its_rooms(shapes_only):
    xyz, centers = flat(3)
    assert_found(shapes_only.describe(Scan("flat", xyz)), centers)


def test_a_house_gives_the_furniture_of_all_its_storeys(shapes_only):
    xyz, centers = house(2, 2.5, 0.3)
    assert_found(shapes_only.describe(Scan("house", xyz)), centers)


def test_a_real_room_is_found_in_any_pose(real_data, shapes_only):
    scan, rotation = read_scan(real_data / "scannet/scans/scene0470_00"), Rotation.random(None, 0).as_matrix()
    described = shapes_only.describe(Scan("room", scan.xyz @ rotation.T / 0.3048))
    assert described.scale == 0.3048
    assert described.up @ rotation[:, 2] > 0.999


@pytest.mark.parametrize("name", ["room_scan1", "capture0001"])
def test_other_scans(real_data, shapes_only, name):
    described = shapes_only.describe(real_data / f"other_scans/{name}.pcd", min_score=0.5)
    center, xyz = boxes_of(described)[0], described.scan.xyz
    assert len(described) >= 5
    assert ((center > xyz.min(0) - 0.3) & (center < xyz.max(0) + 0.3)).all()
