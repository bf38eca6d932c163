import shutil

import h5py
import numpy as np
import pytest
from tests.data.copies import (
    SCENE,
    VAL_SCENE,
    copy_rooms,
    edit_json,
    export_arrays,
    opened,
    refusal,
    scan_file,
)
from xxhash import xxh3_128_hexdigest

from densecap3d.data.multiview import RUN_ROWS, RUNS, UNLIKE, neighbor_contrast
from densecap3d.data.sampling import Epoch
from densecap3d.data.transforms import Augmentation
from densecap3d.formats.scannet import GROUPS, INFO, LABEL_MAP, MESH, SEGMENTS
from densecap3d.formats.scans import read_scan
from densecap3d.structures.inputs import Features, Inputs

MULTIVIEW = Inputs(512, Features(color=False, multiview=True))


@pytest.fixture
def root(rooms, tmp_path):
    return copy_rooms(rooms, tmp_path)


def report(root, **options):
    return refusal(root, root / "cache", **options)


def write_multiview(path, root):
    """Features whose first three channels are their point's position."""
    with h5py.File(path, "w") as file:
        for folder in (root / "scannet/scans").iterdir():
            file[folder.name] = np.pad(read_scan(folder).xyz, [(0, 0), (0, 125)])
    return path


def test_without_any_data(tmp_path):
    message = report(tmp_path)
    assert "github.com/ScanNet" in message and "make demo" in message and "scanrefer: no such" in message
    assert not list(tmp_path.iterdir())


def test_one_report_lists_everything(root):
    missing = [scan_file(root, ending, "scene0002_00") for ending in (SEGMENTS, INFO)]
    for path in missing:
        path.unlink()
    scan_file(root, MESH, "scene0003_00").write_bytes(b"")
    scan_file(root, GROUPS, "scene0004_00").write_text("{")
    shutil.rmtree(root / "scannet/scans/scene0005_00")
    edit_json(
        root / "scanrefer/ScanRefer_filtered_val.json", lambda records: records[0].update(object_id=900)
    )
    with (root / "scannet/scannetv2_val.txt").open("a") as file:
        file.write(SCENE)
    message = report(root)
    expected = ["scene0003_00_vh_clean_2.ply: the file is empty", "scene0004_00.aggregation.json: cut short"]
    expected += ["scene0005_00, asked for by", f"{VAL_SCENE}, object 900", f"split:\n  - {SCENE}: in"]
    for text in (*expected, *map(str, missing)):
        assert text in message


def test_long_report_goes_to_a_file(root):
    (root / "scannet/scannetv2_train.txt").write_text("\n".join(f"scene{k}_01" for k in range(500)))
    message = report(root)
    assert "has 12 of the 512 scans" in message and message.count("\n") < 50
    assert (root / "cache/problems.txt").read_text().count("asked for by") == 500


def test_missing_label_map_and_empty_training_list(root):
    (root / "scannet" / LABEL_MAP).unlink()
    (root / "scannet/scannetv2_train.txt").write_text("")
    message = report(root)
    assert "--label_map" in message and "scannetv2_train.txt: lists no scans" in message


