"""Scans that are only boxes, as a file of true objects gives them."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

from densecap3d.formats.box_files import ScanBoxes
from densecap3d.structures.classes import OTHERS
from densecap3d.structures.errors import InputError
from densecap3d.structures.names import class_index
from densecap3d.structures.scan import Objects, Scan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BoxObjects(Objects):
    """True boxes with what their file says in place of points."""

    color: np.ndarray | None  # (K, 3) RGB from 0 to 255
    features: np.ndarray | None  # (K, F)


def is_box_file(path: Path) -> bool:
    """Whether `data.scans` names such a file."""
    return path.suffix.lower() == ".json" and not path.is_dir()


def own_classes(scans: Iterable[ScanBoxes]) -> tuple[str, ...]:
    """The scans' labels in alphabetical order, and `OTHERS` for any label that a detector may add."""
    labels = {label for boxes in scans for label in boxes.labels}
    return (*sorted(labels - {OTHERS}), OTHERS)


class LabelMatch:
    """The class of each label in a file: the one that it names, or else `OTHERS`.

    Attributes:
        unknown: How many boxes have each of the labels that name no class.
    """

    def __init__(self, path: Path, scans: Collection[ScanBoxes], classes: Sequence[str]) -> None:
        counts = Counter(label for boxes in scans for label in boxes.labels)
        found = {
            label: classes.index(label) if label in classes else class_index(label, classes)
            for label in counts
        }
        self.unknown = {label: count for label, count in counts.most_common() if found[label] is None}
        listed = ", ".join(f"{label!r} ({count:,})" for label, count in list(self.unknown.items())[:10])
        if self.unknown and OTHERS not in classes:
            raise InputError(f'{path}: the model has no class "{OTHERS}", and none for the labels {listed}')
        if self.unknown:
            total = sum(self.unknown.values())
            log.warning(
                '%s: %s boxes count as "%s", as the model lacks %s', path, f"{total:,}", OTHERS, listed
            )
        self._index = {
            label: classes.index(OTHERS) if index is None else index for label, index in found.items()
        }

    def __call__(self, labels: Sequence[str]) -> np.ndarray:
        """The (K,) classes of some of the file's labels."""
        return np.array([self._index[label] for label in labels], np.int64)


def scans_without_points(
    path: Path, boxes: Mapping[str, ScanBoxes], classes: Sequence[str]
) -> dict[str, Scan]:
    """Each scan with its objects, labelled by `classes`."""
    match = LabelMatch(path, boxes.values(), classes)
    scans = {}
    for name, own in boxes.items():
        objects = BoxObjects(own.center, own.size, match(own.labels), own.object_id, own.color, own.features)
        scans[name] = Scan(name, np.empty((0, 3), np.float32), objects=objects, aligned=True)
    return scans


def content_digest(scan: Scan) -> str:
    """A hash of all that is known of a scan's objects."""
    digest = xxh3_128()
    for values in vars(scan.objects).values():
        digest.update(b"none" if values is None else values.tobytes())
    return digest.hexdigest()
