"""The spatial relations that captions state: their wording and their meaning, in one table."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from densecap3d.data.rooms.room import Item, Room

NEAR = 0.8  # metres between two boxes, at most
FAR = 2.0  # at least
AT_WALL = 0.45  # from a box to a wall, at most


@dataclass(frozen=True)
class Relation:
    """One thing that can be said about where an item stands.

    Args:
        kind: The heading that it is scored under.
        phrases: Its wordings, commonest first. `{}` stands for the anchor: the nearest other item of a name.
        slack: Of a room, an item and an anchor's name: by how many metres it is true. NaN if it has no sense.
        margin: The slack that it needs to be written.
        weight: How often it is written, against the others that are true of the item.
    """

    kind: str
    phrases: tuple[str, ...]
    slack: Callable[[Room, Item, str], float]
    margin: float
    weight: float

    @property
    def anchored(self) -> bool:
        """Whether it names a second item."""
        return "{}" in self.phrases[0]


def gap(room: Room, item: Item, anchor: str) -> float:
    """The distance from the item to the anchor; NaN if the room has none."""
    found = room.nearest[item.object_id].get(anchor)
    return found[0] if found else math.nan


def _lead(room: Room, item: Item, anchor: str, sign: int) -> float:
    """How much farther (sign 1) or closer (-1) to the anchor the item is than all others of its name."""
    rivals = [sign * gap(room, other, anchor) for other in room.named[item.name] if other is not item]
    return sign * gap(room, item, anchor) - max(rivals, default=math.nan)


def _leftward(room: Room, item: Item, anchor: str) -> float:
    """How far the item's centre is left of the line of sight from the room's centre to the anchor's."""
    if not (found := room.nearest[item.object_id].get(anchor)):
        return math.nan
    sight_x, sight_y = (found[1].center[k] - room.center[k] for k in (0, 1))
    x, y = (item.center[k] - room.center[k] for k in (0, 1))
    return (sight_x * y - sight_y * x) / (math.hypot(sight_x, sight_y) or math.nan)


RELATIONS = {
    "next": Relation(
        "near", ("next to the {}", "beside the {}"), lambda *args: NEAR - gap(*args), margin=0.2, weight=3
    ),
    "closest": Relation(
        "near",
        ("closest to the {}", "nearest to the {}"),
        partial(_lead, sign=-1),
        margin=0.6,
        weight=2,
    ),
    "far": Relation(
        "far",
        ("far from the {}", "far away from the {}"),
        lambda *args: gap(*args) - FAR,
        margin=0.5,
        weight=1,
    ),
    "farthest": Relation(
        "far",
        ("farthest from the {}", "furthest from the {}"),
        partial(_lead, sign=1),
        margin=0.6,
        weight=4,
    ),
    "left": Relation(
        "side", ("to the left of the {}", "on the left of the {}"), _leftward, margin=0.5, weight=3
    ),
    "right": Relation(
        "side",
        ("to the right of the {}", "on the right of the {}"),
        lambda *args: -_leftward(*args),
        margin=0.5,
        weight=3,
    ),
    "corner": Relation(
        "place",
        ("in the corner", "in a corner of the room"),
        lambda room, item, _: AT_WALL - max(room.wall_gaps(item)),
        margin=0.2,
        weight=2,
    ),
    "wall": Relation(
        "place",
        ("against the wall", "along the wall"),
        lambda room, item, _: AT_WALL - min(room.wall_gaps(item)),
        margin=0.2,
        weight=1,
    ),
    "middle": Relation(
        "place",
        ("in the middle of the room", "away from the walls"),
        lambda room, item, _: min(room.wall_gaps(item)) - AT_WALL,
        margin=0.2,
        weight=2,
    ),
}


class Statement(NamedTuple):
    """A key of `RELATIONS`, with the anchor's name if it takes one."""

    relation: str
    anchor: str = ""

    def slack(self, room: Room, item: Item) -> float:
        """Positive if it is true of the item, NaN if it makes no sense there."""
        return RELATIONS[self.relation].slack(room, item, self.anchor)
