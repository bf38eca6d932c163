"""The stored truth of generated rooms, and checking captions against it."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from densecap3d.data.rooms.captions import Claims, parse
from densecap3d.data.rooms.relations import RELATIONS
from densecap3d.data.rooms.room import Item, Room
from densecap3d.structures.errors import InputError

TRUTH = "truth.json"
VERSION = 1
KINDS = ("class", "color", "near", "far", "side", "place")


def dump_truth(rooms: Iterable[Room]) -> str:
    """The text of a `TRUTH` file."""
    stored = {
        room.scene_id: {
            "center": room.center,
            "size": room.size,
            "items": [vars(item) for item in room.items],
        }
        for room in rooms
    }
    return json.dumps({"version": VERSION, "rooms": stored})


def read_truth(folder: Path) -> dict[str, Room]:
    """The rooms that `write_rooms` put in the folder, by scene id."""
    path = folder / TRUTH
    if not path.is_file():
        raise InputError(f"{path} is missing: {folder} is not the output of a finished `densecap3d synth`.")
    try:
        stored = json.loads(path.read_text(encoding="utf-8-sig"))
        if stored["version"] != VERSION:
            raise ValueError(f"version {stored['version']}, not {VERSION}")
        return {
            scene_id: Room(
                scene_id, **_tupled(room | {"items": [Item(**_tupled(one)) for one in room["items"]]})
            )
            for scene_id, room in stored["rooms"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} cannot be read ({error!r}). Run `densecap3d synth` again.") from error


def _tupled(fields: dict) -> dict:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}


def check(caption: str, room: Room, object_id: int) -> dict[str, bool]:
    """For each of the `KINDS` that the caption states, whether all it says of that kind is true.

    A relation to something that the room lacks is false, and so is "the farthest" of only one.
    """
    for item in room.items:
        if item.object_id == object_id:
            return {kind: bool(verdict) for kind, verdict in _verdicts(parse(caption), room, item).items()}
    raise InputError(f"{room.scene_id} has no object {object_id}.")


def chance(caption: str, room: Room) -> dict[str, float]:
    """For the same kinds as `check`, how often the caption is true of an object drawn at random.

    The draw is among all objects that it makes sense for, so "the farther of two chairs" has chance 0.5.
    """
    claims = parse(caption)
    verdicts = [_verdicts(claims, room, item) for item in room.items]
    return {
        kind: fmean([one[kind] or 0 for one in verdicts if one[kind] is not None] or [0])
        for kind in verdicts[0]
    }


def _verdicts(claims: Claims, room: Room, item: Item) -> dict[str, bool | None]:
    """Per kind stated: true, false, or None if it makes no sense for this item."""
    found: dict[str, list[bool | None]] = {kind: [] for kind in KINDS}
    found["class"] += [name == item.name for name in claims.names]
    found["color"] += [color == item.color for color in claims.colors]
    for statement in claims.statements:
        slack = statement.slack(room, item)
        found[RELATIONS[statement.relation].kind].append(None if math.isnan(slack) else slack > 0)
    return {kind: None if None in each else all(each) for kind, each in found.items() if each}
