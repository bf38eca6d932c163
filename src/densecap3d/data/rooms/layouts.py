"""Rooms furnished from the true boxes of real scans."""

import re
from pathlib import Path
from random import Random

import numpy as np

from densecap3d.data.rooms.colors import Palette, color_word
from densecap3d.data.rooms.room import COLORS, NAMES, Item, Room
from densecap3d.formats.archives import read_archive
from densecap3d.formats.arrays import BOXES, objects_from_boxes, read_boxes
from densecap3d.formats.layout import find_split_lists, read_split_list
from densecap3d.formats.limits import check_count
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Objects

MAX_BOXES = 1000  # in one scan
MAX_REACH = 200  # metres from the origin
WALL_GAP = 0.05
LENGTHWISE = ("bed", "toilet")  # deeper than wide
SPLITS = ("train", "val")


def read_layouts(path: Path) -> dict[str, Objects]:
    """The boxes of each scan that has any, from an `.npz` file or a folder of `_aligned_bbox.npy` files."""
    if path.is_dir():
        found = {file.name.removesuffix(BOXES): read_boxes(file) for file in path.glob(f"[!.]*{BOXES}")}
    else:
        found = read_archive(path, objects_from_boxes)
    layouts = {scan: found[scan] for scan in sorted(found) if len(found[scan])}
    if not layouts:
        raise InputError(f"{path}: holds no boxes. Expected an .npz file or a folder of <scan>{BOXES} files")
    for scan, objects in layouts.items():
        if not re.fullmatch(r"\w[\w-]*", scan):
            raise InputError(f"{path}: a scan id has only letters, digits, _ and -, unlike {scan!r}")
        check_count(f"{path}, {scan}", len(objects), MAX_BOXES, "boxes")
        if not (np.abs(objects.center) + objects.size / 2 <= MAX_REACH).all():
            raise InputError(f"{path}, {scan}: boxes must be in metres, within {MAX_REACH} of the origin")
    return layouts


def split_layouts(path: Path, scans: list[str], count: int | None) -> dict[str, str]:
    """The split of each scan, or of the first `count`, taken from both splits in proportion."""
    train, val = map(find_split_lists([path if path.is_dir() else path.parent]).get, SPLITS)
    if train and val:
        listed = [set(read_split_list(file)) for file in (train, val)]
        if both := listed[0] & listed[1]:
            raise InputError(f"{train} and {val} both list {min(both)}")
    elif train or val:
        raise InputError(f"{train or val}: the list of the other split is missing")
    else:  # Rescans of one place stay on the same side.
        places = {scan: re.sub(r"^(scene\d+)_\d+$", r"\1", scan) for scan in scans}
        held_out = set(sorted(set(places.values()))[1::8])
        listed = [{scan for scan in scans if (places[scan] in held_out) == side} for side in (False, True)]

    ranked = []
    for split, members in zip(SPLITS, listed, strict=True):
        if not (present := [scan for scan in scans if scan in members]):
            raise InputError(f"{path}: none of its {len(scans):,} scans falls in the {split} split")
        ranked += [(rank / len(present), scan, split) for rank, scan in enumerate(present)]
    if count and count > len(ranked):
        raise InputError(f"{path}: has {len(ranked):,} layouts, not the {count:,} asked for")
    return dict(sorted((scan, split) for _, scan, split in sorted(ranked)[:count]))


def furnish(scene_id: str, objects: Objects, rng: Random, palette: Palette | None = None) -> Room:
    """Give each box a shape of its class and its real or a random colour, and put walls around them all."""
    centers, sizes = objects.center.astype(float), objects.size.astype(float)
    low, high = (centers - sizes / 2).min(axis=0)[:2], (centers + sizes / 2).max(axis=0)[:2]
    middle = (low + high) / 2
    items = []
    for object_id, label, center, size in zip(objects.object_id, objects.label, centers, sizes, strict=True):
        name = list(NAMES)[label]
        # It looks across its short side, or along its long one, and into the room.
        if (size[0] >= size[1]) != (name in LENGTHWISE):
            facing = 0 if center[1] < middle[1] else 2
        else:
            facing = 3 if center[0] < middle[0] else 1
        color = color_word(palette.objects[int(object_id)]) if palette else rng.choice(list(COLORS))
        items.append(Item(int(object_id), name, color, tuple(center.tolist()), tuple(size.tolist()), facing))
    return Room(scene_id, tuple(middle.tolist()), tuple((high - low + 2 * WALL_GAP).tolist()), tuple(items))
