"""Writing true captions, and reading back what a caption states."""

import re
from collections.abc import Iterable
from random import Random
from typing import NamedTuple

from densecap3d.data.rooms.relations import RELATIONS, Statement, gap
from densecap3d.data.rooms.room import COLOR_WORDS, NAMES, Item, Room

CAPTIONS_PER_ITEM = 5
FRAMES = {  # with how often each is used
    "this is a {color} {name} . it is {where} .": 5,
    "the {color} {name} is {where} .": 3,
    "there is a {color} {name} {where} .": 1,
    "a {color} {name} stands {where} .": 1,
}
PHRASE_WEIGHTS = (3, 1)


def write_captions(room: Room, item: Item, rng: Random) -> list[str]:
    """Captions of the item, with their tokens set apart by spaces."""
    facts = _facts(room, item)
    weights = [RELATIONS[fact.relation].weight for fact in facts]
    frames = rng.choices(list(FRAMES), list(FRAMES.values()), k=CAPTIONS_PER_ITEM)
    captions = []
    for frame, fact in zip(frames, rng.choices(facts, weights, k=len(frames)), strict=True):
        (phrase,) = rng.choices(RELATIONS[fact.relation].phrases, PHRASE_WEIGHTS)
        captions.append(frame.format(color=item.color, name=item.name, where=phrase.format(fact.anchor)))
    return captions


def _facts(room: Room, item: Item) -> list[Statement]:
    """What is clearly true of the item, once per relation; if it can, only what is false of look-alikes."""
    twins = [other for other in room.named[item.name] if other is not item and other.color == item.color]
    anchors = [name for name in room.named if name != item.name]
    anchors.sort(key=lambda name: gap(room, item, name))
    clear, telling = {}, {}
    for key, relation in RELATIONS.items():
        # The last to pass is kept: the farthest anchor for a far relation, else the nearest.
        for anchor in (anchors if relation.kind == "far" else anchors[::-1]) if relation.anchored else [""]:
            fact = Statement(key, anchor)
            if _is_natural(fact, room, item) and fact.slack(room, item) > relation.margin:
                clear[key] = fact
                if not any(fact.slack(room, twin) > 0 for twin in twins):
                    telling[key] = fact
    vague = max(Statement("wall"), Statement("middle"), key=lambda fact: fact.slack(room, item))
    return list((telling or clear).values()) or [vague]


def _is_natural(fact: Statement, room: Room, item: Item) -> bool:
    """Whether someone would put it that way, given that it is true."""
    if fact.relation == "wall":
        return Statement("corner").slack(room, item) < 0
    if not fact.anchor or fact.relation == "next":
        return True
    anchor, *namesakes = room.named[fact.anchor]
    if namesakes:
        return False
    if RELATIONS[fact.relation].kind != "side":
        return True
    # Left and right need a clear line of sight, and both items in view together.
    sight, toward = (complex(*one.center[:2]) - complex(*room.center) for one in (anchor, item))
    return abs(sight) > 1 and (toward / sight).real > 0.2 and item.gap(anchor) < 1.2


class Claims(NamedTuple):
    """What a caption says of its object."""

    names: list[str]
    colors: list[str]
    statements: list[Statement]


def _any_of(words: Iterable[str]) -> str:
    return "|".join(sorted(words, key=len, reverse=True))


_NAME, _COLOR = (re.compile(rf"\b(?:{_any_of(words)})\b") for words in (NAMES, COLOR_WORDS))
_ANCHOR = rf"(?:(?:{_any_of(COLOR_WORDS)}) )?({_any_of(NAMES)}|\w+)"
_PHRASES = [
    (key, re.compile(rf"\b{phrase.format(_ANCHOR)}\b"))
    for key, relation in RELATIONS.items()
    for phrase in relation.phrases
]


def parse(caption: str) -> Claims:
    """Find the known phrases of a caption. Names and colours outside them describe its object."""
    rest = " ".join(caption.lower().split())
    statements = []
    for key, pattern in _PHRASES:
        statements += [Statement(key, *match.groups()) for match in pattern.finditer(rest)]
        rest = pattern.sub(",", rest)
    return Claims(_NAME.findall(rest), _COLOR.findall(rest), statements)
