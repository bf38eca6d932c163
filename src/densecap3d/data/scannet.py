"""ScanNet, raw or as arrays, with the captions of ScanRefer, Nr3D or Sr3D."""

import logging
import os
import re
from collections import ChainMap
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path

from densecap3d.data import report as problem
from densecap3d.data.cache import digest
from densecap3d.data.report import Problems
from densecap3d.data.request import Request
from densecap3d.data.source import LABELLED, Caption, Recipe, Source, SourceSplit
from densecap3d.formats.annotations import annotation_files, read_annotations
from densecap3d.formats.layout import Layout, find_split_lists, read_split_list
from densecap3d.formats.scannet import LabelMap
from densecap3d.structures.classes import CLASSES, SCANNET200
from densecap3d.structures.scan import Annotation, ObjectKey, Scan

log = logging.getLogger(__name__)

OFFICIAL_TEST_SCANS = {f"scene{room:04}_00" for room in range(707, 807)}


class ScanNet(Source):
    """The part of a user's ScanNet that a request needs. Faults go to `problems`.

    Without a `layout` there are no scans, but the lists and captions are still checked.
    """

    estimates_normals = False
    keyed_by_files = True

    def __init__(self, layout: Layout | None, request: Request, problems: Problems) -> None:
        self.layout, self.request, self.problems = layout, request, problems
        self.scans = layout.scans if layout else {}
        asked = set(request.trained_classes or request.classes or ())
        fine = layout and layout.raw and len(asked - set(SCANNET200)) < len(asked - set(CLASSES))
        self.classes = SCANNET200 if fine else CLASSES
        self._label_map: LabelMap | None = None
        # Per split, each scan with the file that puts it there.
        self._asked_by: dict[str, dict[str, Path]] = {split: {} for split in (*LABELLED, "test")}
        self._unplaced: set[str] = set()  # described scans that need a split list, and have none
        self._lists: dict[str, list[str]] = {}
        folders = [request.scans]
        if (annotations := request.annotations) is not None:
            folders.append(annotations if annotations.is_dir() else annotations.parent)
        for split, path in find_split_lists(folders).items():
            self._lists[split] = []
            with problems.catch(problem.BROKEN):
                self._lists[split] = read_split_list(path)
                self._asked_by[split] = dict.fromkeys(self._lists[split], path)
                if split == "train" and not self._lists[split]:
                    problems.add(problem.BROKEN, f"{path}: lists no scans")

    def scene_ids(self, split: SourceSplit) -> Iterable[str]:
        if split == "test":
            return self._test_scans()
        described = {note.scene_id for note in self._annotations[split]}
        if split in self._unlisted and described:
            log.warning(
                "Found no scannetv2_%s.txt, so detection uses only the %d scans of the %s captions",
                *(split, len(described), split),
            )
        return described.union(self._lists.get(split, ()))

    def captions(self, split: SourceSplit) -> Iterable[Caption]:
        return ((note.scene_id, note.object_id, note.tokens) for note in self._annotations[split])

    def object_names(self, split: SourceSplit) -> dict[ObjectKey, str]:
        return {(note.scene_id, note.object_id): note.object_name for note in self._annotations[split]}

    def files(self, scene_id: str) -> list[str]:
        files = self.scans[scene_id]
        return [f"{files.folder}/{scene_id}{ending}" for ending in files.endings]

    def read(self, scene_id: str) -> Scan:
        return self.scans[scene_id].read(self._label_map)

    def listed_in(self, split: SourceSplit, scene_id: str) -> str:
        return str(self._asked_by[split][scene_id])

    def present(self, scene_ids: Sequence[str], labelled: Collection[str], problems: Problems) -> list[str]:
        """Those of the scans that have the files which the request needs. Also reads the label map."""
        if (layout := self.layout) is None:
            return []
        if missing := [name for name in scene_ids if name not in self.scans]:
            asked_by = ChainMap(*self._asked_by.values())
            problems.add(
                problem.MISSING_SCANS,
                f"{layout.root} has {len(scene_ids) - len(missing):,} of the {len(scene_ids):,} scans needed",
                *(f"{name}, asked for by {asked_by[name]}" for name in missing),
            )
        if self._unplaced - self.scans.keys():
            problems.add(
                problem.NO_LISTS,
                f"{layout.root} has {len(self._unplaced & self.scans.keys()):,} of the "
                f"{len(self._unplaced):,} described scans. Lists of only the scans that you have leave the "
                "other captions out",
            )
        found = [name for name in scene_ids if name in self.scans and self._has_files(name, name in labelled)]
        if layout.raw and labelled:
            with problems.catch(problem.BROKEN if layout.label_map_path else problem.MISSING_FILES):
                self._label_map = layout.read_label_map(scannet200=self.classes == SCANNET200)
            if self._label_map is None:
                return []
        return found

    def recipes(self, scene_ids: Sequence[str]) -> list[Recipe]:
        label_map = self._label_map
        labels = digest(label_map and (label_map.nyu40 if self.classes == CLASSES else label_map.label))
        raws = ((self.scans[name].raw, self.files(name)[2:]) for name in scene_ids)
        return [Recipe(raw, raw and all(map(os.path.exists, files)) and labels) for raw, files in raws]

    def _has_files(self, name: str, labelled: bool) -> bool:
        second = labelled if self.scans[name].raw else self.request.inputs.features.normal
        files = zip(self.files(name), (True, second, labelled, labelled), strict=True)
        missing = [path for path, needed in files if needed and not os.path.exists(path)]  # noqa: PTH110
        self.problems.add(problem.MISSING_FILES, *missing)
        return not missing

    def _test_scans(self) -> list[str]:
        """The test list's scans if any of them is there; with no list, those that look like test scans."""
        if "test" in self._lists:
            return self._lists["test"] if self.scans.keys() & self._lists["test"] else []
        return [
            name
            for name, files in self.scans.items()
            if (files.folder.parent.name == "scans_test" if files.raw else name in OFFICIAL_TEST_SCANS)
            and not any(name in self._lists.get(split, ()) for split in LABELLED)
        ]

    @cached_property
    def _unlisted(self) -> list[str]:
        """The labelled splits that are needed and have no list."""
        wanted = self.request.origins(self).values()
        return [split for split in LABELLED if split in wanted and split not in self._lists]

    @cached_property
    def _annotations(self) -> dict[str, list[Annotation]]:
        """The captions of each split. They are read if they are needed, or can stand in for a list."""
        placed: dict[str, list[Annotation]] = {split: [] for split in LABELLED}
        path, files = self.request.annotations, []
        if not self.request.described and not (self._unlisted and path and path.exists()):
            self.problems.add(
                problem.NO_LISTS, *(f"found no scannetv2_{split}.txt" for split in self._unlisted)
            )
        elif path is None:
            self.problems.add(problem.NO_CAPTIONS, "--data.annotations is not set")
        elif not path.exists():
            self.problems.add(problem.NO_CAPTIONS, f"{path}: no such file or folder")
        else:
            with self.problems.catch(problem.NO_CAPTIONS):
                files = annotation_files(path)
        for file in files:
            with self.problems.catch(problem.BROKEN):
                captions = read_annotations(file, self.request.tokens)
                for split, names in self._place(file, captions).items():
                    placed[split] += [caption for caption in captions if caption.scene_id in names]
        return placed

    def _place(self, file: Path, captions: list[Annotation]) -> dict[str, set[str]]:
        """Put a file's scans in the split that its name ends with, or else where the lists say."""
        scans = {caption.scene_id for caption in captions}
        if named := re.search(r"(?:^|[^a-z])(?<!train.)(train|val)$", file.stem.lower()):
            self._asked_by[named[1]] = dict.fromkeys(scans, file) | self._asked_by[named[1]]
            return {named[1]: scans}
        if self._unlisted:
            lists = " or ".join(f"scannetv2_{split}.txt" for split in self._unlisted)
            self.problems.add(problem.NO_LISTS, f"{file} names no split, and there is no {lists}")
            self._unplaced |= scans
            return {}
        members: dict[str, set[str]] = {split: scans & set(self._lists.get(split, ())) for split in LABELLED}
        if outside := scans.difference(*members.values()):
            log.warning(
                "%s: %d of its %d scans are in neither split list, so their %d captions are left out",
                *(file, len(outside), len(scans), sum(note.scene_id in outside for note in captions)),
            )
        return members
