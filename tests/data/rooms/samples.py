"""Rooms and folders for the tests of the generator."""

from dataclasses import replace
from random import Random

from densecap3d.data.rooms.arrange import random_room
from densecap3d.data.rooms.captions import write_captions

ROOMS = [random_room(f"scene{k:04d}_00", Random(k)) for k in range(80)]
CAPTIONS = [
    (room, item, caption)
    for k, room in enumerate(ROOMS)
    for item in room.items
    for caption in write_captions(room, item, Random(100 * k + item.object_id))
]


def turned(room):
    items = [
        replace(
            item,
            center=(-item.center[1], item.center[0], item.center[2]),
            size=(item.size[1], item.size[0], item.size[2]),
        )
        for item in room.items
    ]
    return replace(room, center=(-room.center[1], room.center[0]), size=room.size[::-1], items=tuple(items))


def mirrored(room):
    items = [replace(item, center=(-item.center[0], *item.center[1:])) for item in room.items]
    return replace(room, center=(-room.center[0], room.center[1]), items=tuple(items))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".synth.lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
