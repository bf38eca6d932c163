import json

import numpy as np
import pytest

from densecap3d.formats.labels import read_labels
from densecap3d.structures.errors import InputError

Z = np.array([0, 0, 1.0])
CHAIR = {"label": "chair", "center": [1, 2, 3], "size": [4, 2, 1]}


@pytest.fixture
def read(tmp_path):
    def read(content, *names):
        (tmp_path / "room.json").write_text(json.dumps(content), encoding="utf-8-sig")
        return read_labels(tmp_path / "room.json", *names)

    return read


def test_objects_as_people_write_them(read):
    objects = [
        CHAIR | {"caption": None, "score": 0.5, "_checked by": "Ann"},
        CHAIR | {"caption": "One.", "captions": ["Two.", " "]},
        {"Label": " office  chair", "center": ["1", "2", "3"], "size": [4, 2, 1], "Captions": "Three."},
        CHAIR | {"label": "Tu\u0308r", "caption": "the model 's", "score": 0.9, "captions": []},
        CHAIR | {"caption": "the model 's", "score": 0.9},
        CHAIR | {"caption": "the model 's", "score": 0.9, "captions": "Four."},
    ]
    labels = read({"_to do": "the lamps", "renamed": {"objects": objects}}, "room")
    assert [one.label for one in labels.objects[1:4]] == ["chair", "office chair", "T\u00fcr"]
    references = [(), ("One.", "Two."), ("Three.",), (), ("the model 's",), ("Four.",)]
    assert [one.references for one in labels.objects] == references
    assert [one.center.tolist() for one in labels.objects] == [[1, 2, 3]] * 6
    assert read({"objects": []}).model_frame(Z)[1].shape == (0, 3)


@pytest.mark.parametrize(
    ("of_scan", "of_object"),
    [
        ({}, {}),  # the first release
        (
            {"frame": "file", "assumed": "", "notes": [], "axes": [[0.8, 0.6, 0], [-0.6, 0.8, 0], [0, 0, 1]]},
            {"corners": [[0, 0, 0]] * 8},
        ),
    ],
)
def test_what_earlier_releases_of_describe_wrote_opens_whole(read, of_scan, of_object):
    found = CHAIR | {"score": 0.9, "yaw": np.arctan2(0.6, 0.8), "caption": "a chair ."} | of_object
    scan = {"format_version": 1, "file": "room.ply", "up": [0, 0, 1], "scale": 0.01, "objects": [found]}
    labels = read({"room": scan | of_scan})
    axes, size = labels.model_frame(labels.up)
    np.testing.assert_allclose([axes[0], size[0]], [[0.8, 0.6, 0], [4, 2, 1]])
    assert (labels.scale, labels.objects[0].references) == (0.01, ("a chair .",))


def test_ids_are_stated_or_counted(read):
    assert read({"objects": [CHAIR, CHAIR]}).ids == [0, 1]
    assert read({"objects": [CHAIR, CHAIR | {"id": "7"}, CHAIR | {"id": 0}]}).ids == [8, 7, 0]


@pytest.mark.parametrize("up", ["y", "Y", " +y", [0, 2, 0]])
def test_up_is_an_axis_or_a_vector(read, up):
    labels = read({"objects": [CHAIR], "up": up})
    axes, size = labels.model_frame(labels.up)
    assert axes.tolist() == [[1, 0, 0], [0, 0, -1], [0, 1, 0]] and size.tolist() == [[4, 1, 2]]


def test_one_turned_box_does_not_turn_the_room_and_is_counted(read):
    labels = read({"objects": [CHAIR | {"yaw": np.pi / 4}, CHAIR]})
    axes, size = labels.model_frame(Z)
    np.testing.assert_allclose(axes, np.eye(3))
    np.testing.assert_allclose(size, [[6 / 2**0.5, 6 / 2**0.5, 1], [4, 2, 1]])
    assert labels.turned == 1


