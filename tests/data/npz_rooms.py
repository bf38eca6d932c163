from pathlib import Path

import numpy as np

from densecap3d.data.source import Source
from densecap3d.structures.scan import Objects, Scan


class NpzRooms(Source):
    """One file a room: ROOT/train/NAME.npz and ROOT/val/NAME.npz."""

    def __init__(self, root: Path, classes: list[str]):
        self.root, self.classes = root, classes

    def scene_ids(self, split):
        return [f"{split}/{path.stem}" for path in (self.root / split).glob("*.npz")]

    def files(self, scene_id):
        return [self.root / f"{scene_id}.npz"]

    def read(self, scene_id):
        with np.load(self.files(scene_id)[0]) as room:
            objects = Objects(room["center"], room["size"], room["label"], np.arange(len(room["label"])))
            return Scan(scene_id, room["xyz"], room["rgb"], objects=objects)

    def captions(self, split):
        for scene_id in self.scene_ids(split):
            with np.load(self.files(scene_id)[0]) as room:
                yield from ((scene_id, k, text) for k, text in enumerate(room["caption"]))
