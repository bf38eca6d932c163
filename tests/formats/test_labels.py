import json

import numpy as np
import pytest

from densecap3d.formats.labels import read_labels
from densecap3d.structures.errors import InputError

CHAIR = {"label": "chair", "center": [1, 2, 3], "size": [4, 2, 1]}


@pytest.fixture
def read(tmp_path):
    def read(content, *names):
        (tmp_path / "room.json").write_text(json.dumps(content), encoding="utf-8-sig")
        return read_labels(tmp_path / "room.json", *names)

    return read


def test_objects_as_people_write_them(read):
    objects = [
        CHAIR | {"caption": None, "score": 0.5},
        CHAIR | {"caption": "One.", "captions": ["Two.", " "]},
        {"Label": " office  chair", "center": ["1", "2", "3"], "size": [4, 2, 1], "Captions": "Three."},
    ]
    labels = read({"renamed": {"objects": objects}}, "room")
    assert labels.labels == ["chair", "chair", "office chair"]
    assert labels.captions == [[], ["One.", "Two."], ["Three."]] and labels.center.tolist() == [[1, 2, 3]] * 3
    assert read({"objects": []}).model_frame()[1].shape == (0, 3)


def test_up_comes_from_the_file_and_else_from_the_scan(read):
    y = np.array([0, 1, 0])
    for labels, default in [(read({"objects": [CHAIR], "up": "y"}), -y), (read({"objects": [CHAIR]}), y)]:
        axes, size = labels.model_frame(default)
        assert axes.tolist() == [[1, 0, 0], [0, 0, -1], [0, 1, 0]] and size.tolist() == [[4, 1, 2]]


def test_one_turned_box_does_not_turn_the_room(read):
    axes, size = read({"objects": [CHAIR | {"yaw": np.pi / 4}, CHAIR]}).model_frame()
    np.testing.assert_allclose(axes, np.eye(3))
    np.testing.assert_allclose(size, [[6 / 2**0.5, 6 / 2**0.5, 1], [4, 2, 1]])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([CHAIR], "expected"),
        ({"a": {"objects": []}, "b": {"objects": []}}, "describes 2 scans"),
        ({"objects": [], "format_version": 2}, "newer"),
        ({"objects": [], "scale": 0}, "scale"),
        ({"objects": [], "up": "w"}, "up must be 3 numbers"),
        ({"objects": [], "up": [0, 0, 0]}, "no direction"),
        ({"objects": [], "axes": (-np.eye(3)).tolist()}, "right-handed"),
        ({"objects": [CHAIR, 7]}, "object 1: expected a label"),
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
