"""Batches from the cache.

Loader workers hold a few flat arrays and no Python object per scan or caption. Touching such objects would
copy their pages into every forked worker, and memory would grow for as long as the run lasts.
"""

from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from densecap3d import ops
from densecap3d.data.box_scans import BoxObjects
from densecap3d.data.catalog import Catalog
from densecap3d.data.features import color_channels, normal_column, point_features, sample_rows
from densecap3d.data.multiview import read_multiview
from densecap3d.data.sampling import CaptionChoice, Draw, generator
from densecap3d.data.shards import read_shard
from densecap3d.data.transforms import Augmentation, Motion, random_crop
from densecap3d.formats.arrays import box_slots, objects_from_boxes
from densecap3d.structures.batch import Batch
from densecap3d.structures.inputs import Inputs
from densecap3d.structures.scan import Objects, References, Scan
from densecap3d.text.vocabulary import PAD, Tokenizer

NO_OBJECTS = objects_from_boxes(np.empty((0, 8)))
BOX_FIELDS = ("center", "size", "label", "box_mask", "rest_center", "rest_size")
DETAILS = ("box_color", "box_features")
"""The fields that only some data has, and of that only the scans with boxes."""
BUCKET = 32
"""With fixed shapes, a batch's box slots and captions are a multiple of this."""


class Scans:
    """The cached scans by name."""

    def __init__(self, catalog: Catalog) -> None:
        self.folder, self.multiview = catalog.shard_folder, catalog.multiview
        self.boxes = catalog.boxes
        self.names = np.array(sorted(catalog.shards), str)
        self.shards = np.array([catalog.shards[name] for name in self.names], str)

    def path(self, scene_id: str) -> Path:
        """The scan's shard."""
        row = self.names.searchsorted(scene_id)
        if row == len(self.names) or self.names[row] != scene_id:
            raise KeyError(f"{scene_id} is in none of the opened splits")
        return self.folder / self.shards[row]

    def objects(self, scene_id: str) -> Objects:
        """The scan's true boxes. A test scan has none."""
        scan = self.boxes.get(scene_id) or read_shard(self.path(scene_id)).scan
        return scan.objects or NO_OBJECTS

    def __getitem__(self, scene_id: str) -> Scan:
        if scene_id in self.boxes:
            return self.boxes[scene_id]
        shard = read_shard(self.path(scene_id))
        if self.multiview is None:
            return shard.scan
        return replace(shard.scan, multiview=read_multiview(self.multiview, shard))


class Captions:
    """Encoded captions, sorted by scene and object. ScanRefer's tokens of spaces alone are not words."""

    def __init__(self, references: References, tokenizer: Tokenizer) -> None:
        rows = [(key, tokens) for key in sorted(references) for tokens in references[key]]
        encoded = [tokenizer.encode(filter(str.strip, tokens)) for _, tokens in rows]
        self.scene_id = np.array([key[0] for key, _ in rows], str)
        self.object_id = np.array([key[1] for key, _ in rows], np.int64)
        self.starts = np.cumsum([0, *map(len, encoded)])
        self.words = np.fromiter(chain.from_iterable(encoded), np.int64)

    def choose(
        self, scene_id: str, objects: np.ndarray, choice: CaptionChoice, rng: np.random.Generator
    ) -> np.ndarray:
        """Rows of captions that describe some of a scene's objects, given by id."""
        rows = np.arange(self.scene_id.searchsorted(scene_id), self.scene_id.searchsorted(scene_id, "right"))
        rows = rows[np.isin(self.object_id[rows], objects)]
        if choice == "all":
            return rows
        if choice == "per_object":
            _, first, counts = np.unique(self.object_id[rows], return_index=True, return_counts=True)
            return rows[first + rng.integers(counts)]
        return np.sort(rng.permutation(rows)[:choice])

    def padded(self, rows: np.ndarray, length: int | None) -> np.ndarray:
        """Word ids (C, T), where T is `length` or else the longest caption's, and at least 1."""
        starts, ends = self.starts[rows, None], self.starts[rows + 1, None]
        positions = starts + np.arange(length or (ends - starts).max(initial=1))
        words = np.full(positions.shape, PAD)
        words[positions < ends] = self.words[positions[positions < ends]]
        return words


