"""A plain folder: NAME.ply or any other scan, NAME.json, train.txt and val.txt.

As in labelCloud's own folder, the scans may instead be in `pointclouds` and their JSON files in `labels`.
"""

import logging
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from densecap3d import __version__
from densecap3d.data.cache import digest, stamp
from densecap3d.data.folder_checks import check_spellings, warnings
from densecap3d.data.poses import check_boxes_stand, check_frame, commonest_up, labelled_pose, pose_by_shape
from densecap3d.data.report import BROKEN, MISSING_FILES, OTHER_LAYOUT, Problems
from densecap3d.data.source import LABELLED, Caption, Recipe, Source, SourceSplit
from densecap3d.formats import arrays, labelcloud
from densecap3d.formats.clouds import READERS
from densecap3d.formats.labels import Labels, OtherLayout, read_labels
from densecap3d.formats.layout import read_split_list
from densecap3d.formats.scans import read_scan
from densecap3d.geometry.frame import Frame
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import FLOOR_QUANTILE, ObjectKey, Objects, Scan

log = logging.getLogger(__name__)

READER_VERSION = 2
"""Rises whenever the same files come to mean something else, so that caches read them again."""
VOTERS = 5
"""How many scans are looked at to find which axis is usually up."""
QUORUM = 3
"""From how many scans on the others can outvote one whose shape misleads."""
TEXTURES = (".mtl", ".bin", ".png", ".jpg", ".jpeg", ".tga", ".bmp", ".tif", ".tiff", ".webp")


def is_plain_folder(root: Path, *, holds_scannet: bool) -> bool:
    """Whether a folder has split lists, or a scan with its JSON. One that could be ScanNet needs both."""
    if not root.is_dir():
        return False
    lists = any((root / f"{split}.txt").is_file() for split in LABELLED)
    scan_folder, label_folder = _folders(root)
    pairs = any((label_folder / f"{name}.json").is_file() for name in _find_scans(scan_folder))
    return (lists and pairs) if holds_scannet else (lists or pairs)


