from itertools import combinations

from tests.data.rooms.samples import ROOMS

from densecap3d.data.rooms.arrange import STOCK


def test_items_stand_apart_on_the_floor_within_the_walls():
    for room in ROOMS:
        assert 5 <= len(room.items) <= 10
        assert [item.object_id for item in room.items] == list(range(len(room.items)))
        assert len(room.named["door"]) == 1
        assert min(a.gap(b) for a, b in combinations(room.items, 2)) >= 0.3
        for item in room.items:
            assert min(room.wall_gaps(item)) > 0.05
            assert min(item.size) > 0.2
            assert item.center[2] == item.size[2] / 2


def test_every_class_comes_in_every_facing():
    assert len({(item.name, item.facing) for room in ROOMS for item in room.items}) == 4 * len(STOCK)


def test_most_rooms_hold_look_alikes():
    alike = [len({(item.name, item.color) for item in room.items}) < len(room.items) for room in ROOMS]
    assert sum(alike) > 0.7 * len(ROOMS)