@pytest.mark.parametrize(
    "place", ["scannet", "scannet/meta_data", "scannet/Tasks/Benchmark", "scannet/scans"]
)
def test_nr3d_follows_the_lists_wherever_they_are(rooms, root, place):
    (root / place).mkdir(parents=True, exist_ok=True)
    for path in list((root / "scannet").glob("scannetv2*")):
        moved = path.rename(root / place / path.name)
        moved.write_text(moved.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    data = opened(root, root / "cache", scans=root / "scannet/scans", annotations=root / "nr3d.csv")
    scanrefer = opened(rooms, root / "cache")
    for split in ("train", "val"):
        assert data.references(split).keys() == scanrefer.references(split).keys()
        assert data.scene_ids(split, described=False) == scanrefer.scene_ids(split, described=False)


def test_nr3d_outside_the_lists_is_left_out_aloud(root, caplog):
    (root / "scannet/scannetv2_train.txt").write_text(SCENE)
    assert opened(root, root / "cache", annotations=root / "nr3d.csv").scene_ids("train", True) == [SCENE]
    assert "9 of its 12 scans are in neither" in caplog.text


@pytest.mark.parametrize("described", [True, False])
def test_arrays_and_scanrefer_need_no_lists(rooms, tmp_path, caplog, described):
    arrays = export_arrays(rooms, tmp_path / "scannet_data")
    data = opened(rooms, tmp_path / "cache", scans=arrays, described=described)
    assert [len(data.scene_ids(split, described=False)) for split in ("train", "val")] == [10, 2]
    assert "detection uses only the 10 scans" in caplog.text
    assert "no scannetv2_train.txt" in report(tmp_path, scans=arrays, annotations=rooms / "nr3d.csv")


def test_detection_reads_no_captions(root):
    (root / "scanrefer/ScanRefer_filtered_train.json").write_text("{")
    data = opened(root, root / "cache", described=False)
    assert next(iter(data.val_dataloader())).scene_ids == [VAL_SCENE, "scene0009_00"]


def test_undescribed_scans(root):
    def drop(records):
        records[:] = [record for record in records if record["scene_id"] not in (SCENE, VAL_SCENE)]

    for path in (root / "scanrefer").glob("*.json"):
        edit_json(path, drop)
    data = opened(root, root / "cache", eval_batch_size=1)
    for captions, train, val in [(0, 10, 2), ("all", 9, 1)]:
        data.epoch = Epoch(0, 1, Augmentation(), captions)
        assert (len(data.train_dataloader()), len(data.val_dataloader())) == (train, val)
    shutil.rmtree(root / "scannet/scans" / SCENE)
    assert SCENE not in opened(root, root / "cache", undescribed=False).scene_ids("train", described=False)


def test_empty_validation_split_is_for_training_only(root):
    options = {"annotations": root / "scanrefer/ScanRefer_filtered_train.json", "undescribed": False}
    assert list(opened(root, root / "cache", **options).val_dataloader()) == []
    assert "no captions in the val split" in report(root, splits=["val"], **options)


def test_predict_prefers_test_scans(root):
    assert opened(root, root / "cache", splits=["predict"]).scene_ids("predict", False)[0] == VAL_SCENE
    assert "no scans in the test split" in report(root, splits=["predict"], predict_split="test")
    folder = root / "scannet/scans_test/scene0707_00"
    folder.mkdir(parents=True)
    shutil.copy(scan_file(root, MESH), folder / f"scene0707_00{MESH}")
    (root / "scannet" / LABEL_MAP).unlink()
    [batch] = opened(root, root / "cache", splits=["predict"], annotations=None).predict_dataloader()
    assert batch.scene_ids == ["scene0707_00"] and not batch.box_mask.any() and (batch.point_box == -1).all()


@pytest.mark.parametrize("arrays", [False, True])
def test_multiview_rows_stay_with_their_points(root, monkeypatch, arrays):
    monkeypatch.setattr("densecap3d.data.catalog.KEPT_POINTS", 600)
    folder = export_arrays(root, root / "scannet/scannet_data") if arrays else root / "scannet"
    write_multiview(folder / "enet_feats_maxpool.hdf5", root)
    points = next(iter(opened(root, root / "cache", inputs=MULTIVIEW).val_dataloader())).points
    assert points.shape == (2, 512, 135) and points[..., 6:9].equal(points[..., :3])
    assert sum(path.stat().st_size for path in (root / "cache").rglob("*")) < 12 * 600 * 128


def test_multiview_that_cannot_belong_is_refused(root):
    path = root / "features.hdf5"
    assert "features.hdf5: no such file" in report(root, inputs=MULTIVIEW, multiview=path)
    with h5py.File(write_multiview(path, root), "a") as file:
        del file[SCENE], file[VAL_SCENE]
        file[SCENE] = np.zeros((50, 128), np.float32)
    message = report(root, inputs=MULTIVIEW, multiview=path)
    assert f"{SCENE} has float32 (50, 128)" in message and f"no features for {VAL_SCENE}" in message
    path.write_bytes(path.read_bytes()[:9999])
    assert "features.hdf5: cut short" in report(root, inputs=MULTIVIEW, multiview=path)


@pytest.mark.parametrize("kept", [600, 50_000])
def test_multiview_of_another_export_is_refused(root, monkeypatch, kept):
    monkeypatch.setattr("densecap3d.data.catalog.KEPT_POINTS", kept)
    path = write_multiview(root / "features.hdf5", root)
    opened(root, root / "cache", inputs=MULTIVIEW, multiview=path)
    with h5py.File(path, "a") as file:
        file[SCENE][:] = np.random.default_rng(0).permutation(file[SCENE][()])
    for _ in range(2):  # the second time, the cache knows the other scans
        message = report(root, inputs=MULTIVIEW, multiview=path)
        assert f"points of {SCENE} have unrelated features" in message and message.count("  - ") == 1


@pytest.mark.parametrize("stored_in_shard", [True, False])
def test_multiview_with_a_hash_of_its_points(root, monkeypatch, stored_in_shard):
    monkeypatch.setattr("densecap3d.data.catalog.KEPT_POINTS", 600)
    if not stored_in_shard:
        monkeypatch.setattr("densecap3d.data.prepare.hash_points", lambda xyz: None)
    path = write_multiview(root / "features.hdf5", root)
    with h5py.File(path, "a") as file:
        for name, order in [(SCENE, 1), (VAL_SCENE, -1)]:
            xyz = read_scan(root / "scannet/scans" / name).xyz
            file[name].attrs["points_xxh3"] = xxh3_128_hexdigest(xyz[::order].tobytes())
        file[SCENE][:] = np.random.default_rng(0).random(file[SCENE].shape)
    message = report(root, inputs=MULTIVIEW, multiview=path)
    assert f"{VAL_SCENE} were computed for other points" in message and message.count("  - ") == 1


def test_real_features_are_told_from_shuffled_ones(real_data):
    golden, rng = np.load(real_data / "golden/multiview.npz"), np.random.default_rng(0)
    xyz = np.load(real_data / "frames_scan/scene0378_00_aligned_vert.npy")[golden["rows"], :3]
    for _ in range(10):
        rows = rng.permutation(len(xyz))[: RUNS * RUN_ROWS]
        features = golden["pooled"][rows]
        assert neighbor_contrast(xyz[rows], features) < UNLIKE
        assert neighbor_contrast(xyz[rows], rng.permutation(features)) > UNLIKE
