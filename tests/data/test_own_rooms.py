"""A lab's own folder: the pose of its scans, the mistakes in its labels, and the way through labelCloud."""

import json
import math
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from tests.data.copies import edit_json, opened, refusal
from tests.geometry.rooms import CENTERS, FAR, furnished_room
from tests.inference.detectors import save_detector

from densecap3d.cli.main import main
from densecap3d.data.folder import PlainFolder
from densecap3d.data.poses import check_frame, labelled_pose
from densecap3d.data.report import Problems
from densecap3d.data.summary import print_classes
from densecap3d.formats.labelcloud_export import write_labelcloud
from densecap3d.formats.labels import read_labels
from densecap3d.formats.scans import read_scan
from densecap3d.geometry.frame import CORNERS, Frame
from densecap3d.structures.detections import DescribedObject, Description
from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import Features, Inputs
from densecap3d.structures.scan import Scan

NAMES = ["table", *["chair"] * 4, "bed", "cabinet"]
SIZES = np.array([(1.4, 0.9, 0.75), *[(0.46, 0.48, 0.9)] * 4, (1.9, 2.3, 0.54), (1, 0.5, 1)])
room = cache(furnished_room)


def colors(xyz):
    return np.random.default_rng(0).integers(256, size=xyz.shape, dtype=np.uint8)


def add_room(folder, name, frame=Frame(), seed=0, **keys):
    """Save a room and its boxes in a file's frame. The last room added is for validation."""
    folder.mkdir(exist_ok=True)
    xyz = frame.to_file(room(seed).xyz)
    np.save(folder / f"{name}.npy", np.c_[xyz, colors(xyz)])
    boxes = zip(NAMES, frame.to_file(CENTERS), frame.size_to_file(SIZES + seed / 100), strict=True)
    objects = [
        {"label": label, "center": center.tolist(), "size": size.tolist(), "captions": [f"A {label}."]}
        for label, center, size in boxes
    ]
    (folder / f"{name}.json").write_text(json.dumps({"objects": objects, **keys}))
    others = [path.stem for path in folder.glob("*.npy") if path.stem != name]
    (folder / "train.txt").write_text("\n".join(others))
    (folder / "val.txt").write_text(name)
    return folder / f"{name}.json"


def prepared(folder, function=opened):
    inputs = Inputs(512, Features(normal=False))
    return function(folder, folder / "cache", scans=folder, annotations=None, inputs=inputs)


def read(folder, name):
    problems = Problems()
    source = PlainFolder(folder, problems)
    problems.raise_if_any(folder / "problems.txt")
    return source.read(name)


def assert_upright(scan):
    np.testing.assert_allclose(scan.objects.center, CENTERS, atol=0.02)
    np.testing.assert_allclose(scan.objects.size, SIZES, atol=1e-6)


@pytest.mark.parametrize("frame", [Frame(), Frame("y"), Frame("y", 0.001), Frame("z", 0.01)])
def test_an_unstated_pose_is_found(tmp_path, frame):
    add_room(tmp_path, "a", frame)
    assert_upright(read(tmp_path, "a"))


def test_a_scan_that_stands_otherwise_than_its_folder_must_say_so(tmp_path):
    for name in "ab":
        add_room(tmp_path, name)
    add_room(tmp_path, "c", Frame("y"))
    with pytest.raises(InputError, match=r'c\.json: its scan seems to have y up, where z is usual.*"up"'):
        read(tmp_path, "c")
    add_room(tmp_path, "c", Frame("y"), up="y")
    assert_upright(read(tmp_path, "c"))


def test_a_cached_scan_is_read_again_when_the_scans_that_show_its_up_change(tmp_path):
    def recipes():
        return PlainFolder(tmp_path, Problems()).recipes(["a", "b"])

    add_room(tmp_path, "a")
    add_room(tmp_path, "b", up="z")
    unstated, stated = recipes()
    assert recipes() == [unstated, stated]
    add_room(tmp_path, "c", Frame("y"))
    assert recipes()[0] != unstated and recipes()[1] == stated


def test_the_folder_and_the_boxes_overrule_a_misleading_shape(tmp_path, monkeypatch):
    labels = read_labels(add_room(tmp_path, "a", Frame("y")))
    scan = read_scan(tmp_path / "a.npy")
    for seen in (None, Frame("z")):
        monkeypatch.setattr("densecap3d.data.poses.pose_by_shape", lambda *_, seen=seen, **__: seen)
        assert labelled_pose(scan, labels, lambda: "y")[0].tolist() == [0, 1, 0]
    monkeypatch.setattr("densecap3d.data.poses.pose_by_shape", lambda *_, **__: None)
    with pytest.raises(InputError, match="cannot tell which way is up"):
        labelled_pose(scan, labels, lambda: None)