class PlainFolder(Source):
    """Scans with JSON labels. Faults go to `problems`."""

    def __init__(self, root: Path, problems: Problems) -> None:
        self.root, self._label_folder = _folders(root)
        self._scans = _find_scans(self.root)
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
            self._read_labels(name, problems)
        self.classes = sorted({one.label for labels in self._labels.values() for one in labels.objects})
        problems.add(BROKEN, *check_spellings(self._labels.values()))
        if problems:
            return
        unlisted = [name for name in sorted(self._scans.keys() - listed) if self._json(name).exists()]
        if unlisted:
            log.warning(
                "%s: %d labelled scans are in neither list, such as %s", root, len(unlisted), unlisted[0]
            )
        train, val = ({name: self._labels[name] for name in self._lists[split]} for split in LABELLED)
        for warning in warnings(train, val, self._scans):
            log.warning("%s", warning)

    def scene_ids(self, split: SourceSplit) -> list[str]:
        return self._lists.get(split, [])

    def files(self, scene_id: str) -> list[Path]:
        path, label_path = self._scan(scene_id), self._json(scene_id)
        parts = sorted(path.iterdir()) if path.is_dir() else [path]
        if path.name.endswith(arrays.POINTS):
            parts.append(self.root / (scene_id + arrays.UNALIGNED))
        parts.append(label_path.with_name(labelcloud.CLASSES_FILE))
        if captions_path := labelcloud.captions_path(label_path):
            parts.append(captions_path)
        return [label_path, *filter(Path.exists, parts)]

    def present(self, scene_ids: Sequence[str], labelled: Collection[str], problems: Problems) -> list[str]:
        """What is wrong with a label file has been said already."""
        return [name for name in super().present(scene_ids, labelled, problems) if name in self._labels]

    def read(self, scene_id: str) -> Scan:
        labels = read_labels(self._json(scene_id), scene_id)
        scan = read_scan(self._scan(scene_id))
        check_frame(labels, scan, self._scan(scene_id))
        up, scale = labelled_pose(scan, labels, lambda: self._usual_up)
        if labels.up is None and not scan.aligned and len(self._voters) < QUORUM:
            check_boxes_stand(scan, labels, Frame.along(up))
        return to_model_frame(scan, labels, up, scale, self.classes)

    def captions(self, split: SourceSplit) -> Iterable[Caption]:
        for name in filter(self._labels.__contains__, dict.fromkeys(self.scene_ids(split))):
            labels = self._labels[name]
            for object_id, one in zip(labels.ids, labels.objects, strict=True):
                yield from ((name, object_id, text) for text in one.references)

    def object_names(self, split: SourceSplit) -> dict[ObjectKey, str]:
        """Each object's own label, which `data.classes` may have turned into "others"."""
        names = {}
        for name in filter(self._labels.__contains__, self.scene_ids(split)):
            labels = self._labels[name]
            for object_id, one in zip(labels.ids, labels.objects, strict=True):
                names[name, object_id] = one.label
        return names

    def recipes(self, scene_ids: Sequence[str]) -> list[Recipe]:
        """A scan is read again when an image or a material changes, since any may belong to its mesh.

        One without a stated up also depends on the scans that show which axis is usual.
        """
        textures = sorted(path for path in self.root.rglob("*") if path.suffix.lower() in TEXTURES)
        voters = [path for name in self._voters for path in self._scans.get(name, ())]
        reader = ["folder", READER_VERSION, __version__]
        stated, unstated = (
            Recipe(reader, digest([stamp(path) for path in paths])) for paths in (textures, textures + voters)
        )
        return [unstated if self._labels[name].up is None else stated for name in scene_ids]

    def _read_labels(self, name: str, problems: Problems) -> None:
        if not self._json(name).exists():
            problems.add(MISSING_FILES, str(self._json(name)))
            return
        try:
            self._labels[name] = read_labels(self._json(name), name)
        except (InputError, OSError) as error:
            problems.add(OTHER_LAYOUT if isinstance(error, OtherLayout) else BROKEN, str(error))

    @property
    def _voters(self) -> list[str]:
        """A few of the scans whose label file states no up, from all over the folder."""
        unstated = [name for name, labels in self._labels.items() if labels.up is None]
        return unstated[:: max(len(unstated) // VOTERS, 1)][:VOTERS]

    @cached_property
    def _usual_up(self) -> str | None:
        """The axis that is up in most of a few scans whose label file and format state none."""
        poses = []
        for name in self._voters:
            with suppress(InputError, OSError):  # that scan's own turn reports it
                scan = read_scan(self._scan(name))
                if scan.up is None and not scan.aligned:
                    poses.append(pose_by_shape(scan, scale=self._labels[name].scale))
        return commonest_up(poses)

    def _name(self, line: str) -> str:
        """A list may give a scan's file name."""
        return line if line in self._scans else _scan_name(self.root / line) or line

    def _json(self, name: str) -> Path:
        return self._label_folder / f"{name}.json"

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


def to_model_frame(scan: Scan, labels: Labels, up: np.ndarray, scale: float, classes: Sequence[str]) -> Scan:
    """A scan and its boxes in metres, along the walls, with z up and the origin in the floor's middle."""
    axes, size = labels.model_frame(up)

    def turn(vectors: np.ndarray) -> np.ndarray:
        # Shards are named after the result, so it must not depend on a machine's matrix routines.
        x, y, z = np.asarray(vectors, np.float64).T
        return np.column_stack([a * x + b * y + c * z for a, b, c in axes.round(12)])

    hits = scan.xyz.any(1)  # sensors write misses as zeros
    xyz = turn(scan.xyz[hits]) * scale
    low, high = np.quantile(xyz, [FLOOR_QUANTILE, 1 - FLOOR_QUANTILE], axis=0)
    origin = np.array([*(low + high)[:2] / 2, low[2]])
    rgb, normals = (None if values is None else values[hits] for values in (scan.rgb, scan.normals))
    center = np.reshape([one.center for one in labels.objects], (-1, 3))
    label = np.array([classes.index(one.label) for one in labels.objects], np.int64)
    objects = Objects(turn(center) * scale - origin, size * scale, label, np.array(labels.ids, np.int64))
    return Scan(scan.name, xyz - origin, rgb, None if normals is None else turn(normals), objects=objects)


def _folders(root: Path) -> tuple[Path, Path]:
    """Where the scans are, and where their label files are."""
    clouds, labels = root / labelcloud.CLOUDS, root / labelcloud.LABELS
    return (clouds, labels) if clouds.is_dir() and labels.is_dir() else (root, root)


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
