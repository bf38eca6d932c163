import re

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from tests.formats.exports import Y_UP, turn
from tests.geometry.rooms import FAR, furnished_room

from densecap3d import InputError, read_scan
from densecap3d.geometry.frame import UPRIGHT, Frame
from densecap3d.geometry.pose import UNITS, assumptions, find_pose
from densecap3d.structures.scan import Scan

ROOM = furnished_room().xyz
CORNER = ROOM[(ROOM[:, 0] < 0) & (ROOM[:, 1] < 0.5)]
"""A floor and two walls, each of which could be the floor."""


def weak(room):
    return np.random.default_rng(len(room.xyz)).uniform(0, 0.77, 20)


def unused(room):
    raise AssertionError("the detector was asked")


def keen(room):
    """Sure only of a table top at its true height."""
    low = room.xyz[(np.abs(room.xyz[:, :2]) < 0.8 * room.xyz[:, :2].max(0)).all(1), 2]
    return np.full(5, 0.999 if (np.abs(low - 0.75) < 0.04).mean() > 0.06 and low.max() < 1.2 else 0.5)


def degrees(a, b):
    return np.degrees(np.arccos(min(a @ b, 1)))


@pytest.mark.parametrize(("seed", "unit"), list(enumerate([*UNITS] * 2)))
def test_any_rotation_and_unit_is_found_among_strays(seed, unit):
    rng = np.random.default_rng(seed)
    rotation = Rotation.random(None, rng).as_matrix()
    xyz = np.vstack([furnished_room(seed).xyz, rng.uniform(-12, 12, (200, 3)), [[1e30, 0, 0], [np.nan] * 3]])
    frame = find_pose(Scan("room", xyz @ rotation.T / unit + FAR), keen)
    assert frame.scale == unit
    np.testing.assert_allclose(np.abs(frame.axes @ rotation), np.eye(3)[[1, 0, 2]], atol=0.02)  # y is longest
    assert frame.axes[2] @ rotation[:, 2] > 0


@pytest.mark.parametrize("yaw", [0, 0.6])
def test_a_level_room_in_metres_needs_no_detector(yaw):
    frame = find_pose(Scan("room", ROOM @ turn(yaw).T), unused)
    assert (frame.axes[2].tolist(), frame.scale) == ([0, 0, 1], 1)
    assert frame.yaw == pytest.approx(yaw, abs=0.01)
    assert assumptions(frame, None, None) == "z is up, lengths are in metres"


def test_generated_rooms_and_a_hall_are_taken_as_they_stand_with_a_weak_detector(rooms):
    scans = [read_scan(folder).xyz for folder in sorted((rooms / "scannet/scans").iterdir())]
    for xyz in [*scans, furnished_room(height=5.5, width=9.6, points=60_000).xyz]:
        frame = find_pose(Scan("room", xyz), weak)
        assert (frame.axes[2].tolist(), frame.scale) == ([0, 0, 1], 1)


def test_a_sloping_roof_does_not_tilt_the_room():
    slope = np.random.default_rng(0).uniform((-3.5, -3, 0), (3.5, 3, 0), (20_000, 3))
    roof = slope @ Rotation.from_euler("y", 25, degrees=True).as_matrix().T + (0, 0, 2.1)
    attic = np.vstack([ROOM[(np.abs(ROOM[:, 0]) < 2.4) & (ROOM[:, 2] < 1.1)], roof])
    assert find_pose(Scan("attic", attic), weak).tilt_degrees == 0


@pytest.mark.parametrize("up", UPRIGHT)
def test_a_stated_axis_is_levelled_and_never_overruled(up):
    tilt = Rotation.from_euler("xy", (15, 12), degrees=True).as_matrix()
    frame = find_pose(Scan("room", Frame(up).to_file(ROOM @ tilt.T)), weak, up, 1)
    assert degrees(frame.axes[2], Frame(up).to_file(tilt[:, 2])) < 1
    assert assumptions(frame, up, 1) == f"up is 19 degrees from {up}"
    frame = find_pose(Scan("room", ROOM), keen, up, 0.5)
    assert (frame.axes[2].tolist(), frame.scale) == (list(UPRIGHT[up][2]), 0.5)
    assert assumptions(frame, up, 0.5) == ""


def test_a_doubtful_corner_is_settled_by_the_detector_or_by_the_advice():
    rotation = Rotation.from_euler("xy", (-70, 20), degrees=True).as_matrix()
    scan = Scan("corner", CORNER[CORNER[:, 2] < 2] @ rotation.T, up=np.array([1.0, 0, 0]))
    assert degrees(find_pose(scan, keen).axes[2], rotation[:, 2]) < 1
    with pytest.raises(InputError, match=r"corner: cannot tell which way is up.*--up y"):
        find_pose(scan, weak)
    assert degrees(find_pose(scan, weak, "y").axes[2], rotation[:, 2]) < 1