def test_a_scan_with_too_few_others_to_outvote_its_shape_must_agree_with_its_boxes(tmp_path, monkeypatch):
    add_room(tmp_path, "a", Frame("y"), scale=1)
    add_room(tmp_path, "b", Frame("y"), up="y")
    for module in ("poses", "folder"):
        monkeypatch.setattr(f"densecap3d.data.{module}.pose_by_shape", lambda *_, **__: Frame("z"))
    with pytest.raises(InputError, match="seems to have z up, and its boxes y"):
        read(tmp_path, "a")


def test_a_tilted_scan_is_told_its_up(tmp_path):
    up = Rotation.from_euler("x", 30, degrees=True).apply([0, 0, 1])
    add_room(tmp_path, "a", Frame.along(up))
    with pytest.raises(InputError, match="tilted by 30 degrees") as error:
        read(tmp_path, "a")
    advised = json.loads(str(error.value).split('"up": ')[1].split(";")[0])
    add_room(tmp_path, "a", Frame.along(up), up=advised)
    assert_upright(read(tmp_path, "a"))


def test_real_rooms_with_y_up_are_read_upright(real_data, tmp_path):
    for path in sorted(real_data.glob("rooms/*_aligned_vert.npy"))[:4]:
        scan, frame = read_scan(path), Frame("y")
        boxes = zip(frame.to_file(scan.objects.center), frame.size_to_file(scan.objects.size), strict=True)
        objects = [{"label": "a", "center": center.tolist(), "size": size.tolist()} for center, size in boxes]
        (tmp_path / f"{scan.name}.json").write_text(json.dumps({"objects": objects}))
        np.save(tmp_path / f"{scan.name}.npy", frame.to_file(scan.xyz))
    (tmp_path / "train.txt").write_text("\n".join(path.stem for path in tmp_path.glob("*.npy")))
    (tmp_path / "val.txt").write_text("")
    np.testing.assert_allclose(read(tmp_path, scan.name).objects.size, scan.objects.size, atol=1e-6)


def test_sound_labels_get_no_warning_and_their_classes_are_counted(tmp_path, caplog, capsys):
    add_room(tmp_path, "a")
    edit_json(add_room(tmp_path, "b", seed=1), lambda file: file["objects"][1].update(captions=[]))
    print_classes(prepared(tmp_path))
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["chair", "4", "4", "4", "3"] in rows and ["all", "7", "7", "7", "6"] in rows
    assert not caplog.text


def first(**keys):
    return lambda file: file["objects"][0].update(keys)


def sink(file):
    for one in file["objects"]:
        one["center"][2] = 0


@pytest.mark.parametrize(
    ("seed", "change", "warning"),
    [
        (1, first(label="chiar"), "b.json: no training scan has the label 'chiar'.*Did you mean 'chair'"),
        (1, first(yaw=0.5), r"1 of 14 boxes are turned against their room.*b\.json"),
        (1, sink, "b: 7 of the 7 boxes reach under the floor by half their height"),
        (0, first(size=[1, 1, 1]), "scan b is a copy of the training scan a"),
    ],
)
def test_doubtful_labels_are_named(tmp_path, caplog, seed, change, warning):
    add_room(tmp_path, "a")
    edit_json(add_room(tmp_path, "b", seed=seed), change)
    prepared(tmp_path)
    assert [bool(re.search(warning, line)) for line in caplog.messages] == [True]


def test_a_copy_that_was_saved_anew_is_known_by_its_boxes(tmp_path, caplog):
    add_room(tmp_path, "a")
    add_room(tmp_path, "b")
    np.save(tmp_path / "b.npy", np.load(tmp_path / "b.npy").astype(np.float32))
    read(tmp_path, "b")
    assert "scan b is a copy" in caplog.text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (first(center=[40, 0, 0.4]), "b: object 0 (table) lies outside the scan, 36.8 m"),
        (first(label="\uff43hair"), "is also spelt"),
        (first(size=[1400, 900, 750]), "b: object 0 (table) is 1,400 m long"),
        (lambda file: file.update(frame="scannet-aligned"), "in the frame 'scannet-aligned'"),
        (lambda file: file.update(segGroups=file.pop("objects")), "another tool's layout:"),
    ],
)
def test_wrong_labels_are_refused_once(tmp_path, change, cause):
    add_room(tmp_path, "a")
    edit_json(add_room(tmp_path, "b", seed=1), change)
    message = prepared(tmp_path, refusal)
    assert cause in message and message.count("\n  - ") == 1


