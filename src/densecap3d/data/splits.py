"""Which scans and captions are for training, validation and testing."""

import logging
import re
from pathlib import Path

from densecap3d.data.report import BOTH_SPLITS, BROKEN, NO_CAPTIONS, NO_LISTS, Report
from densecap3d.formats.annotations import Tokens, annotation_files, read_annotations
from densecap3d.formats.layout import Layout, find_side_file, read_split_list
from densecap3d.structures.scan import Annotation

log = logging.getLogger(__name__)

LABELLED = ("train", "val")
OFFICIAL_TEST_SCANS = {f"scene{room:04}_00" for room in range(707, 807)}


class Splits:
    """Gathers the splits from ScanNet's lists and the captions. Faults go to `report`."""

    def __init__(self, scans: Path, annotations: Path | None, report: Report) -> None:
        self.annotations, self.report = annotations, report
        self.lists: dict[str, dict[str, Path]] = {}
        self.captions: dict[str, list[Annotation]] = {split: [] for split in LABELLED}
        # Per split, each scan with the file that puts it there.
        self.scans: dict[str, dict[str, Path]] = {split: {} for split in (*LABELLED, "test")}
        self.unplaced: set[str] = set()  # described scans that need a split list, and have none
        folders = [scans]
        if annotations is not None:
            folders.append(annotations if annotations.is_dir() else annotations.parent)
        for split in self.scans:
            if path := find_side_file(f"scannetv2_{split}.txt", folders):
                self.lists[split] = {}
                with report.catch(BROKEN):
                    self.lists[split] = dict.fromkeys(read_split_list(path), path)
                    if split == "train" and not self.lists[split]:
                        report.add(BROKEN, f"{path}: lists no scans")

    def find_test_scans(self, layout: Layout) -> None:
        """The test list's scans if any of them is there; with no list, those that look like test scans."""
        if "test" in self.lists:
            if self.lists["test"].keys() & layout.scans.keys():
                self.scans["test"] = self.lists["test"]
            return
        for name, files in layout.scans.items():
            is_test = files.folder.parent.name == "scans_test" if files.raw else name in OFFICIAL_TEST_SCANS
            if is_test and not any(name in self.lists.get(split, ()) for split in LABELLED):
                self.scans["test"][name] = layout.root

    def find_labelled_scans(
        self, wanted: list[str], tokens: Tokens, *, described: bool, undescribed: bool
    ) -> None:
        """Fill the training and validation split; `wanted` are those of the two that must be known."""
        unlisted = [split for split in wanted if split not in self.lists]
        if described or (unlisted and self.annotations is not None and self.annotations.exists()):
            self._read_captions(wanted, tokens)
        elif unlisted:
            self.report.add(NO_LISTS, *(f"found no scannetv2_{split}.txt" for split in unlisted))
        if not described:
            self.captions = {split: [] for split in LABELLED}
        if undescribed or not described:
            for split in LABELLED:
                self.scans[split] |= self.lists.get(split, {})
                if split in unlisted and self.scans[split]:
                    log.warning(
                        "Found no scannetv2_%s.txt, so detection uses only the %d scans of the %s captions",
                        *(split, len(self.scans[split]), split),
                    )
        train, val = self.scans["train"], self.scans["val"]
        both = sorted(train.keys() & val.keys())
        self.report.add(BOTH_SPLITS, *(f"{name}: in {train[name]} and {val[name]}" for name in both))

    def _read_captions(self, wanted: list[str], tokens: Tokens) -> None:
        files = []
        if self.annotations is None:
            self.report.add(NO_CAPTIONS, "--data.annotations is not set")
        elif not self.annotations.exists():
            self.report.add(NO_CAPTIONS, f"{self.annotations}: no such file or folder")
        else:
            with self.report.catch(NO_CAPTIONS):
                files = annotation_files(self.annotations)
        for file in files:
            with self.report.catch(BROKEN):
                self._place(file, read_annotations(file, tokens), wanted)

    def _place(self, file: Path, captions: list[Annotation], wanted: list[str]) -> None:
        """Put a file's captions in the split that its name ends with, or else where the lists say."""
        named = re.search(r"(?:^|[^a-z])(?<!train.)(train|val)$", file.stem.lower())
        scans = {caption.scene_id for caption in captions}
        if named:
            members = {named[1]: scans}
        elif unlisted := [f"scannetv2_{split}.txt" for split in wanted if split not in self.lists]:
            self.report.add(NO_LISTS, f"{file} names no split, and there is no {' or '.join(unlisted)}")
            self.unplaced |= scans
            return
        else:
            members = {split: scans & self.lists.get(split, {}).keys() for split in LABELLED}
            if outside := scans.difference(*members.values()):
                log.warning(
                    "%s: %d of its %d scans are in neither split list, so their %d captions are left out",
                    *(file, len(outside), len(scans), sum(note.scene_id in outside for note in captions)),
                )
        for split, names in members.items():
            self.captions[split] += [caption for caption in captions if caption.scene_id in names]
            self.scans[split] |= {name: file if named else self.lists[split][name] for name in names}