class BatchDataset(Dataset):
    """Maps a list of draws to their batch. With a caption `length`, that is padded to one of a few shapes."""

    def __init__(self, scans: Scans, inputs: Inputs, captions: Captions, length: int | None = None) -> None:
        self.scans, self.inputs, self.captions, self.length = scans, inputs, captions, length

    def __getitem__(self, draws: list[Draw]) -> Batch:
        samples = [self._sample(draw) for draw in draws]
        points, point_box, turn = (
            default_collate([sample[name] for sample in samples]) for name in ("points", "point_box", "turn")
        )
        rows, caption_box = (
            np.concatenate([sample[name] for sample in samples]) for name in ("captions", "caption_box")
        )
        caption_scene = np.repeat(np.arange(len(samples)), [len(sample["captions"]) for sample in samples])
        keys = zip(self.captions.scene_id[rows].tolist(), self.captions.object_id[rows].tolist(), strict=True)
        words, count = self.captions.padded(rows, self.length), len(rows)
        slots, boxes = count, max(1, *(len(sample["label"]) for sample in samples))
        if self.length:
            slots, boxes = _bucket(count) * bool(draws[0].captions), _bucket(boxes)
        grouping = self.inputs.grouping
        box_fields = [*BOX_FIELDS, *(name for name in DETAILS if any(name in sample for sample in samples))]
        return Batch(
            scene_ids=[draw.scene_id for draw in draws],
            draws=[draw.number for draw in draws],
            points=points,
            groups=ops.group(points[..., :3], grouping) if grouping else None,
            point_box=point_box,
            turn=turn,
            caption_words=_repeat(words, slots),
            caption_scene=_repeat(caption_scene, slots),
            caption_box=_repeat(caption_box, slots),
            caption_mask=torch.arange(slots) < count,
            caption_keys=list(keys),
            given=None,
            **{name: _pad([sample.get(name) for sample in samples], boxes) for name in box_fields},
        )

    def _sample(self, draw: Draw) -> dict[str, np.ndarray]:
        """One scene's part of each field of a batch, and the rows of its captions."""
        scan, count, features = self.scans[draw.scene_id], self.inputs.points, self.inputs.features
        objects = scan.objects or NO_OBJECTS
        rng = generator("sample", draw.seed, draw.scene_id, draw.number)
        if self.scans.boxes:
            rows, present = np.empty(0, np.int64), np.ones(len(objects), bool)
        elif draw.augmentation.crop:
            inside, present = random_crop(scan.xyz, objects.center, count, rng)
            rows = inside.take(sample_rows(len(inside), count, rng))
        else:
            rows, present = sample_rows(len(scan.xyz), count, rng), np.ones(len(objects), bool)
        if len(rows):
            points = point_features(scan, features, rows)
        else:
            points = np.empty((0, features.channels), np.float32)
        motion = Motion.draw(draw.augmentation, rng)
        if draw.augmentation != Augmentation():
            motion.move_points(points, normal_column(features))
        center, size = motion.move_boxes(objects.center, objects.size)
        captions = np.empty(0, np.int64)
        if draw.captions:
            captions = self.captions.choose(draw.scene_id, objects.object_id[present], draw.captions, rng)
        owners = np.full(len(rows), -1) if scan.point_object_id is None else scan.point_object_id.take(rows)
        return {
            "points": points,
            "point_box": box_slots(objects, owners),
            "turn": motion.turn.astype(np.float32),
            "center": center.astype(np.float32),
            "size": size.astype(np.float32),
            "label": objects.label,
            "box_mask": present,
            "rest_center": objects.center,
            "rest_size": objects.size,
            "captions": captions,
            "caption_box": box_slots(objects, self.captions.object_id[captions]),
        } | _box_details(objects)


def _box_details(objects: Objects) -> dict[str, np.ndarray]:
    """The colours and feature vectors of boxes that came with them."""
    details = {}
    if isinstance(objects, BoxObjects) and objects.color is not None:
        details["box_color"] = color_channels(objects.color)
    if isinstance(objects, BoxObjects) and objects.features is not None:
        details["box_features"] = objects.features
    return details


def _bucket(count: int) -> int:
    return max(-(-count // BUCKET), 1) * BUCKET


def _repeat(rows: np.ndarray, slots: int) -> Tensor:
    """Pad captions with copies of the real ones, which leaves batch norm's statistics about as they are."""
    return torch.from_numpy(np.resize(rows, (slots, *rows.shape[1:])))


def _pad(arrays: list[np.ndarray | None], slots: int) -> Tensor:
    """Stack arrays of K_i rows into (B, slots, ...) with zeros. None stands for no rows."""
    like = next(array for array in arrays if array is not None)
    padded = np.zeros((len(arrays), slots, *like.shape[1:]), like.dtype)
    for row, array in zip(padded, arrays, strict=True):
        if array is not None:
            row[: len(array)] = array
    return torch.from_numpy(padded)
