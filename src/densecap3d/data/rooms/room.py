"""What is true of a generated room. Lengths are metres in the aligned frame, and z is up."""

import math
from dataclasses import dataclass
from functools import cached_property

from densecap3d.structures.classes import NYU40_IDS

COLORS = {
    "red": (215, 35, 35),
    "yellow": (235, 215, 45),
    "green": (40, 165, 65),
    "blue": (40, 85, 220),
    "purple": (165, 55, 190),
    "brown": (120, 72, 30),
    "white": (240, 240, 240),
    "black": (25, 25, 25),
}

COLOR_WORDS = (*COLORS, "gray")
"""What captions call a colour. Only real colours are gray."""

NAMES = NYU40_IDS | {"object": 40}
"""What captions call each of the `CLASSES`, in the same order, and its NYU40 id."""


@dataclass(frozen=True)
class Item:
    """One piece of furniture, which fills its axis-aligned box."""

    object_id: int
    name: str  # a key of NAMES
    color: str  # one of COLOR_WORDS
    center: tuple[float, ...]  # (3,)
    size: tuple[float, ...]  # (3,)
    facing: int  # its front looks along +y, turned anticlockwise by this many quarter turns

    def gap(self, other: "Item") -> float:
        """The shortest distance between the two boxes, seen from above."""
        x = abs(self.center[0] - other.center[0]) - (self.size[0] + other.size[0]) / 2
        y = abs(self.center[1] - other.center[1]) - (self.size[1] + other.size[1]) / 2
        return math.hypot(max(x, 0), max(y, 0))


@dataclass(frozen=True)
class Room:
    """Four walls around a floor at z = 0, and the furniture between them."""

    scene_id: str
    center: tuple[float, ...]  # (2,)
    size: tuple[float, ...]  # (2,)
    items: tuple[Item, ...]

    def wall_gaps(self, item: Item) -> list[float]:
        """The distance from the item to the nearest wall, along x and along y."""
        return [(self.size[k] - item.size[k]) / 2 - abs(item.center[k] - self.center[k]) for k in (0, 1)]

    @cached_property
    def named(self) -> dict[str, list[Item]]:
        """The items of each name."""
        groups: dict[str, list[Item]] = {}
        for item in self.items:
            groups.setdefault(item.name, []).append(item)
        return groups

    @cached_property
    def nearest(self) -> dict[int, dict[str, tuple[float, Item]]]:
        """For each object id and name, the nearest other item of that name and the gap to it."""
        nearest = {}
        for item in self.items:
            others = [(item.gap(other), other) for other in self.items if other is not item]
            others.sort(key=lambda pair: -pair[0])
            nearest[item.object_id] = {other.name: (gap, other) for gap, other in others}
        return nearest
