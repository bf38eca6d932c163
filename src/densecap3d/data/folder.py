"""A plain folder: NAME.ply or any other scan, NAME.json, train.txt and val.txt."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from densecap3d import __version__
from densecap3d.data.cache import digest, stamp
from densecap3d.data.report import BROKEN, MISSING_FILES, Problems
from densecap3d.data.source import LABELLED, Caption, Recipe, Source, SourceSplit
from densecap3d.formats import arrays
from densecap3d.formats.clouds import READERS
from densecap3d.formats.labels import Labels, read_labels
from densecap3d.formats.layout import read_split_list
from densecap3d.formats.scans import read_scan
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import FLOOR_QUANTILE, Objects, Scan

log = logging.getLogger(__name__)

ROOM = (0.7, 50, 5)
"""The least and greatest width and the greatest height in metres of a scan that states no scale."""
TEXTURES = (".mtl", ".bin", ".png", ".jpg", ".jpeg", ".tga", ".bmp", ".tif", ".tiff", ".webp")


def is_plain_folder(root: Path, *, holds_scannet: bool) -> bool:
    """Whether a folder has split lists, or a scan with its JSON. One that could be ScanNet needs both."""
    if not root.is_dir():
        return False
    lists = any((root / f"{split}.txt").is_file() for split in LABELLED)
    pairs = any((root / f"{name}.json").is_file() for name in _find_scans(root))
    return (lists and pairs) if holds_scannet else (lists or pairs)


class PlainFolder(Source):
    """Scans with JSON labels. An object's id is its place in its file, from 0. Faults go to `problems`."""

    def __init__(self, root: Path, problems: Problems) -> None:
        self.root, self._scans = root, _find_scans(root)
        self._lists: dict[str, list[str]] = {}
        self._labels: dict[str, Labels] = {}
        for split in LABELLED:
            path = root / f"{split}.txt"
            if not path.exists():
                problems.add(MISSING_FILES, f"{path}, with one scan's name a line")
                continue
            with problems.catch(BROKEN):
                self._lists[split] = [self._name(line) for line in read_split_list(path)]
        listed = {name for names in self._lists.values() for name in names}
        for name in sorted(listed):
            if not self._json(name).exists():
                problems.add(MISSING_FILES, str(self._json(name)))
                continue
            with problems.catch(BROKEN):
                self._labels[name] = read_labels(self._json(name), name)
        self.classes = sorted({label for labels in self._labels.values() for label in labels.labels})
        spellings: dict[str, str] = {}
        for label in self.classes:
            if (other := spellings.setdefault(label.casefold(), label)) != label:
                file = next(self._json(name) for name, one in self._labels.items() if other in one.labels)
                problems.add(BROKEN, f"{file}: the label {other!r} is also spelt {label!r}; choose one")
        unlisted = [name for name in sorted(self._scans.keys() - listed) if self._json(name).exists()]
        if unlisted and not problems:
            log.warning(
                "%s: %d labelled scans are in neither list, such as %s", root, len(unlisted), unlisted[0]
            )

    def scene_ids(self, split: SourceSplit) -> list[str]:
        return self._lists.get(split, [])

    def files(self, scene_id: str) -> list[Path]:
        path = self._scan(scene_id)
        if path.is_dir():
            parts = sorted(path.iterdir())
        else:
            parts = [path, *[self.root / (scene_id + arrays.UNALIGNED)] * path.name.endswith(arrays.POINTS)]
        return [self._json(scene_id), *filter(Path.exists, parts)]

    def read(self, scene_id: str) -> Scan:
        labels = read_labels(self._json(scene_id), scene_id)
        scan = to_model_frame(read_scan(self._scan(scene_id)), labels, self.classes)
        *widths, height = np.ptp(np.quantile(scan.xyz, [0.02, 0.98], axis=0), axis=0)
        if labels.scale is None and not (ROOM[0] <= max(widths) <= ROOM[1] and height <= ROOM[2]):
            raise InputError(
                f"{self._json(scene_id)}: the scan would be {max(widths):,.4g} m across and {height:,.4g} m "
                'high. Add its metres per unit, such as "scale": 0.001, and "up": "y" if z is not up'
            )
        return scan

    def captions(self, split: SourceSplit) -> Iterable[Caption]:
        for name in filter(self._labels.__contains__, dict.fromkeys(self.scene_ids(split))):
            for object_id, texts in enumerate(self._labels[name].captions):
                yield from ((name, object_id, text) for text in texts)

    def recipes(self, scene_ids: Sequence[str]) -> list[Recipe]:
        """Any image or material may belong to a mesh, so a change to one has the scans read again."""
        textures = sorted(path for path in self.root.rglob("*") if path.suffix.lower() in TEXTURES)
        return [Recipe(["folder", __version__], digest([stamp(path) for path in textures]))] * len(scene_ids)

    def _name(self, line: str) -> str:
        """A list may give a scan's file name."""
        return line if line in self._scans else _scan_name(self.root / line) or line

    def _json(self, name: str) -> Path:
        return self.root / f"{name}.json"

    def _scan(self, name: str) -> Path:
        paths = self._scans.get(name, [])
        # Beside a mesh, a folder has its textures, and one of these files its buffers or notes.
        paths = [path for path in paths if path.is_file()] or paths
        paths = [path for path in paths if path.suffix.lower() not in (".bin", ".txt", ".csv")] or paths
        if not paths:
            raise InputError(f"{self.root / name}: no scan of this name, as {', '.join(READERS)} or a folder")
        if len(paths) > 1:
            raise InputError(f"{' and '.join(map(str, paths))}: keep only one scan of this name")
        return paths[0]


def to_model_frame(scan: Scan, labels: Labels, classes: Sequence[str]) -> Scan:
    """A scan and its boxes in metres, along the walls, with z up and the origin in the floor's middle."""
    axes, size = labels.model_frame(scan.up)
    scale = labels.scale or 1.0

    def turn(vectors: np.ndarray) -> np.ndarray:
        # Shards are named after the result, so it must not depend on a machine's matrix routines.
        x, y, z = np.asarray(vectors, np.float64).T
        return np.column_stack([a * x + b * y + c * z for a, b, c in axes.round(12)])

    hits = scan.xyz.any(1)  # sensors write misses as zeros
    xyz = turn(scan.xyz[hits]) * scale
    low, high = np.quantile(xyz, [FLOOR_QUANTILE, 1 - FLOOR_QUANTILE], axis=0)
    origin = np.array([*(low + high)[:2] / 2, low[2]])
    rgb, normals = (None if values is None else values[hits] for values in (scan.rgb, scan.normals))
    label = np.array([classes.index(name) for name in labels.labels], np.int64)
    objects = Objects(turn(labels.center) * scale - origin, size * scale, label, np.arange(len(label)))
    return Scan(scan.name, xyz - origin, rgb, None if normals is None else turn(normals), objects=objects)


def _scan_name(path: Path) -> str | None:
    if path.name.endswith(arrays.POINTS):
        return path.name.removesuffix(arrays.POINTS)
    return path.stem if path.suffix.lower() in READERS else path.name if path.is_dir() else None


def _find_scans(root: Path) -> dict[str, list[Path]]:
    scans: dict[str, list[Path]] = {}
    for path in sorted(root.glob("[!.]*")):
        if name := _scan_name(path):
            scans.setdefault(name, []).append(path)
    return scans