def test_a_class_is_one_in_both_unicode_forms_also_for_older_weights(tmp_path):
    for name, label in (("a", "T\u00fcr"), ("b", "Tu\u0308r")):
        edit_json(add_room(tmp_path, name), first(label=label))
    assert prepared(tmp_path).classes == ("T\u00fcr", "bed", "cabinet", "chair")
    trained = ("bed", "cabinet", "chair", "Tu\u0308r")
    data = opened(tmp_path, tmp_path / "cache", scans=tmp_path, annotations=None, trained=trained)
    assert data.objects("a").label[0] == 3


def test_an_object_among_the_others_keeps_its_label_as_its_name(tmp_path):
    add_room(tmp_path, "a")
    edit_json(add_room(tmp_path, "b", seed=1), first(id=9))
    data = opened(tmp_path, tmp_path / "cache", scans=tmp_path, annotations=None, classes=["chair", "others"])
    assert data.classes[data.objects("b").label[0]] == "others"
    assert data.object_names == {("b", 9 + index): name for index, name in enumerate(NAMES)}


def labelcloud_box(name, center, size, angle):
    return {
        "name": name,
        "centroid": dict(zip("xyz", center, strict=True)),
        "dimensions": dict(zip(("length", "width", "height"), size, strict=True)),
        "rotations": {"x": 0, "y": 0, "z": angle},
    }


@pytest.mark.parametrize(("angle", "stated"), [(90, None), (270, None), (-1.57079633, "centroid_rel")])
def test_labelclouds_boxes_are_ours(tmp_path, angle, stated):
    boxes = zip(NAMES, CENTERS.tolist(), SIZES[:, [1, 0, 2]].tolist(), strict=True)
    content = {
        "folder": ".",
        "filename": "room.ply",
        "objects": [labelcloud_box(*box, angle) for box in boxes],
    }
    add_room(tmp_path, "a").write_text(json.dumps(content))
    if stated:
        with pytest.raises(InputError, match="degrees or radians"):
            read(tmp_path, "a")
        (tmp_path / "_classes.json").write_text(json.dumps({"format": stated}))
    assert_upright(read(tmp_path, "a"))


def read_turned_box(folder, angle, stated):
    box = labelcloud_box("cart", [1, 2, 0.5], [2, 1, 0.8], angle)
    (folder / "a.json").write_text(json.dumps({"objects": [box]}))
    (folder / "_classes.json").write_text(json.dumps({"format": stated}))
    return read_labels(folder / "a.json").objects[0]


@pytest.mark.parametrize(("angle", "stated"), [(30, "centroid_abs"), (0.52359878, "centroid_rel")])
def test_a_turned_box_has_the_corners_that_labelcloud_gives_it(tmp_path, angle, stated):
    shown = [[0.383975, 1.066987], [-0.116025, 1.933013], [2.116025, 2.066987], [1.616025, 2.933013]]  # 1.1.1
    box = read_turned_box(tmp_path, angle, stated)
    corners = box.center + (CORNERS * box.size) @ Frame(yaw=box.yaw).axes
    np.testing.assert_allclose(corners[::2], np.c_[shown, [0.1] * 4], atol=1e-6)


def test_angles_that_belie_labelclouds_list_of_classes_are_refused(tmp_path):
    """It saves the first pair if degrees are chosen at its first start."""
    for angle, stated in ((0.52359878, "centroid_abs"), (1.5, "centroid_rel")):
        with pytest.raises(InputError, match="degrees or radians"):
            read_turned_box(tmp_path, angle, stated)
    for angle in (1.5, 181.5):
        assert read_turned_box(tmp_path, angle, "centroid_abs").yaw == round(math.radians(1.5), 7)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rotations": {"x": 10, "y": 0, "z": 0}}, "turned about x or y"),
        ({"vertices": []}, "format vertices"),
        ({"centroid": [0, 0, 0]}, "centroid must have x, y, z"),
        ({"dimensions": {"length": 1, "width": 1}}, "dimensions must be 3 numbers"),
        ({"description": "A chair."}, '"captions"'),
    ],
)
def test_what_cannot_be_read_of_labelcloud_is_refused(tmp_path, change, cause):
    box = labelcloud_box("chair", [0, 0, 0], [1, 1, 1], 0) | change
    (tmp_path / "a.json").write_text(json.dumps({"objects": [box]}))
    with pytest.raises(InputError, match=cause):
        read_labels(tmp_path / "a.json")


def exported(folder, frame):
    """Write the room, with a caption for each object, as if `describe` had found it in a file's frame."""
    objects = [
        DescribedObject(label, 0.9, tuple(center), tuple(size), frame.yaw, f"thing {index}")
        for index, (label, center, size) in enumerate(
            zip(NAMES, frame.to_file(CENTERS), frame.size_to_file(SIZES), strict=True)
        )
    ]
    xyz = frame.to_file(room().xyz)
    scan = Scan("a", xyz, colors(xyz), np.tile(frame.axes[2], (len(xyz), 1)))
    write_labelcloud(
        folder, folder / "a.npy", Description(scan, objects, frame.axes[2], frame.scale, frame.axes), ["sofa"]
    )
    (folder / "train.txt").write_text("a")
    (folder / "val.txt").write_text("")
    return scan


