"""Where the files of a user's copy of ScanNet are."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from densecap3d.formats import arrays, scannet
from densecap3d.formats.textfiles import read_text
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Scan

SCAN_NAME = re.compile(r"scene\d+_\d+")
SIDE_FOLDERS = ("", "meta_data", "Tasks/Benchmark", "tasks")
"""Where label map and split lists are looked for, in a folder and in its parent."""


@dataclass(frozen=True, slots=True)
class ScanFiles:
    """The files of one scan: a raw scan's folder, or its arrays in a `scannet_data` folder."""

    name: str
    folder: Path
    raw: bool

    @property
    def endings(self) -> tuple[str, ...]:
        """What follows the name in each file that is read: two for the points, then two for the labels."""
        if self.raw:
            return scannet.MESH, scannet.INFO, scannet.SEGMENTS, scannet.GROUPS
        return arrays.POINTS, arrays.UNALIGNED, arrays.INSTANCES, arrays.BOXES

    def path(self, ending: str) -> Path:
        """One of the scan's files."""
        return self.folder / (self.name + ending)

    def has_labels(self) -> bool:
        """Whether both label files are there."""
        return all(self.path(ending).exists() for ending in self.endings[2:])

    def read(self, label_map: scannet.LabelMap | None) -> Scan:
        """The scan. A raw one has objects only if it is labelled and there is a label map."""
        if self.raw:
            return scannet.read_raw(self.folder, self.name, label_map if self.has_labels() else None)
        return arrays.read_arrays(self.folder, self.name)


class Layout:
    """The scans in a ScanNet root, its `scans` folder, or a folder of arrays.

    A root that holds both `scans` and `scannet_data` gives the raw scans, unless `prefer_arrays`.
    """

    def __init__(self, root: Path, *, prefer_arrays: bool = False) -> None:
        if not root.is_dir():
            raise InputError(f"{root}: {'not a folder' if root.exists() else 'no such folder'}")
        self.root = root
        finders = (_find_arrays, _find_raw) if prefer_arrays else (_find_raw, _find_arrays)
        self.scans = finders[0](root) or finders[1](root)
        if not self.scans:
            raise InputError(
                f"{root}: holds no scans. Expected scans/<scan>/<scan>{scannet.MESH} or <scan>{arrays.POINTS}"
            )
        self.raw = next(iter(self.scans.values())).raw

    @property
    def array_folder(self) -> Path:
        """Where arrays and multiview features are, if there are any."""
        return _array_folder(self.root)

    @cached_property
    def label_map_path(self) -> Path | None:
        """The label map in or beside the root."""
        return find_side_file(scannet.LABEL_MAP, [self.root])

    def read_label_map(self, *, scannet200: bool = False) -> scannet.LabelMap:
        """The content of the label map, which must be there."""
        if self.label_map_path is None:
            raise InputError(
                f"{self.root}: {scannet.LABEL_MAP} is missing. Get it with ScanNet's "
                "`download-scannet.py --label_map` and put it beside the scans folder"
            )
        return scannet.read_label_map(self.label_map_path, scannet200=scannet200)


def find_side_file(name: str, folders: Iterable[Path]) -> Path | None:
    """The first file of that name in the usual places around the folders."""
    for folder in folders:
        for base in (folder, *parents(folder)):
            for path in (base / side / name for side in SIDE_FOLDERS):
                if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises where access is denied)
                    return path
    return None


def find_split_lists(folders: Sequence[Path]) -> dict[str, Path]:
    """ScanNet's lists of the "train", "val" and "test" scans, as far as they lie around the folders."""
    found = {split: find_side_file(f"scannetv2_{split}.txt", folders) for split in ("train", "val", "test")}
    return {split: path for split, path in found.items() if path}


def read_split_list(path: Path) -> list[str]:
    """The scan names in a file like `scannetv2_train.txt`, one a line. It may be empty."""
    lines = read_text(path).splitlines() if path.stat().st_size else []
    names = (line.partition("#")[0].strip(" \t\xa0,;\"'") for line in lines)
    return list(dict.fromkeys(filter(None, names)))


def parents(folder: Path) -> list[Path]:
    """The folder above, by the path as given and, for a link, above its target."""
    return list(dict.fromkeys([Path(os.path.normpath(folder.absolute())).parent, folder.resolve().parent]))


def _find_raw(root: Path) -> dict[str, ScanFiles]:
    folders = [root / "scans", root / "scans_test"]
    if not any(folder.is_dir() for folder in folders):
        beside = [parent / "scans_test" for parent in parents(root)] if root.resolve().name == "scans" else []
        folders = [root, *beside]
    scans: dict[str, ScanFiles] = {}
    for folder in filter(Path.is_dir, folders):
        for entry in os.scandir(folder):
            files = ScanFiles(entry.name, folder / entry.name, raw=True)
            if entry.is_dir() and (SCAN_NAME.fullmatch(entry.name) or files.path(scannet.MESH).exists()):
                scans.setdefault(entry.name, files)
    return scans


def _array_folder(root: Path) -> Path:
    return root / "scannet_data" if (root / "scannet_data").is_dir() else root


def _find_arrays(root: Path) -> dict[str, ScanFiles]:
    folder = _array_folder(root)
    matches = (arrays.ARRAY_NAME.fullmatch(entry.name) for entry in os.scandir(folder))
    names = {match[1] for match in matches if match and not match[1].startswith(".")}
    return {name: ScanFiles(name, folder, raw=False) for name in names}
