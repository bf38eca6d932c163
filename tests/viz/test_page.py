from dataclasses import replace

import numpy as np
import pytest
from tests.viz.samples import page_data, patch_centers, reframed, two_boxes

from densecap3d import InputError, viz
from densecap3d.formats.scans import read_scan
from densecap3d.geometry.frame import CORNERS
from densecap3d.structures.scan import Scan
from densecap3d.viz import viewer
from densecap3d.viz.colors import class_colors, ink_on
from densecap3d.viz.patches import evenly, make_patches
from densecap3d.viz.view import View


def stored(path, description, **options):
    """A scan as the page holds it, with the centres of its patches."""
    viz.write_page(path, [description], **options)
    (scan,) = page_data(path)
    return scan, patch_centers(scan)


@pytest.mark.parametrize("up", [*np.eye(3), *-np.eye(3), *np.random.default_rng(0).normal(size=(4, 3))])
def test_boxes_stay_on_their_points_in_any_frame(up, tmp_path):
    shown, centers = stored(tmp_path / "x.html", reframed(two_boxes(), up)[0])
    assert (
        np.ptp(centers[:1000, 2]) < 1e-3 and centers[0, 2] < centers[-1, 2]
    )  # the floor is level, and below
    assert shown["metres"] == pytest.approx(np.linalg.norm([6, 4, 1]), rel=0.02)
    for found, top in zip(shown["objects"], centers[1000:].reshape(2, 200, 3), strict=True):
        corners = np.array(found["corners"])
        inside = (top - corners[0]) @ np.linalg.inv(corners[[4, 2, 1]] - corners[0])
        assert inside.min() > -0.06 and inside.max() < 1.06
        assert np.sort(np.ptp(inside, axis=0))[1] > 0.85
        assert top[:, 2].mean() == pytest.approx(corners[:, 2].max(), abs=1e-3)


def test_axes_and_corners_decide_where_a_description_has_them(tmp_path):
    room = two_boxes()
    far, turn = reframed(room, [0.3, -0.9, 0.2], origin=(0, 0, 0))
    corners = [1000 * (found.center + CORNERS * found.size) @ turn.T for found in room]
    objects = [replace(o, yaw=0, corners=tuple(map(tuple, own))) for o, own in zip(far, corners, strict=True)]
    ours, level = (
        stored(tmp_path / "x.html", one)[0] for one in (replace(far, objects=objects, axes=turn.T), room)
    )
    assert ours["extent"] == pytest.approx(level["extent"])
    np.testing.assert_allclose(*([o["corners"] for o in one["objects"]] for one in (ours, level)), atol=2e-5)


def test_true_boxes_are_named_after_their_own_classes_or_not_at_all(tmp_path):
    def names(**options):
        return [box["label"] for box in stored(tmp_path / "x.html", two_boxes(), **options)[0]["truth"]]

    assert names() == ["chair", "table"]
    assert names(classes=list("abcde")) == ["c", "e"]
    assert names(classes=list("abcd")) == ["", ""]


def test_true_boxes_of_a_raw_scan_have_the_names_in_its_files(real_data, tmp_path):
    scan = read_scan(real_data / "scannet/scans/scene0000_00")
    few = replace(scan, xyz=scan.xyz[:100], rgb=None, normals=None)
    box = stored(tmp_path / "x.html", replace(two_boxes(), scan=few))[0]["truth"][16]
    assert (box["label"], box["name"]) == ("others", "clock")


def test_a_huge_scan_is_thinned_and_opened_below_its_ceiling(tmp_path):
    xyz = np.random.default_rng(0).uniform(0, 6, (2_000_000, 3)).astype(np.float32)
    xyz[:, 2], xyz[::100] = 2.5 * (xyz[:, 2] > 3), np.nan
    shown, centers = stored(tmp_path / "x.html", replace(two_boxes(), scan=Scan("hall", xyz)))
    assert 0.98 * viewer.ROOM_POINTS < len(centers) <= viewer.ROOM_POINTS
    assert shown["cut"] < 1 == stored(tmp_path / "x.html", two_boxes())[0]["cut"]


def test_thinning_is_more_even_than_chance():
    floor = np.random.default_rng(0).uniform(0, [1, 1, 0], (4000, 3))
    rows = evenly(floor, 1000)
    ours, chance = (np.histogram2d(*floor[some, :2].T, bins=16)[0].var() for some in (rows, slice(1000)))
    assert len(set(rows)) == 1000 and ours < 0.7 * chance


def test_a_wall_with_fillers_for_normals_and_colours_stands_upright_and_is_tinted():
    xyz = np.random.default_rng(0).uniform(0, [0, 1, 1], (500, 3))
    wall = Scan("wall", xyz, np.full((500, 3), 128, np.uint8))
    patches = make_patches(*View.around(wall).cloud(wall, np.arange(500)), np.zeros((500, 3)))
    assert np.abs([patches.u[:, 0], patches.v[:, 0]]).max() < 1e-6
    assert np.ptp(patches.rgb[:, 0]) > 50


def test_a_floor_keeps_more_points_than_a_room(tmp_path, monkeypatch):
    monkeypatch.setattr(viewer, "ROOM_POINTS", 500)
    room = replace(two_boxes(), scale=0.01)
    assert [len(stored(tmp_path / "x.html", scan)[1]) for scan in (room, two_boxes())] == [500, 1400]


@pytest.mark.parametrize("count", [0, 1, 40])
def test_degenerate_scans_are_written(count, tmp_path):
    scan = Scan("dot", np.ones((count, 3)), normals=np.zeros((count, 3)))
    assert len(stored(tmp_path / "x.html", replace(two_boxes(), scan=scan))[1]) == count


def test_a_failure_keeps_the_earlier_page(tmp_path):
    (path := tmp_path / "x.html").write_text("earlier")
    with pytest.raises(InputError, match=r"x\.html"):
        viz.write_page(path, [])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_any_classes_get_colours_that_differ_and_carry_readable_text():
    def luminance(color):
        channels = [int(color[at : at + 2], 16) / 255 for at in (1, 3, 5)]
        r, g, b = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels)
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05

    colors = class_colors([*(f"class {k}" for k in range(198)), "table", "chair"])
    assert len(set(colors.values())) == 200
    assert colors["table"] == class_colors(["table"])["table"]
    for color in colors.values():
        dark, light = sorted([luminance(color), luminance(ink_on(color))])
        assert light / dark >= 4.5
