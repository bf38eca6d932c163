"""Generate a whole data set: scans, captions, splits and the truth behind them."""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from densecap3d.data.rooms import files
from densecap3d.data.rooms.arrange import random_room
from densecap3d.data.rooms.captions import write_captions
from densecap3d.data.rooms.colors import read_palettes
from densecap3d.data.rooms.folder import replace_contents
from densecap3d.data.rooms.layouts import SPLITS, furnish, read_layouts, split_layouts
from densecap3d.data.rooms.mesh import build_mesh
from densecap3d.data.rooms.truth import TRUTH, dump_truth
from densecap3d.formats.scannet import LABEL_MAP
from densecap3d.structures.errors import InputError

SCENES, MAX_SCENES = 1000, 100_000
POINTS, MIN_POINTS, MAX_POINTS = 4000, 1000, 5_000_000


class Written(NamedTuple):
    """How much `write_rooms` wrote."""

    train: int
    val: int
    objects: int
    captions: int


def write_rooms(
    out: Path,
    scenes: int | None = None,
    seed: int = 0,
    *,
    points: int = POINTS,
    layouts: Path | None = None,
    colors: Path | None = None,
    progress: Callable[[Sequence[str]], Iterable[str]] = iter,
) -> Written:
    """Write `out/scannet`, `out/scanrefer`, `out/nr3d.csv` and `out/truth.json`.

    Args:
        out: A new or empty folder, or one that holds only what an earlier call wrote, which is replaced.
        scenes: How many rooms; by default `SCENES`, or every layout.
        seed: With its scene id, this decides everything about a room.
        points: About how many vertices a scan has.
        layouts: True boxes to furnish instead of random floor plans; see `read_layouts`.
        colors: The real colours of those boxes, instead of random ones; see `read_palettes`.
        progress: Wraps the loop over the scene ids.
    """
    if scenes is not None and not 2 <= scenes <= MAX_SCENES:
        raise InputError(f"scenes must be from 2 (one for each split) to {MAX_SCENES:,}, not {scenes}.")
    if not MIN_POINTS <= points <= MAX_POINTS:
        raise InputError(f"points must be from {MIN_POINTS:,} to {MAX_POINTS:,}, not {points}.")
    if colors and not layouts:
        raise InputError("colors are those of true boxes, so they need layouts.")
    if layouts:
        boxes = read_layouts(layouts)
        splits = split_layouts(layouts, list(boxes), scenes)
    else:
        splits = {f"scene{k:04d}_00": "val" if k % 8 == 1 else "train" for k in range(scenes or SCENES)}
    palettes = read_palettes(colors, {scene_id: boxes[scene_id] for scene_id in splits}) if colors else {}

    rooms, captions = [], []
    with replace_contents(out) as stage:
        for scene_id in progress(list(splits)):
            rng, palette = Random(f"{seed} {scene_id}"), palettes.get(scene_id)
            room = furnish(scene_id, boxes[scene_id], rng, palette) if layouts else random_room(scene_id, rng)
            rooms.append(room)
            for item in room.items:
                texts = write_captions(room, item, rng)
                captions += [files.Caption(room, item, ann_id, text) for ann_id, text in enumerate(texts)]
            mesh = build_mesh(room, points, np.random.default_rng(rng.getrandbits(64)), palette)
            for name, data in files.scan_files(room, mesh, rng.uniform(0, math.tau)).items():
                stage.write(f"scannet/scans/{scene_id}/{name}", [data])

        stage.write(f"scannet/{LABEL_MAP}", files.label_map(rooms))
        for split in SPLITS:
            lines = [f"{scene_id}\n" for scene_id in splits if splits[scene_id] == split]
            stage.write(f"scannet/scannetv2_{split}.txt", lines)
            stage.write(f"scanrefer/ScanRefer_filtered_{split}.txt", lines)
            chosen = (caption for caption in captions if splits[caption.room.scene_id] == split)
            stage.write(f"scanrefer/ScanRefer_filtered_{split}.json", files.scanrefer(chosen))
        stage.write("nr3d.csv", files.nr3d(captions))
        stage.write(TRUTH, [dump_truth(rooms)])
    val = list(splits.values()).count("val")
    return Written(len(rooms) - val, val, sum(len(room.items) for room in rooms), len(captions))
