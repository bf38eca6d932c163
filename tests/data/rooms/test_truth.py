import json
from collections import Counter
from random import Random

import pytest
from tests.data.rooms.samples import CAPTIONS, ROOMS, mirrored, turned

from densecap3d.data.rooms.captions import parse, write_captions
from densecap3d.data.rooms.relations import RELATIONS
from densecap3d.data.rooms.room import Item, Room
from densecap3d.data.rooms.truth import TRUTH, chance, check, dump_truth, read_truth
from densecap3d.structures.errors import InputError

# Seen from the centre, (10, 20), the door is straight ahead along +y.
ROOM = Room(
    "a",
    (10, 20),
    (6, 6),
    (
        Item(0, "door", "white", (10, 22.8, 1), (1, 0.2, 2), 2),
        Item(1, "chair", "red", (8.8, 22.6, 0.5), (0.6, 0.6, 1), 2),
        Item(2, "chair", "red", (12.6, 17.4, 0.5), (0.6, 0.6, 1), 0),
        Item(7, "shower curtain", "blue", (10.2, 20, 1), (1, 0.2, 2), 0),
    ),
)


@pytest.mark.parametrize(
    ("object_id", "caption", "expected"),
    [
        (1, "the red chair is next to the door .", {"class": True, "color": True, "near": True}),
        (2, "sos A  Blue table beside the door. eos", {"class": False, "color": False, "near": False}),
        (1, "next to the white door is a chair", {"class": True, "near": True}),
        (1, "a red blue chair table", {"class": False, "color": False}),
        (7, "a shower curtain in the middle of the room", {"class": True, "place": True}),
        (2, "far from the shower curtain", {"far": True}),
        (2, "far from the curtain", {"far": False}),
        (1, "far from the door", {"far": False}),
        (1, "to the left of the door", {"side": True}),
        (1, "to the right of the door", {"side": False}),
        (2, "on the right of the door", {"side": True}),
        (1, "closest to the door", {"near": True}),
        (2, "closest to the door", {"near": False}),
        (2, "farthest from the door , in the corner", {"far": True, "place": True}),
        (1, "farthest from the door , in the corner", {"far": False, "place": False}),
        (7, "farthest from the door", {"far": False}),
        (1, "against the wall", {"place": True}),
        (1, "against the wall and away from the walls", {"place": False}),
        (1, "next to the chair", {"near": False}),
        (1, "next to the unk", {"near": False}),
        (1, "to the left of the bed", {"side": False}),
        (1, "to the right of the bed", {"side": False}),
        (1, "", {}),
    ],
)
def test_check(object_id, caption, expected):
    assert check(caption, ROOM, object_id) == expected


def test_an_unknown_object_is_refused():
    with pytest.raises(InputError, match="no object 3"):
        check("a chair", ROOM, 3)


def test_chance_is_that_of_an_object_drawn_at_random():
    caption = "the red chair farthest from the door is to the left of the door in the corner next to the bed"
    expected = {"class": 0.5, "color": 0.5, "near": 0, "far": 0.5, "side": 1 / 3, "place": 0.25}
    assert chance(caption, ROOM) == pytest.approx(expected)


def test_every_caption_is_short_and_states_colour_class_and_one_true_relation():
    used = Counter()
    for room, item, caption in CAPTIONS:
        (statement,) = parse(caption).statements
        relation = RELATIONS[statement.relation]
        assert check(caption, room, item.object_id) == {"class": True, "color": True, relation.kind: True}
        assert statement.slack(room, item) > relation.margin
        assert len(caption.split()) < 18
        used[statement.relation] += 1
    assert min(used[key] for key in RELATIONS) > 0.03 * len(CAPTIONS)


def test_captions_tell_look_alikes_apart():
    for item, twin in (ROOM.items[1:3], ROOM.items[2:0:-1]):
        for seed in range(10):
            for caption in write_captions(ROOM, item, Random(seed)):
                assert not all(check(caption, ROOM, twin.object_id).values())


def test_quarter_turns_keep_every_statement_and_mirroring_flips_only_sides():
    views = {room: (turned(room), turned(turned(room)), mirrored(room)) for room in ROOMS}
    for room, item, caption in CAPTIONS[::2]:
        once, twice, mirror = (check(caption, view, item.object_id) for view in views[room])
        assert once == twice == check(caption, room, item.object_id)
        assert mirror == {kind: kind != "side" for kind in once}


def test_truth_reads_back(tmp_path):
    (tmp_path / TRUTH).write_text(dump_truth(ROOMS))
    assert read_truth(tmp_path) == {room.scene_id: room for room in ROOMS}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "finished"),
        ('{"version": 1, "ro', "truth.json"),
        ("[]", "truth.json"),
        (json.dumps({"version": 2}), "version 2"),
    ],
)
def test_bad_truth_is_refused(tmp_path, text, cause):
    if text:
        (tmp_path / TRUTH).write_text(text)
    with pytest.raises(InputError, match=cause):
        read_truth(tmp_path)
