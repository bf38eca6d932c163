"""Reading the label files of labelCloud (Sager et al., 2022), a tool for drawing boxes in point clouds.

It works in a folder with `pointclouds/NAME.ply`, `labels/NAME.json` and `labels/_classes.json`. Its files
have no place for captions, so those are in `captions/NAME.json`, in our own layout, each with its box.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from densecap3d.formats.limits import MAX_OBJECTS, check_count
from densecap3d.formats.objects import LabelledObject, known_fields, numbers, parse_object
from densecap3d.formats.textfiles import read_json
from densecap3d.structures.errors import InputError

CLOUDS, LABELS, CAPTIONS = "pointclouds", "labels", "captions"
CLASSES_FILE = "_classes.json"
DEGREES, RADIANS = "centroid_abs", "centroid_rel"
"""Its names for the two formats that we read."""
MAX_RADIANS = math.pi + 0.01
"""The largest angle that could be either."""
DEGREE_STEP = 0.5
"""The degrees by which one key press turns a box."""
CLOUD_ENDINGS = (".ply", ".pcd", ".pts", ".xyz", ".xyzn", ".xyzrgb", ".bin")
"""The scans that it opens."""
LEVELLED = "levelled"
"""The frame of boxes that fit only the copy of a scan in `CLOUDS`, which was turned, scaled or moved."""
SAME_BOX_IOU = 0.25
"""The IoU above which a box is the corrected form of another. With the same label, any overlap will do."""

_VECTORS = {
    "centroid": ("x", "y", "z"),
    "dimensions": ("length", "width", "height"),
    "rotations": ("x", "y", "z"),
}


def wrote(content: Any) -> bool:
    """Whether a JSON value is in one of labelCloud's layouts."""
    if not isinstance(content, dict) or not isinstance(content.get("objects"), list):
        return False
    if not content["objects"]:
        return "filename" in content
    first = content["objects"][0]
    return isinstance(first, dict) and "label" not in first and ("centroid" in first or "vertices" in first)


def captions_path(path: Path) -> Path | None:
    """Where the captions of a label file would be, if it lies in labelCloud's folder."""
    folder = path.absolute().parent
    return folder.parent / CAPTIONS / path.name if folder.name == LABELS else None


def parse_boxes(path: Path, content: dict[str, Any]) -> list[LabelledObject]:
    """The objects of a label file, each with a yaw of at most 45 degrees."""
    entries = known_fields(path, content, ("objects", "folder", "filename", "path"))["objects"]
    check_count(path, len(entries), MAX_OBJECTS, "objects")
    boxes = [_parse_box(f"{path}, object {index}", entry) for index, entry in enumerate(entries)]
    full_turn = _full_turn(path, [angle for _, angle in boxes])
    return [_turned(box, angle / full_turn) for box, angle in boxes]


