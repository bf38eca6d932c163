import json
import shutil

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation
from tests.data.copies import SCENE, assert_same_scan, edit_json, export_arrays, opened, refusal
from tests.data.folders import write_generated_folder, write_real_folder

from densecap3d.data.prepare import smallest_boxes
from densecap3d.data.sampling import Epoch
from densecap3d.data.transforms import Augmentation
from densecap3d.formats.scans import read_scan
from densecap3d.structures.inputs import Features, Inputs
from densecap3d.structures.scan import Objects

VAL = "scene0002_00"


@pytest.fixture
def folder(rooms, tmp_path):
    return write_generated_folder(rooms, tmp_path / "mes pièces [1]")


def plain(folder, function=opened, **options):
    return function(folder, folder.parent / "cache", **{"scans": folder, "annotations": None} | options)


def names(data, scene=SCENE):
    return [data.classes[label] for label in data.objects(scene).label]


def stated(folder, scene=SCENE):
    return json.loads((folder / f"{scene}.json").read_text())["objects"]


def test_a_folder_gives_batches_under_its_own_labels(rooms, folder):
    edit_json(folder / f"{SCENE}.json", lambda file: file["objects"][0].update(captions=["It's RED, tall."]))
    data = plain(folder, annotations="data/scanrefer", tokens="utterance")  # the default, and bica.yaml's
    assert set(data.classes) == {one["label"] for n in range(3) for one in stated(folder, f"scene000{n}_00")}
    assert list(data.classes) == sorted(data.classes)
    assert names(data) == [found["label"] for found in stated(folder)]
    assert data.references("train")[SCENE, 0] == [("it", "'s", "red", ",", "tall", ".")]
    scan, true = data.scan(SCENE), read_scan(rooms / "scannet/scans" / SCENE)
    on_objects = np.isin(true.point_object_id, true.objects.object_id)
    np.testing.assert_array_equal(scan.point_object_id[on_objects], true.point_object_id[on_objects])
    floor = true.point_object_id == len(true.objects)
    assert np.median(np.abs((scan.normals * true.normals).sum(1))) > 0.9  # nobody sees furniture's backs
    assert np.median(scan.normals[floor, 2]) > 0.5
    data.epoch = Epoch(0, 2, Augmentation(), "per_object")
    [batch] = data.train_dataloader()
    assert batch.points.shape == (2, 512, 10) and len(batch.caption_keys) == batch.box_mask.sum()
    assert plain(folder, splits=["predict"], described=False).scene_ids("predict", False) == [VAL]


def test_real_rooms_with_five_labels(real_data, tmp_path):
    data = plain(write_real_folder(real_data, tmp_path / "rooms"))
    assert data.classes == ("clutter", "opening", "seat", "storage", "surface")
    scenes = data.scene_ids("train", False) + data.scene_ids("val", False)
    assert sum(len(data.objects(scene)) for scene in scenes) == 280
    assert len(data.references("train")) + len(data.references("val")) == 168
    for scene in scenes:
        scan, true = data.scan(scene), read_scan(real_data / f"rooms/{scene}_aligned_vert.npy")
        shift = scan.xyz[0] - true.xyz[0]
        np.testing.assert_allclose(scan.objects.center, true.objects.center + shift, atol=1e-5)
        on_objects = np.isin(true.point_object_id, true.objects.object_id)
        owners = true.objects.object_id[scan.point_object_id[on_objects]]
        assert (owners == true.point_object_id[on_objects]).mean() > 0.8


def test_a_point_belongs_to_the_smallest_box_around_it():
    sizes = np.array([[1, 1, 0], [4, 4, 4], [2, 2, 2.0]])
    objects = Objects(np.zeros((3, 3)), sizes, np.zeros(3, int), np.array([7, 8, 9]))
    owners = smallest_boxes(np.array([[0.5, 0, 0], [0, 0, 0.5], [0, 2, 0], [3, 0, 0]]), objects)
    assert owners.tolist() == [7, 9, 8, -1]


@pytest.mark.parametrize("tilt", [0, 0.2])
@pytest.mark.parametrize(
    "upright",
    [
        [(1, 0, 0), (0, 1, 0), (0, 0, 1)],
        [(1, 0, 0), (0, 0, -1), (0, 1, 0)],
        [(0, 1, 0), (0, 0, -1), (-1, 0, 0)],
    ],
)
def test_described_boxes_come_into_the_models_frame(folder, upright, tilt):
    expected = plain(folder).scan(SCENE)
    yaw, origin = 0.75, np.array([4e8, 5e9, -300])
    axes = Rotation.from_euler("zx", [yaw, tilt]).as_matrix().T @ upright

    def to_file(xyz):
        return np.asarray(xyz, float) @ axes * 1000 + origin

    scan = read_scan(folder / f"{SCENE}.ply")
    (folder / f"{SCENE}.ply").unlink()
    np.save(folder / f"{SCENE}.npy", np.c_[to_file(scan.xyz), scan.rgb])
    objects = [
        {
            "label": found["label"],
            "center": to_file(found["center"]).tolist(),
            "size": (found["size"] @ np.abs(upright) * 1000).tolist(),
            "yaw": yaw,
            "caption": "A thing.",
        }
        for found in stated(folder)
    ]
    del objects[0]["yaw"]  # one that a person added
    entry = {"format_version": 1, "up": upright[2], "scale": 0.001, "objects": objects}
    entry |= {"axes": axes.tolist()} if tilt else {}
    (folder / f"{SCENE}.json").write_text(json.dumps({"another": {"objects": []}, SCENE: entry}))
    data = plain(folder)
    moved = data.scan(SCENE)
    np.testing.assert_allclose(moved.xyz, expected.xyz, atol=1e-5)
    np.testing.assert_allclose(moved.objects.center, expected.objects.center, atol=1e-5)
    np.testing.assert_allclose(moved.objects.size, expected.objects.size, atol=1e-5)
    low, high = np.quantile(moved.xyz, [0.01, 0.99], axis=0)
    np.testing.assert_allclose([*(low + high)[:2], low[2]], 0, atol=0.02)
    assert data.references("train")[SCENE, 1] == [("a", "thing", ".")]