@pytest.mark.parametrize("seed", range(10))
def test_boxes_along_a_turned_room_keep_their_size_under_quarter_turns_and_rounding(read, seed):
    rng = np.random.default_rng(seed)
    yaws = rng.uniform(-1, 1) + rng.integers(-2, 3, 8) * np.pi / 2 + rng.uniform(-0.02, 0.02, 8)
    stray = CHAIR | {"yaw": yaws[0] + 0.6}
    labels = read({"objects": [*(CHAIR | {"yaw": yaw} for yaw in yaws), stray]})
    axes, size = labels.model_frame(Z)
    long_sides = np.c_[np.cos(yaws), np.sin(yaws), 0 * yaws] @ axes.T
    np.testing.assert_allclose(size[:8], np.where(abs(long_sides[:, :1]) > 0.99, [4, 2, 1], [2, 4, 1]))
    assert abs(long_sides).max(1).min() > 0.99 and labels.turned == 1


def test_boxes_at_right_angles_vote_together_for_the_rooms_yaw(read):
    labels = read({"objects": [CHAIR | {"yaw": yaw} for yaw in np.radians([30, 120, 75] * 2)]})
    assert (np.degrees(labels.room_yaw), labels.turned) == (pytest.approx(30), 2)


def test_a_yaw_that_all_share_is_the_rooms_as_it_stands(read):
    assert read({"objects": [CHAIR | {"yaw": 2.0}] * 2}).room_yaw == 2.0


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([{"obj_type": "chair", "psr": {}}], r'another layout.*Ours is \{"objects": \[\{"label"'),
        ({"segGroups": [{"label": "chair", "obb": {}}]}, "another layout"),
        ({"data": [{"label": "chair", "segments": {}}]}, "another layout"),
        ({"objects": [CHAIR | {"rotation": 1}]}, "'rotation' is not read.*\"yaw\", in radians"),
        ({"objects": [CHAIR | {"heading": 1}]}, '"yaw"'),
        ({"objects": [CHAIR | {"description": "A chair."}]}, "'description' is not read.*\"captions\""),
        ({"objects": [CHAIR | {"captoins": []}]}, '"captions"'),
        ({"objects": [CHAIR | {"occluded": True}]}, "The keys are label, center"),
        ({"objects": [CHAIR | {"Label": "seat"}]}, "'label' twice"),
        ({"objects": [CHAIR | {"id": 1}] * 2}, "2 objects have the id 1"),
        ({"objects": [], "units": "mm"}, '"scale"'),
        ({"objects": [], "up": "y", "axes": np.eye(3).tolist()}, "disagree"),
        ({"a": {"objects": []}, "b": {"objects": []}}, "describes 2 scans"),
        ({"objects": [], "format_version": 2}, "newer"),
        ({"objects": [], "scale": 0}, "scale"),
        ({"objects": [], "up": "w"}, "up must be one of"),
        ({"objects": [], "up": [0, 0, 0]}, "no direction"),
        ({"objects": [], "axes": (-np.eye(3)).tolist()}, "right-handed"),
        ({"objects": [CHAIR, 7]}, "object 1: expected keys"),
        ({"objects": [CHAIR | {"label": "\x1b[2Jchair"}]}, "control character"),
        ({"objects": [CHAIR | {"center": [1, 2]}]}, "center must be 3 numbers"),
        ({"objects": [CHAIR | {"size": [1, None, 1]}]}, "size must be 3 numbers"),
        ({"objects": [CHAIR | {"size": [1, -1, 1]}]}, "negative"),
        ({"objects": [CHAIR | {"yaw": 45}]}, "radians"),
        ({"objects": [CHAIR | {"captions": [["a", "chair"]]}]}, "one text"),
        ({"objects": [CHAIR] * 10_001}, "limit"),
    ],
)
def test_bad_files(read, content, cause):
    with pytest.raises(InputError, match=rf"room\.json.*{cause}"):
        read(content)
