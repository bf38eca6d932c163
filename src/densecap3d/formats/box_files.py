"""The boxes of many scans in one JSON file: true objects, or a detector's proposals."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from densecap3d.formats.labels import FORMAT_VERSION, RECORDS
from densecap3d.formats.limits import MAX_OBJECTS, check_count
from densecap3d.formats.objects import LabelledObject, known_fields, numbers, parse_object
from densecap3d.formats.textfiles import read_json
from densecap3d.structures.errors import InputError

LAYOUT = '{"scene0000_00": {"objects": [{"id": 0, "label": "chair", "center": [...], "size": [...]}]}}'
LARGEST_BOX = 100
"""In metres. A longer side means that the file has another unit."""

# What `describe` says of a scan: a frame, which must be the model's own, and remarks.
MODEL_FRAME: dict[str, Any] = {"up": (0, 0, 1), "axes": np.eye(3), "scale": 1}
REMARKS = ("format_version", "frame", *RECORDS)


@dataclass(frozen=True)
class ScanBoxes:
    """The K axis-aligned boxes of one scan, in metres with z up."""

    labels: list[str]
    center: np.ndarray  # (K, 3)
    size: np.ndarray  # (K, 3)
    object_id: np.ndarray  # (K,) by default a box's place in its list
    score: np.ndarray  # (K,) by default 1
    color: np.ndarray | None  # (K, 3) RGB from 0 to 255
    features: np.ndarray | None  # (K, F)
    has_captions: bool


def holds_boxes(content: Any) -> bool:
    """Whether the content of a JSON file is meant as this layout."""
    return isinstance(content, dict) and any(
        isinstance(scan, dict) and "objects" in scan for scan in content.values()
    )


def read_box_file(path: Path) -> dict[str, ScanBoxes]:
    """Each scan's boxes, by its name."""
    return parse_box_file(path, read_json(path))


def parse_box_file(path: Path, content: Any) -> dict[str, ScanBoxes]:
    """Each scan's boxes in the content of a JSON file."""
    if not holds_boxes(content):
        raise InputError(f"{path}: expected each scan's boxes, as in {LAYOUT}")
    scans = {name: _scan_boxes(f"{path}, {name:.80}", scan) for name, scan in content.items()}
    first_with: dict[str, str] = {}
    for name, boxes in scans.items():
        if boxes.labels:
            width = "no" if boxes.features is None else boxes.features.shape[1]
            color = "no color" if boxes.color is None else "a color"
            first_with.setdefault(f"{color} and {width} features", name)
    if len(first_with) > 1:
        kinds = ", but ".join(f"those of {name:.80} have {kind}" for kind, name in first_with.items())
        raise InputError(f"{path}: all boxes must have the same fields, yet {kinds}")
    return scans


def _scan_boxes(where: str, scan: Any) -> ScanBoxes:
    scan = known_fields(where, scan, ("objects", *MODEL_FRAME, *REMARKS))
    if not isinstance(scan.get("objects"), list):
        raise InputError(f'{where}: expected {{"objects": [...]}}')
    _check_version_and_frame(where, scan)
    check_count(where, len(scan["objects"]), MAX_OBJECTS, "objects")
    objects = [
        parse_object(f"{where}, object {index}", entry, also=("color", "features"))
        for index, entry in enumerate(scan["objects"])
    ]
    if any(one.yaw for one in objects):
        raise InputError(f"{where}: a box has a yaw, but these boxes must be axis-aligned")
    ids = [index if one.id is None else one.id for index, one in enumerate(objects)]
    if len(set(ids)) < len(ids):
        raise InputError(f"{where}: two objects have the same id")
    size = np.array([one.size for one in objects], np.float32).reshape(-1, 3)
    if (size > LARGEST_BOX).any():
        raise InputError(f"{where}: a box is {size.max():,.0f} long, but these boxes must be in metres")
    score = np.array([1 if one.score is None else one.score for one in objects], np.float32)
    if ((score < 0) | (score > 1)).any():
        raise InputError(f"{where}: a score must be from 0 to 1")
    color = _vectors(where, objects, "color", 3)
    if color is not None and not 0 <= color.min() <= color.max() <= 255:
        raise InputError(f"{where}: a color must be red, green and blue from 0 to 255")
    if color is not None and 0 < color.max() <= 1:
        raise InputError(f"{where}: its colors seem to run from 0 to 1, and must run from 0 to 255")
    return ScanBoxes(
        labels=[one.label for one in objects],
        center=np.array([one.center for one in objects], np.float32).reshape(-1, 3),
        size=size,
        object_id=np.array(ids, np.int64),
        score=score,
        color=color,
        features=_vectors(where, objects, "features"),
        has_captions=any(one.references for one in objects),
    )


def _check_version_and_frame(where: str, scan: dict[str, Any]) -> None:
    if scan.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"{where}: format_version {scan['format_version']!r:.20} needs a newer densecap3d")
    for key in sorted(scan.keys() & MODEL_FRAME.keys()):
        value = MODEL_FRAME["up"] if (key, scan[key]) == ("up", "z") else scan[key]
        if not np.allclose(numbers(where, key, value, np.shape(MODEL_FRAME[key])), MODEL_FRAME[key]):
            raise InputError(
                f"{where}: its {key} is {scan[key]!r:.60}, but these boxes must be in metres, with z up and "
                "the walls along x and y"
            )


def _vectors(
    where: str, objects: list[LabelledObject], key: str, width: int | None = None
) -> np.ndarray | None:
    """The (K, width) values of a key that all objects have or none has. The first sets an unstated width."""
    values = [one.also.get(key) for one in objects]
    if all(value is None for value in values):
        return None
    if None in values:
        raise InputError(f"{where}, object {values.index(None)}: has no {key}, though other objects have")
    if width is None:
        width = max(len(values[0]), 1) if isinstance(values[0], list) else 1
    rows = [numbers(f"{where}, object {index}", key, value, (width,)) for index, value in enumerate(values)]
    return np.array(rows, np.float32)
