"""A scan's labelled boxes as JSON: written by hand, by labelCloud, or by `describe` and then corrected."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, permutations
from pathlib import Path
from typing import Any

import numpy as np

from densecap3d.formats import labelcloud
from densecap3d.formats.limits import MAX_OBJECTS, check_count
from densecap3d.formats.objects import (
    EXAMPLE,
    LabelledObject,
    known_fields,
    numbers,
    optional_number,
    parse_object,
)
from densecap3d.formats.textfiles import read_json
from densecap3d.geometry.frame import UPRIGHT, Frame
from densecap3d.structures.errors import InputError

FORMAT_VERSION = 1
KEYS = ("objects", "up", "scale", "axes", "frame", "format_version")
RECORDS = ("file", "assumed", "notes", "hidden", "checksum")
"""The keys in which `describe` says how the file came about. They say nothing of the boxes."""

AXES = {name: np.array(rotation[2], float) for name, rotation in UPRIGHT.items()}
QUARTER = math.pi / 2
YAW_TOLERANCE = math.radians(3)
"""How far from the room's axes a box may be turned, and still count as lying along them."""


class OtherLayout(InputError):
    """A JSON file that may be sound, but is no label file of ours."""


@dataclass(frozen=True)
class Labels:
    """K objects in their scan's own frame and units, and what their file says of that frame."""

    path: Path
    objects: list[LabelledObject]  # each with a yaw
    room_yaw: float  # radians from the file's axes to the room's, right-handed about up
    up: np.ndarray | None  # (3,) unit vector
    scale: float | None  # metres per unit
    axes: np.ndarray | None  # (3, 3) the model's x, y and z as rows, which have that up and yaw
    name: str | None  # of the scan, if the file has one
    frame: str | None  # as in a `Description`, or `labelcloud.LEVELLED`
    notes: tuple[str, ...] = ()  # what the reader must be told

    @property
    def ids(self) -> list[int]:
        """Each object's `id`. Those without one count on from the highest, or from 0."""
        stated = [one.id for one in self.objects if one.id is not None]
        free = count(max(stated, default=-1) + 1)
        return [next(free) if one.id is None else one.id for one in self.objects]

    @property
    def turned(self) -> int:
        """How many boxes do not lie along the room's axes, and so grow in the model's frame."""
        return sum(not _is_along(one.yaw or 0.0, self.room_yaw) for one in self.objects)

    def model_frame(self, up: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The model's axes (3, 3) as rows in the file's frame, and the boxes' sizes (K, 3) along them.

        A box that is turned against the room becomes the axis-aligned box around it. Sizes stay in the
        file's units. `up` is the file's own if it states one.
        """
        axes = replace(Frame.along(up), yaw=self.room_yaw).axes if self.axes is None else self.axes
        unturned = np.abs(Frame(yaw=-self.room_yaw).axes @ axes)
        file_axes = list(max(permutations(range(3)), key=lambda order: unturned[range(3), order].sum()))
        sizes = []
        for one in self.objects:
            turn = (one.yaw or 0.0) - self.room_yaw
            if _is_along(turn, 0):
                turn = round(turn / QUARTER) * QUARTER
            sizes.append(np.abs(Frame(yaw=turn).axes) @ one.size[file_axes])
        return axes, np.reshape(sizes, (-1, 3))


def read_labels(path: Path, *names: str) -> Labels:
    """Read `{"objects": [{"label", "center", "size", "captions"}]}`, or `describe`'s or labelCloud's JSON.

    Args:
        path: The file.
        *names: What the scan may be called, if the file describes several.

    Example:
        >>> [one.label for one in read_labels(Path("kitchen.json")).objects]
        ['table', 'chair', 'chair']
    """
    content = read_json(path)
    labels = (
        _from_labelcloud(path, content) if labelcloud.wrote(content) else _from_ours(path, content, names)
    )
    for object_id, uses in Counter(labels.ids).items():
        if uses > 1:
            raise InputError(f"{path}: {uses} objects have the id {object_id}. Give each an id of its own")
    return labels


def names_its_scans(path: Path) -> bool:
    """Whether the file says which scan its objects belong to."""
    return not _has_objects(read_json(path))


def _from_ours(path: Path, content: Any, names: Sequence[str]) -> Labels:
    name, entry = _scan_entry(path, content, names)
    if entry.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"{path}: format_version {entry['format_version']!r:.20} needs a newer densecap3d")
    fields = known_fields(path, entry, (*KEYS, *RECORDS))
    check_count(path, len(fields["objects"]), MAX_OBJECTS, "objects")
    objects = [parse_object(f"{path}, object {index}", one) for index, one in enumerate(fields["objects"])]
    scale = optional_number(path, fields, "scale")
    if scale is not None and scale <= 0:
        raise InputError(f"{path}: scale must be a positive number of metres per unit, not {scale}")
    up = _parse_up(path, fields.get("up"))
    axes = _parse_axes(path, fields.get("axes"), up)

    # A box that a person adds to `describe`'s lies along the room, as its neighbours do.
    described = "format_version" in fields
    if axes is None:
        room_yaw = _room_yaw([one.yaw or 0.0 for one in objects if one.yaw is not None or not described])
    else:
        up = axes[2]
        cos, sin, _ = Frame.along(up).axes @ axes[0]
        room_yaw = math.atan2(sin, cos)
    usual_yaw = _room_yaw([one.yaw for one in objects if one.yaw is not None]) if described else 0.0
    objects = [replace(one, yaw=usual_yaw) if one.yaw is None else one for one in objects]
    return Labels(path, objects, room_yaw, up, scale, axes, name, fields.get("frame"))


def _from_labelcloud(path: Path, content: dict[str, Any]) -> Labels:
    """labelCloud keeps only names and boxes, so all else comes from its file of captions."""
    objects = labelcloud.parse_boxes(path, content)
    yaws = [one.yaw or 0.0 for one in objects]
    up = AXES["z"] if any(yaws) else None  # it turns boxes about z
    labels = Labels(path, objects, _room_yaw(yaws), up, None, None, None, None)
    captions_path = labelcloud.captions_path(path)
    if captions_path is None or not captions_path.exists():
        return labels
    captioned = _from_ours(captions_path, read_json(captions_path), [path.stem])
    if captioned.axes is not None or (captioned.up is not None and captioned.up[2] < 1):
        raise InputError(f"{captions_path}: labelCloud's boxes have z up, so give no axes and no other up")
    objects, notes = labelcloud.attach_captions(objects, captioned.objects, captions_path)
    return replace(
        labels, objects=objects, up=AXES["z"], scale=captioned.scale, frame=captioned.frame, notes=notes
    )


def _room_yaw(yaws: Sequence[float]) -> float:
    """That of the boxes' yaws along whose axes they grow least. Quarter turns make no box grow."""
    counts = Counter(yaws)
    candidates = sorted(counts, key=lambda yaw: (-counts[yaw], abs(yaw)))[:360]
    angles = np.array(yaws)
    return min(candidates, key=lambda yaw: np.abs(np.sin(2 * (angles - yaw))).sum().round(6), default=0.0)


def _is_along(yaw: float, room_yaw: float) -> bool:
    return abs(math.remainder(yaw - room_yaw, QUARTER)) <= YAW_TOLERANCE


def _has_objects(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False
    return any(key.strip().lower() == "objects" and isinstance(value, list) for key, value in entry.items())


def _scan_entry(path: Path, content: Any, names: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    if _has_objects(content):
        return None, content
    entries = content.items() if isinstance(content, dict) else ()
    scans = {name: entry for name, entry in entries if _has_objects(entry) or not name.startswith("_")}
    if not scans or not all(map(_has_objects, scans.values())):
        raise OtherLayout(
            f"{path}: has another layout than ours and labelCloud's, so convert it. "
            f'Ours is {{"objects": [{EXAMPLE}]}}'
        )
    name = next((name for name in names if name in scans), next(iter(scans)))
    if len(scans) > 1 and name not in names:
        called = " or ".join(map(repr, dict.fromkeys(names)))
        raise InputError(f"{path}: describes {len(scans):,} scans, and none of them is called {called}")
    return name, scans[name]


def _parse_up(path: Path, up: Any) -> np.ndarray | None:
    if up is None:
        return None
    if isinstance(up, str):
        axis = up.strip().lower().removeprefix("+")
        if axis not in AXES:
            raise InputError(f"{path}: up must be one of {', '.join(AXES)}, or 3 numbers, not {up!r:.60}")
        return AXES[axis]
    vector = numbers(path, "up", up, (3,))
    length = math.hypot(*vector)
    if not 0 < length < math.inf:
        raise InputError(f"{path}: up has no direction")
    return vector / length


def _parse_axes(path: Path, axes: Any, up: np.ndarray | None) -> np.ndarray | None:
    if axes is None:
        return None
    axes = numbers(path, "axes", axes, (3, 3))
    if not np.allclose(axes @ axes.T, np.eye(3), atol=1e-2) or np.linalg.det(axes) < 0:
        raise InputError(f"{path}: axes must be three right-handed unit vectors at right angles")
    if up is not None and Frame.along(up).up != Frame.along(axes[2]).up:
        raise InputError(f"{path}: up and the last row of axes disagree. Remove the one that is wrong")
    return axes
