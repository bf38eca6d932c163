import numpy as np
import pytest
from tests.data.rooms.samples import contents

from densecap3d.data.rooms.layouts import read_layouts, split_layouts
from densecap3d.data.rooms.room import NAMES
from densecap3d.data.rooms.truth import check, read_truth
from densecap3d.data.rooms.write import write_rooms
from densecap3d.formats.annotations import read_annotations
from densecap3d.formats.scans import read_scan
from densecap3d.structures.classes import CLASS_OF_NYU40
from densecap3d.structures.errors import InputError

BOX = np.array([[0, 0, 0.5, 1, 1, 1, 5, 0]])


def random_boxes(seed):
    """Overlapping boxes of every class, some of them flat, with sparse ids."""
    rng = np.random.default_rng(seed)
    classes = [*NAMES.values(), 18, 39]
    size = rng.choice([0, 0.01, 0.3, 1, 2], (len(classes), 3))
    return np.column_stack([rng.uniform(-2, 4, size.shape), size, classes, np.arange(len(classes)) * 3 + 2])


def assert_furnished(out, layouts):
    rooms = read_truth(out)
    for scene_id in rooms:
        boxes = layouts[scene_id][layouts[scene_id][:, 7].argsort()]
        objects = read_scan(out / "scannet/scans" / scene_id).objects
        np.testing.assert_allclose(np.hstack([objects.center, objects.size]), boxes[:, :6], atol=1e-5)
        np.testing.assert_array_equal(objects.label, CLASS_OF_NYU40[boxes[:, 6].astype(int)])
        np.testing.assert_array_equal(objects.object_id, boxes[:, 7])
    for note in read_annotations(out / "scanrefer"):
        assert list(check(" ".join(note.tokens), rooms[note.scene_id], note.object_id).values()) == [True] * 3


def test_an_archive_and_a_folder_give_the_same_true_boxes(tmp_path):
    layouts = {"scene0003_00": random_boxes(0), "scene0003_01": random_boxes(1), "kitchen": BOX}
    np.savez(tmp_path / "boxes.npz", **layouts)
    for scan, boxes in (layouts | {"scene0707_00": np.zeros((1, 8))}).items():
        np.save(tmp_path / f"{scan}_aligned_bbox.npy", boxes)
    write_rooms(tmp_path / "a", layouts=tmp_path / "boxes.npz")
    write_rooms(tmp_path / "b", layouts=tmp_path)
    assert read_truth(tmp_path / "a").keys() == layouts.keys()
    assert_furnished(tmp_path / "a", layouts)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_without_lists_rescans_stay_together(tmp_path):
    scans = [f"scene{place:04d}_{rescan:02d}" for place in range(9) for rescan in range(2)]
    splits = split_layouts(tmp_path, scans, None)
    assert [scan for scan in scans if splits[scan] == "val"] == ["scene0001_00", "scene0001_01"]


def test_lists_decide_the_split(tmp_path):
    (tmp_path / "scannetv2_train.txt").write_text("c\nb\nabsent\n")
    with pytest.raises(InputError, match="other split"):
        split_layouts(tmp_path, list("abcd"), None)
    (tmp_path / "scannetv2_val.txt").write_text("d")
    assert split_layouts(tmp_path, list("abcd"), None) == {"b": "train", "c": "train", "d": "val"}
    assert split_layouts(tmp_path, list("abcd"), 2) == {"b": "train", "d": "val"}
    with pytest.raises(InputError, match="has 3 layouts"):
        split_layouts(tmp_path, list("abcd"), 4)
    with pytest.raises(InputError, match="val split"):
        split_layouts(tmp_path, list("abc"), None)
    (tmp_path / "scannetv2_val.txt").write_text("c\nd")
    with pytest.raises(InputError, match="both list c"):
        split_layouts(tmp_path, list("abcd"), None)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({}, "no boxes"),
        ({"a": BOX[:, :7]}, "a: boxes need 8 columns"),
        ({"a": np.array([{}])}, "a: .*pickle"),
        ({"a": BOX * ([1000] * 6 + [1, 1])}, "metres"),
        ({"a": BOX * ([np.nan] + [1] * 7)}, "metres|finite"),
        ({"a": BOX + np.arange(1001)[:, None] * np.eye(8)[7]}, "limit"),
        ({"../a": BOX}, "scan id"),
    ],
)
def test_bad_boxes_are_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "boxes.npz", **arrays)
    with pytest.raises(InputError, match=rf"boxes\.npz.*({cause})"):
        read_layouts(tmp_path / "boxes.npz")


def test_a_damaged_archive_is_refused(tmp_path):
    path = tmp_path / "boxes.npz"
    np.savez_compressed(path, a=random_boxes(0))
    whole = path.read_bytes()
    for data in (whole[:-30], whole[:80] + bytes(40) + whole[120:], b"text"):
        path.write_bytes(data)
        with pytest.raises(InputError, match=r"boxes\.npz"):
            read_layouts(path)


def test_real_floor_plans_keep_the_objects_of_real_captions(real_data, tmp_path):
    written = write_rooms(tmp_path, 15, layouts=real_data / "layouts/boxes.npz")
    assert (written.train, written.val) == (12, 3)
    with np.load(real_data / "layouts/boxes.npz") as layouts:
        assert_furnished(tmp_path, layouts)
    notes = read_annotations(real_data / "scanrefer")
    described = {note.object_id for note in notes if note.scene_id == "scene0000_00"}
    assert set() < described <= {item.object_id for item in read_truth(tmp_path)["scene0000_00"].items}
