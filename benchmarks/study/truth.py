"""Whether captions of real rooms are true, judged by ScanNet's object names and by what people wrote."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean

import torch

from densecap3d.data.rooms.layouts import read_layouts
from densecap3d.models.surroundings import gaps
from densecap3d.structures.scan import ObjectKey, References

NEAR = 1.0  # metres between two boxes
COMMON = 20  # objects that a noun must name to be looked for in every caption
SYNONYMS = {"sofa": "couch", "fridge": "refrigerator", "television": "tv", "shelve": "shelf", "grey": "gray"}
NO_OBJECTS = {"wall", "floor", "ceiling", "object", "light", "seat"}  # or mostly not meant as one
COLORS = "beige black blue brown gray green orange pink purple red silver tan white yellow"


def stem(word: str) -> str:
    """One form for a word's singular, plural and synonyms."""
    word = word.removesuffix("s")
    return SYNONYMS.get(word, word)


def first_color(words: Iterable[str]) -> str | None:
    return next((word for word in map(stem, words) if word in COLORS.split()), None)


class Truth:
    """Checks three things that a caption says.

    `named`: the first object that it names is its own, by the last word of the name.
    `near`: each other object that it names is within `NEAR` of its own.
    `color`: its first colour is the first in one of the object's references, if any of them has a colour.
    """

    def __init__(self, layouts: Path, names: Path, references: References) -> None:
        self.layouts, self.references = read_layouts(layouts), references
        listed = json.loads(names.read_text(encoding="utf-8"))
        self.names = {scan: [stem(name.rpartition(" ")[2]) for name in own] for scan, own in listed.items()}
        counts = Counter(name for own in self.names.values() for name in own)
        self.nouns = {name for name, count in counts.items() if count >= COMMON} - NO_OBJECTS

    def check(self, key: ObjectKey, words: Sequence[str]) -> dict[str, list[bool]]:
        """The verdict on each statement of one caption."""
        objects, names = self.layouts[key[0]], self.names[key[0]]
        ids = objects.object_id.tolist()
        names, row = [names[one % len(names)] for one in ids], ids.index(key[1])  # see `read_palettes`
        center, size = torch.tensor(objects.center), torch.tensor(objects.size)
        close = (gaps(center, size, center[row], size[row]) <= NEAR).nonzero()[:, 0].tolist()
        neighbors = {names[other] for other in close if other != row}

        # Nouns in a row are one name, as in "paper towel dispenser".
        runs = groupby(map(stem, words), (self.nouns | {names[row]}).__contains__)
        subject, *others = [[*run][-1] for is_noun, run in runs if is_noun] or [None]
        color, right = first_color(words), set(map(first_color, self.references[key])) - {None}
        return {
            "named": [subject == names[row]],
            "near": [name in neighbors for name in dict.fromkeys(others) if name != subject],
            "color": [color in right] if color and right else [],
        }

    def judge(self, captions: Mapping[ObjectKey, str]) -> dict[str, dict[str, float]]:
        """For each kind of statement: how many were made, and the percentage that is true."""
        verdicts: dict[str, list[bool]] = {}
        for key, caption in captions.items():
            for kind, own in self.check(key, caption.split()).items():
                verdicts.setdefault(kind, []).extend(own)
        return {kind: {"count": len(own), "true": 100 * fmean(own)} for kind, own in verdicts.items() if own}