def attach_captions(
    boxes: Sequence[LabelledObject], captioned: Sequence[LabelledObject], source: Path
) -> tuple[list[LabelledObject], tuple[str, ...]]:
    """The boxes with the captions of those that they were before the corrections, and notes on what is left.

    A person's caption that finds no box is refused. The model's goes with its deleted box.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    likeness = _likeness(boxes, captioned)
    pairs = zip(*linear_sum_assignment(likeness, maximize=True), strict=True)
    successors = {earlier: index for earlier, index in pairs if likeness[earlier, index] > 0}
    objects, dropped = list(boxes), 0
    for earlier, one in enumerate(captioned):
        if earlier in successors:
            box = boxes[successors[earlier]]
            if box.captions is not None and one.captions is not None:
                raise InputError(f"{source}, object {earlier}: labelCloud's file has captions for it too")
            captions = one.captions if box.captions is None else box.captions
            objects[successors[earlier]] = replace(
                box, captions=captions, drafts=one.drafts, id=one.id, score=one.score
            )
        elif one.captions:
            raise InputError(
                f"{source}, object {earlier}: the {one.label} has captions, but labelCloud's file has no box "
                "there. Give it the center and size of its box, or remove it"
            )
        elif one.drafts:
            dropped += 1
    notes = [f"{source}: {dropped} of its captions are left out, as their boxes are gone"] if dropped else []
    return objects, tuple(notes)


def _parse_box(where: str, entry: Any) -> tuple[LabelledObject, float]:
    """The box before it is turned, and its angle about z in the file's unit."""
    if isinstance(entry, dict) and "vertices" in entry:
        raise InputError(f"{where}: is in labelCloud's format vertices. Have labelCloud save it as {DEGREES}")
    fields = known_fields(where, entry, ("name", *_VECTORS, "captions"))
    vectors = []
    for key, parts in _VECTORS.items():
        if not isinstance(fields.get(key), dict):
            raise InputError(f"{where}: {key} must have {', '.join(parts)}")
        values = known_fields(f"{where}, {key}", fields[key], parts)
        vectors.append(numbers(where, key, [values.get(part) for part in parts], (3,)))
    center, size, rotation = vectors
    if (rotation[:2] % 360).any():
        raise InputError(
            f"{where}: is turned about x or y, and only turns about z are read. For a scan that is not "
            "level with z up, label the copy that `densecap3d describe --format labelcloud` writes"
        )
    ours = {"label": fields.get("name"), "center": center, "size": size, "captions": fields.get("captions")}
    return parse_object(where, ours), float(rotation[2])


def _full_turn(path: Path, angles: Sequence[float]) -> float:
    """360 for degrees, or 2 pi for radians.

    Only the list of classes names the format, and it may be wrong: a format that is chosen in labelCloud's
    first dialog is saved there at once, but used only from the next start. So the angles must agree with it.
    """
    largest = max(map(abs, angles), default=0)
    if not 0 < largest <= MAX_RADIANS:
        return 360
    classes_path = path.with_name(CLASSES_FILE)
    settings = read_json(classes_path) if classes_path.exists() else None
    stated = settings.get("format") if isinstance(settings, dict) else None
    seen = RADIANS if any(angle % DEGREE_STEP for angle in angles) else DEGREES
    if stated != seen:
        raise InputError(
            f"{path}: its rotations could be degrees or radians. They look like {seen}, which {CLASSES_FILE} "
            f'beside it does not give as its "format". If they are radians, convert them to degrees or give '
            f"{RADIANS} there. If they are degrees, add 180 to one of them, which leaves its box the same"
        )
    return 360 if seen == DEGREES else math.tau


def _turned(box: LabelledObject, turns: float) -> LabelledObject:
    """The box turned about z by this share of a full turn. Whole quarters only exchange its sides."""
    quarters = round(4 * turns)
    size = box.size[[1, 0, 2]] if quarters % 2 else box.size
    return replace(box, size=size, yaw=round((turns - quarters / 4) * math.tau, 7))


def _likeness(boxes: Sequence[LabelledObject], earlier: Sequence[LabelledObject]) -> np.ndarray:
    """(earlier, boxes) the IoU of each pair that may be one object, and 0 for the others."""
    import torch  # slow to import, and no other label file needs it

    from densecap3d.ops.boxes import box_iou

    unturned = [_turned(one, (one.yaw or 0.0) / math.tau) for one in earlier]
    center = torch.tensor(np.reshape([box.center for box in boxes], (-1, 3)))
    size = torch.tensor(np.reshape([box.size for box in boxes], (-1, 3))).clamp(min=1e-3)
    labels = np.array([box.label for box in boxes], str)
    likeness = np.zeros((len(earlier), len(boxes)), np.float32)
    for index, one in enumerate(unturned):
        iou = box_iou(torch.tensor(one.center), torch.tensor(one.size).clamp(min=1e-3), center, size).numpy()
        likeness[index] = np.where((iou > SAME_BOX_IOU) | (labels == one.label), iou, 0)
    return likeness