def test_other_scan_formats_and_file_names_in_lists(rooms, folder):
    expected = plain(folder, inputs=Inputs(512, Features(normal=False)))
    for path in folder.glob("scene000[01]_00.ply"):
        path.unlink()
    shutil.copytree(rooms / "scannet/scans" / SCENE, folder / SCENE)
    export_arrays(rooms, folder, "scene0001_00")
    (folder / "val.txt").write_text(f"{VAL}.ply\r\n", encoding="utf-8-sig")
    data = plain(folder)
    for scene in (SCENE, "scene0001_00", VAL):
        np.testing.assert_allclose(data.scan(scene).xyz, expected.scan(scene).xyz, atol=1e-5)


def test_only_what_changed_is_prepared_again(folder, tmp_path):
    first = plain(folder)
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert plain(moved, inputs=Inputs(60_000, Features())).fingerprints == first.fingerprints
    count = len(list(tmp_path.rglob("*.h5")))
    edit_json(moved / f"{VAL}.json", lambda file: file["objects"][0]["captions"].pop())
    assert plain(moved).fingerprints["val"] != first.fingerprints["val"]
    assert len(list(tmp_path.rglob("*.h5"))) == count
    edit_json(moved / f"{SCENE}.json", lambda file: file["objects"][0].update(label="aardvark"))
    changed = plain(moved)
    assert names(changed) == ["aardvark", *names(first)[1:]] and names(changed, VAL) == names(first, VAL)
    assert_same_scan(plain(folder).scan(SCENE), first.scan(SCENE))


def test_a_changed_material_is_noticed(folder):
    (folder / f"{VAL}.ply").unlink()
    box = trimesh.creation.box([6, 6, 2]).apply_translation([0, 0, 1])
    lines = ["mtllib paint.mtl", *(f"v {x} {y} {z}" for x, y, z in box.vertices)]
    for number, face in enumerate(box.faces + 1):
        lines += [f"usemtl {'ab'[number % 2]}", "f {} {} {}".format(*face)]
    (folder / f"{VAL}.obj").write_text("\n".join(lines))
    (folder / f"{VAL}.json").write_text('{"objects": []}')
    for red in (1, 0):
        (folder / "paint.mtl").write_text(f"newmtl a\nKd {red} 0 0\nnewmtl b\nKd 0 1 0\n")
        data = plain(folder, splits=["val"], described=False, inputs=Inputs(512, Features()))
        assert data.scan(VAL).rgb[:, 0].max() == 255 * red


def test_one_report_lists_everything(rooms, tmp_path):
    folder = write_generated_folder(rooms, tmp_path / "rooms", 9)

    def file(number, ending):
        return folder / f"scene000{number}_00.{ending}"

    file(0, "json").write_text("{")
    file(1, "json").unlink()
    file(2, "ply").unlink()
    file(3, "ply").write_bytes(file(3, "ply").read_bytes()[:999])
    file(4, "las").touch()
    edit_json(file(5, "json"), lambda file: [found.update(center=[0, 0, 90]) for found in file["objects"]])
    edit_json(file(6, "json"), lambda file: file["objects"][0].update(label="Seat"))
    scan = read_scan(file(7, "ply"))
    trimesh.PointCloud(scan.xyz * 1e5, scan.rgb).export(file(7, "ply"))
    (folder / "val.txt").write_text("scene0006_00")
    message = plain(folder, refusal)
    expected = ["0_00.json: cut short", "1_00.json\n", "2_00: no scan of this name", "3_00.ply: cut short"]
    expected += [
        "4_00.ply: keep only one",
        "boxes hold no point",
        "6_00.json: the label 'Seat' is also spelt",
    ]
    expected += ["7_00.json: cannot tell the unit", "6_00: in the train split and the val split"]
    assert [message.count(text) for text in expected] == [1] * len(expected)


def test_what_a_folder_would_not_use_is_refused(rooms, folder):
    assert "--data.annotations null" in plain(folder, refusal, annotations=rooms / "scanrefer")
    assert "multiview" in plain(folder, refusal, multiview="features.hdf5")
    assert "no scans in the test split" in plain(folder, refusal, splits=["predict"], predict_split="test")
    assert "ScanNet200 lacks 'clutter'" in plain(folder, refusal, classes="scannet200")
    for split in ("train", "val"):
        (folder / f"{split}.txt").unlink()
    assert "train.txt, with one scan's name a line" in plain(folder, refusal)


def test_scannet_with_a_stray_list_is_still_scannet(rooms, tmp_path):
    arrays = export_arrays(rooms, tmp_path / "arrays")
    (arrays / "train.txt").write_text(SCENE)
    assert len(opened(rooms, tmp_path / "cache", scans=arrays).classes) == 18


def test_weights_decide_the_labels(folder):
    own = plain(folder)
    trained = ("zebra", *own.classes[::-1])
    data = plain(folder, trained=trained)
    assert data.classes == trained and names(data) == names(own)
    assert f"the weights lack {own.classes[0]!r}" in plain(
        folder, refusal, trained=(*own.classes[1:], "others")
    )
    assert plain(folder, trained=["zebra"], splits=["predict"], described=False).classes == ("zebra",)
