import json

import numpy as np
import pytest
from scipy.spatial import KDTree

from densecap3d.cli.main import main
from densecap3d.data.rooms.colors import read_palettes
from densecap3d.data.rooms.layouts import read_layouts
from densecap3d.data.rooms.truth import check, read_truth
from densecap3d.data.rooms.write import write_rooms
from densecap3d.formats.annotations import read_annotations
from densecap3d.formats.scans import read_scan
from densecap3d.structures.errors import InputError

BOXES = np.array([[0, 0, 0.5, 3, 3, 1, 4, 0], [2, 2, 1, 0.05, 0.05, 0.1, 40, 2]])
RED, GRAY, BLUE = (200, 20, 20), (120, 120, 120), (20, 20, 200)
MIXTURES = np.array(
    [
        [(153, *RED), (77, *GRAY), (25, *BLUE)],
        [(255, *BLUE), (0, *RED), (0, *RED)],
        [(255, *GRAY), (0, *RED), (0, *RED)],
    ],
    np.uint8,
)


@pytest.fixture
def files(tmp_path):
    np.savez(tmp_path / "boxes.npz", a=BOXES, twice=BOXES + 3 * np.eye(8)[7])
    np.savez(tmp_path / "colors.npz", a=MIXTURES, twice=MIXTURES)
    (tmp_path / "names.json").write_text(json.dumps(dict.fromkeys(["a", "twice"], ("bed", "floor", "cup"))))
    return {"layouts": tmp_path / "boxes.npz", "colors": tmp_path / "colors.npz"}


def test_objects_and_floor_get_their_mixtures_in_patches(files, tmp_path):
    main(["synth", str(tmp_path / "out"), *(f"--{key}={path}" for key, path in files.items())])
    for name, first in [("a", 0), ("twice", 3)]:
        scan = read_scan(tmp_path / "out/scannet/scans" / name)
        np.testing.assert_allclose(scan.objects.size, BOXES[:, 3:6], atol=1e-5)
        color = KDTree([RED, GRAY, BLUE]).query(scan.rgb)[1]
        bed, cup, floor = (scan.point_object_id == first + number for number in (0, 2, 3))
        np.testing.assert_allclose(np.bincount(color[bed]) / bed.sum(), [0.6, 0.3, 0.1], atol=0.01)
        nearest = KDTree(scan.xyz[bed]).query(scan.xyz[bed], 2)[1][:, 1]
        assert (color[bed][nearest] == color[bed]).mean() > 0.8  # white noise gives 0.46
        assert set(color[cup]) == {1} and cup.sum() >= 80 and set(color[floor]) == {2}
    rooms = read_truth(tmp_path / "out")
    assert [item.color for item in rooms["a"].items] == ["red", "gray"]
    for note in read_annotations(tmp_path / "out/scanrefer"):
        assert check(" ".join(note.tokens), rooms[note.scene_id], note.object_id)["color"]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({}, "lacks 1 of 2 scans"),
        ({"a": MIXTURES[:2]}, "a: has no colours for some"),
        ({"a": MIXTURES * 0}, "a: has no colours for some"),
        ({"a": MIXTURES[..., :3]}, "a: expected"),
        ({"a": MIXTURES.repeat(2, axis=0)}, r"names\.json: expected a list of 6"),
    ],
)
def test_colors_that_do_not_fit_are_refused(files, tmp_path, arrays, cause):
    np.savez(files["colors"], twice=MIXTURES, **arrays)
    with pytest.raises(InputError, match=cause):
        write_rooms(tmp_path / "out", **files)
    with pytest.raises(InputError, match="need layouts"):
        write_rooms(tmp_path / "out", colors=files["colors"])


def test_every_real_box_has_its_colors(real_data):
    layouts = read_layouts(real_data / "layouts/boxes.npz")
    palettes = read_palettes(real_data / "layouts/colors.npz", layouts)
    assert all(list(palettes[scan].objects) == boxes.object_id.tolist() for scan, boxes in layouts.items())
    with np.load(real_data / "layouts/colors.npz") as colors:
        np.testing.assert_array_equal(palettes["scene0217_00"].objects[35], colors["scene0217_00"][4])