def patch(corner, first, second):
    """Points 5 cm apart on a rectangle with these two edges."""
    steps = (np.linspace(0, 1, round(np.linalg.norm(edge) / 0.05) + 1) for edge in (first, second))
    along_first, along_second = (grid.reshape(-1, 1) for grid in np.meshgrid(*steps))
    return corner + along_first * first + along_second * second


def test_a_detector_that_tips_a_floorless_corner_onto_its_side_raises_the_question():
    rectangles = [
        ((0, 1.3, 0), (1.65, 0, 0), (0, 0.75, 0)),  # two walls
        ((1.69, 0, 0.1), (0, 2.05, 0), (0, 0, 1.1)),
        ((0.5, 0.7, 0.1), (1.05, 0, 0), (0, 0, 0.7)),  # a desk, with a shelf on it
        ((0.5, 1.05, 0.1), (1.05, 0, 0), (0, 0, 0.35)),
        ((0.5, 0.7, 0.1), (1.05, 0, 0), (0, 0.35, 0)),
        ((0.5, 0.7, 0.1), (0, 0.35, 0), (0, 0, 0.35)),
        ((0.6, 0, 0.5), (0.95, 0, 0), (0, 0.6, 0)),  # a panel and a board below it
        ((0.6, 0, 0.4), (1.05, 0, 0), (0, 0, 0.4)),
    ]
    xyz = np.vstack([patch(*rectangle) for rectangle in rectangles])
    xyz += np.random.default_rng(0).normal(0, 0.003, xyz.shape)

    def likes_it_as_it_lies(room):
        return np.full(5, 0.88 if 1.1 < room.xyz[:, 2].max() < 1.3 else 0.5)

    with pytest.raises(InputError, match=r"cannot tell which way is up.*--up y"):
        find_pose(Scan("corner", xyz), likes_it_as_it_lies)


def test_a_depth_frame_of_a_hall_is_not_in_feet():
    floor, wall = (
        patch((-6, 1.4, 3), (12, 0, 0), (0, 0, 6.5)),
        patch((-6, 1.4, 9.5), (12, 0, 0), (0, -4.6, 0)),
    )
    gallery = patch((-6, -1.5, 6.5), (12, 0, 0), (0, 0, 3))
    frame = find_pose(Scan("hall", np.vstack([floor, wall, gallery]), up=np.array([0.0, -1, 0])), weak)
    assert (frame.up, frame.scale) == ("-y", 1)


def test_a_detector_alone_never_turns_over_a_scan_that_looks_level():
    scan = Scan("hall", furnished_room(height=5.5, width=9.6, points=60_000).xyz)
    with pytest.raises(InputError, match=r"--scale 0.3048 \(feet\) or --scale 1 \(metres\)"):
        find_pose(scan, lambda room: np.full(5, 0.999 if room.xyz[:, 2].max() < 2 else 0.5))


def test_a_room_with_y_up_is_not_left_on_its_side():
    frame = find_pose(Scan("room", ROOM @ Y_UP.T / 0.3048), keen)
    assert assumptions(frame, None, None) == "y is up, lengths are in feet"


def test_a_scale_that_is_no_unit_is_asked_for_or_estimated():
    scan = Scan("model", ROOM * 0.35)
    with pytest.raises(InputError, match=r"cannot tell the unit\. Give --scale auto") as error:
        find_pose(scan, lambda room: np.full(5, 0.999 if room.xyz[:, 2].max() > 1.5 else 0.5))
    assert float(re.search(r"--scale ([\d.]+)", str(error.value))[1]) == pytest.approx(2.86, rel=0.2)
    assert find_pose(scan, weak, scale="auto").scale == pytest.approx(2.86, rel=0.2)

    def likes_low_rooms(room):
        return np.full(5, 0.999 if 1.5 < room.xyz[:, 2].max() < 2 else 0.5)

    assert 1.5 < find_pose(scan, likes_low_rooms, scale="auto").scale * 0.35 * 2.4 < 2


@pytest.mark.parametrize(
    ("xyz", "options", "cause"),
    [
        (ROOM[:0], {}, "at least 100"),
        (np.vstack([np.ones((50_000, 3)), ROOM[:400]]), {}, "at least 100"),
        (ROOM * (1, 0, 0), {}, "cannot tell"),
        (ROOM, {"scale": 0.001}, "m across.*Leave --scale out"),
        (ROOM * 100, {"scale": 1}, "m across"),
        (ROOM, {"scale": -1}, "positive"),
        (ROOM, {"scale": "feet"}, "'auto' or"),
        (ROOM, {"up": "north"}, "one of"),
    ],
)
def test_senseless_scans_and_options_are_refused(xyz, options, cause):
    with pytest.raises(InputError, match=cause):
        find_pose(Scan("room", xyz), weak, **options)
