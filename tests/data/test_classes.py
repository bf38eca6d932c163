import csv
import json

import numpy as np
import pytest
from tests.data.copies import SCENE, export_arrays, opened, refusal

from densecap3d.data.datamodule import ScanDataModule
from densecap3d.structures.classes import CLASSES, SCANNET200
from densecap3d.structures.errors import InputError


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def labelled(data):
    """The class name of every training and validation object."""
    return {
        (scene, object_id): data.classes[label]
        for scene in data.scene_ids("train", False) + data.scene_ids("val", False)
        for object_id, label in zip(data.objects(scene).object_id, data.objects(scene).label, strict=True)
    }


def test_objects_outside_a_list_become_others_or_are_left_out(rooms, cache, caplog):
    full = opened(rooms, cache)
    names = labelled(full)
    assert full.classes == CLASSES
    assert opened(rooms, cache, classes=list(CLASSES), trained=CLASSES).fingerprint == full.fingerprint
    kept = {key: name for key, name in names.items() if name in ("door", "chair")}

    lumped = opened(rooms, cache, classes=["door", "others", "chair"])
    assert labelled(lumped) == dict.fromkeys(names, "others") | kept
    assert lumped.references("train") == full.references("train") and not caplog.text

    for _ in range(2):  # built, and from the cache
        caplog.clear()
        few = opened(rooms, cache, classes=["door", "chair"])
        assert few.classes == ("door", "chair") and labelled(few) == kept
        assert (few.references("train") | few.references("val")).keys() == kept.keys()
        lost = len(names) - len(kept)
        assert f"{lost} objects and their {5 * lost} captions are left out" in caplog.text
    assert len({data.fingerprints["val"] for data in (full, lumped, few)}) == 3


def test_a_class_that_no_object_has(rooms, cache, caplog):
    assert "'chiar': did you mean 'chair'?" in refusal(rooms, cache, classes=["chiar", "door"])
    opened(rooms, cache, classes=["sink", "door", "others"])
    assert "No training object has the class 'sink'\n" in caplog.text


@pytest.mark.parametrize("classes", ["scannet20", [], ["a", "a"], ["a", ""], [1]])
def test_bad_settings(classes):
    with pytest.raises(InputError, match=r"data\.classes"):
        ScanDataModule(classes=classes)


def test_weights_and_setting_must_agree(rooms, cache):
    message = refusal(rooms, cache, classes=["door", "bed"], trained=["door", "chair"])
    assert "only --data.classes has 'bed'" in message and "only the weights have 'chair'" in message
    assert "the weights lack 'cabinet'" in refusal(rooms, cache, trained=["door", "chair"])
    assert opened(rooms, cache, classes=["chair", "door"], trained=["door", "chair"]).classes[0] == "door"


def test_scannet200_needs_raw_scans(rooms, cache, tmp_path):
    expected = {
        key: {"sofa": "others"}.get(name, name) for key, name in labelled(opened(rooms, cache)).items()
    }
    assert labelled(opened(rooms, cache, trained=SCANNET200)) == expected
    arrays = export_arrays(rooms, tmp_path)
    for options in ({"classes": "scannet200"}, {"trained": SCANNET200}):
        assert "arrays hold only NYU40 ids" in refusal(rooms, cache, scans=arrays, **options)


def test_scannet200_on_real_scans(real_data, cache):
    with (real_data / "scannet200.csv").open() as file:
        published = {row["id"]: row["name"] for row in csv.DictReader(file)}
    boxless = ("wall", "floor", "ceiling")
    assert (*(name for name in published.values() if name not in boxless), "others") == SCANNET200
    with (real_data / "scannet/scannetv2-labels.combined.tsv").open() as file:
        ids = {row["raw_category"]: row["id"] for row in csv.DictReader(file, delimiter="\t")}
    raw = json.loads((real_data / "layouts/names.json").read_text())[SCENE]
    expected = {number: published.get(ids[name], "others") for number, name in enumerate(raw)}

    data, coarse = opened(real_data, cache, classes="scannet200"), opened(real_data, cache)
    found = {number: name for (scene, number), name in labelled(data).items() if scene == SCENE}
    assert found == {number: name for number, name in expected.items() if name not in boxless}
    assert data.references("train") == coarse.references("train")
    np.testing.assert_array_equal(data.objects(SCENE).size, coarse.objects(SCENE).size)
    assert set(labelled(opened(real_data, cache, classes=["guitar", "stool"])).values()) == {
        "guitar",
        "stool",
    }
