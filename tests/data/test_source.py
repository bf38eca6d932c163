import runpy
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from jsonargparse import ArgumentParser
from tests.data import npz_rooms
from tests.data.copies import INPUTS, opened, refusal
from tests.data.npz_rooms import NpzRooms

from densecap3d.data.datamodule import ScanDataModule
from densecap3d.data.request import SCANS
from densecap3d.formats.scans import read_scan
from densecap3d.structures.classes import CLASSES


@pytest.fixture
def root(rooms, tmp_path):
    for name, folder in zip(
        ["train/a", "train/b", "val/a"], sorted(rooms.glob("scannet/scans/*")), strict=False
    ):
        scan, path = read_scan(folder), tmp_path / "npz" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        captions = [f"A {CLASSES[label]}." for label in scan.objects.label]
        np.savez(path, xyz=scan.xyz.astype(float), rgb=scan.rgb, caption=captions, **vars(scan.objects))
    return tmp_path / "npz"


def through(source, cache, function=opened, **options):
    return function(cache, cache, **{"scans": SCANS, "annotations": None, "source": source} | options)


def change(path, **arrays):
    with np.load(path) as room:
        content = dict(room)
    np.savez(path, **content | {key: edit(content[key]) for key, edit in arrays.items()})


@pytest.mark.filterwarnings("ignore")
def test_a_source_from_the_command_line(root, tmp_path):
    parser = ArgumentParser()
    parser.add_class_arguments(ScanDataModule, "data")
    source = {
        "class_path": "tests.data.npz_rooms.NpzRooms",
        "init_args": {"root": str(root), "classes": [*CLASSES]},
    }
    config = parser.parse_object({"data": {"source": source, "cache": str(tmp_path), "workers": 0}})
    data = parser.instantiate_classes(config).data
    data.open(INPUTS, ["train", "val", "predict"], undescribed=True, seed=0)
    assert data.scene_ids("train", True) == ["train/a", "train/b"] and data.classes == CLASSES
    [batch] = data.predict_dataloader()
    assert batch.scene_ids == ["val/a"] and batch.points.shape == (1, 512, 10)
    assert set(batch.point_box.unique().tolist()) == {-1, *range(len(data.objects("val/a")))}
    for object_id, label in enumerate(data.objects("val/a").label):
        assert data.references("val")["val/a", object_id] == [("a", CLASSES[label], ".")]


def test_the_cache_follows_files_settings_and_code(root, tmp_path, monkeypatch):
    def load(edit):
        path = tmp_path / "mine.py"
        path.write_text(Path(npz_rooms.__file__).read_text().replace('room["size"]', edit))
        monkeypatch.setitem(sys.modules, "mine", module := ModuleType("mine"))
        module.__file__ = str(path)
        return runpy.run_path(path, run_name="mine")["NpzRooms"](root, CLASSES)

    def size(source):
        return through(source, tmp_path / "cache", splits=["val"]).objects("val/a").size

    source = load('room["size"] * self.grow')
    source.grow = 1
    first = size(source)
    with monkeypatch.context() as patch:
        patch.setattr(type(source), "read", None)
        size(source)
    source.grow = 2
    np.testing.assert_array_equal(size(source), 2 * first)
    source = load('room["size"] * self.grow * 2')
    source.grow = 2
    np.testing.assert_array_equal(size(source), 4 * first)
    change(root / "val/a.npz", size=lambda size: size / 4)
    np.testing.assert_array_equal(size(source), first)


def test_moved_data_keeps_its_fingerprints(root, tmp_path):
    first = through(NpzRooms(root, CLASSES), tmp_path / "cache")
    moved = through(NpzRooms(root.rename(tmp_path / "moved"), CLASSES), tmp_path)
    assert (moved.fingerprint, moved.fingerprints) == (first.fingerprint, first.fingerprints)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"rgb": lambda rgb: rgb / 255}, "rgb must be whole numbers from 0 to 255"),
        ({"rgb": lambda rgb: rgb[1:]}, "rgb has shape"),
        ({"xyz": lambda xyz: xyz * np.nan}, "some of xyz is not finite"),
        ({"label": lambda label: label + 18}, "label must be whole numbers from 0 to 17"),
        ({"size": lambda size: -size}, "a box has a negative size"),
        ({"caption": lambda texts: [*texts, *texts]}, "have no box:\n  - train/a, object"),
        ({"caption": lambda texts: [" "]}, "a caption is empty"),
    ],
)
def test_a_broken_contract_is_reported_for_every_scan(root, tmp_path, arrays, cause):
    for name in ("train/a", "val/a"):
        change(root / f"{name}.npz", **arrays)
    message = through(NpzRooms(root, CLASSES), tmp_path, refusal)
    assert cause in message and "train/a" in message and "val/a" in message and "train/b" not in message


def test_a_sources_own_error_names_the_scan_and_the_line(root, tmp_path):
    np.savez(root / "train/a.npz", caption=["a"])
    message = through(NpzRooms(root, CLASSES), tmp_path, refusal)
    assert "train/a: KeyError" in message and "npz_rooms.py, line 23" in message


def test_what_a_source_would_not_use_is_refused(root, tmp_path):
    for setting in ("scans", "annotations"):
        assert f"data.{setting} is set" in through(
            NpzRooms(root, CLASSES), tmp_path, refusal, **{setting: root}
        )
    assert "NpzRooms.classes must be" in through(NpzRooms(root, ["a", "a"]), tmp_path, refusal)