TILTED = replace(Frame.along(np.array([0.36, 0.8, 0.48])), yaw=-0.4, scale=0.001, origin=FAR * 1000)


@pytest.mark.parametrize("frame", [Frame(yaw=0.5), Frame(yaw=0.02), Frame("-y", 0.01, 0.3), TILTED])
def test_a_scan_in_any_pose_comes_back_from_labelcloud_whole(tmp_path, frame):
    original = exported(tmp_path, frame)
    scan = read(tmp_path, "a")
    assert_upright(scan)
    np.testing.assert_allclose(scan.xyz, room().xyz, atol=0.02)
    np.testing.assert_allclose(scan.normals, [[0, 0, 1]] * len(scan.xyz), atol=1e-4)
    np.testing.assert_array_equal(scan.rgb, original.rgb)
    labels = read_labels(tmp_path / "labels/a.json")
    assert [one.references for one in labels.objects] == [(f"thing {index}",) for index in range(7)]
    table = json.loads((tmp_path / "labels/a.json").read_text())["objects"][0]
    assert table["rotations"]["z"] % 180 == pytest.approx(math.degrees(frame.yaw) % 180)
    if frame.up == "z":
        np.testing.assert_allclose(read_scan(tmp_path / "pointclouds/a.ply").xyz, original.xyz, atol=1e-6)
        check_frame(labels, original, tmp_path / "a.npy")
    else:
        with pytest.raises(InputError, match="levelled copy"):
            check_frame(labels, original, tmp_path / "a.npy")


def test_captions_follow_their_boxes_through_corrections(tmp_path, caplog):
    exported(tmp_path, Frame())

    def correct(file):
        table, _, *chairs, bed, cabinet = file["objects"]
        table["name"] = "desk"
        chairs[0]["centroid"]["x"] += 0.35
        bed["dimensions"]["height"] = 0.8
        file["objects"] = [labelcloud_box("lamp", [1.8, -1.7, 1], [0.2] * 3, 0), cabinet, bed, *chairs, table]

    edit_json(tmp_path / "labels/a.json", correct)
    edit_json(tmp_path / "captions/a.json", first(captions=["My desk."]))
    data = prepared(tmp_path)
    assert data.classes == ("bed", "cabinet", "chair", "desk", "lamp")
    captions = {key[1]: " ".join(*texts) for key, texts in data.references("train").items()}
    assert captions == {1: "thing 6", 2: "thing 5", 3: "thing 2", 4: "thing 3", 5: "thing 4", 6: "my desk ."}
    assert "1 of its captions are left out" in caplog.text
    edit_json(tmp_path / "labels/a.json", lambda file: file["objects"].pop())
    assert "object 0: the table has captions, but" in prepared(tmp_path, refusal)


def test_describe_adds_to_labelclouds_folder_and_replaces_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        add_room(tmp_path, name)
    command = [
        "describe",
        "--ckpt",
        str(save_detector(tmp_path / "a.ckpt")),
        "--format=labelcloud",
        "--out=lc",
    ]
    main([*command, "a.npy"])
    mine = {"name": "mine", "id": 40, "color": "#000000"}
    edit_json(tmp_path / "lc/labels/_classes.json", lambda file: file.update(classes=[mine]))
    edit_json(tmp_path / "lc/labels/a.json", first(name="mine"))
    with pytest.raises(SystemExit, match="2"):
        main([*command, "a.npy", "b.npy"])
    assert "may hold corrections" in capsys.readouterr().err
    assert read_labels(tmp_path / "lc/labels/a.json").objects[0].label == "mine"
    classes = json.loads((tmp_path / "lc/labels/_classes.json").read_text())["classes"]
    assert classes[0] == mine and [one["id"] for one in classes] == list(range(40, 59))
    assert read_labels(tmp_path / "lc/labels/b.json").objects

    # A scan that is in the folder already stays as it is, if labelCloud can open it.
    np.savetxt(tmp_path / "lc/pointclouds/c.xyz", np.load(tmp_path / "a.npy"), "%g")
    main([*command, "lc/pointclouds/c.xyz"])
    assert json.loads((tmp_path / "lc/labels/c.json").read_text())["filename"] == "c.xyz"
    assert not (tmp_path / "lc/pointclouds/c.ply").exists()
    (tmp_path / "a.npy").rename(tmp_path / "lc/pointclouds/d.npy")
    with pytest.raises(SystemExit, match="2"):
        main([*command, "lc/pointclouds/d.npy"])
    assert "needs a level PLY copy" in capsys.readouterr().err
