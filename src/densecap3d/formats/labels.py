"""A scan's labelled boxes as JSON: written by hand, or by `describe` and then corrected."""

import math
import re
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

import numpy as np

from densecap3d.formats.limits import MAX_CAPTION_CHARACTERS, MAX_OBJECTS, check_count
from densecap3d.formats.textfiles import read_json
from densecap3d.geometry.frame import Frame
from densecap3d.structures.errors import InputError

FORMAT_VERSION = 1
AXES = {sign + name: int(f"{sign}1") * np.eye(3)[k] for sign in ("", "-") for k, name in enumerate("xyz")}


@dataclass(frozen=True)
class Labels:
    """K objects in their scan's own frame and units, and what the file says of that frame."""

    labels: list[str]
    captions: list[list[str]]  # each object's, as prose
    center: np.ndarray  # (K, 3)
    size: np.ndarray  # (K, 3) along the file's axes, before the turn by `yaw`
    yaw: np.ndarray  # (K,) radians, right-handed about `up`
    wall_yaw: float  # that of the room, and of every box that `describe` wrote
    up: np.ndarray | None  # (3,) unit vector
    scale: float | None  # metres per unit
    axes: np.ndarray | None  # (3, 3) the model's x, y and z as rows; overrules `up` and `wall_yaw`
    name: str | None  # of the scan, if the file has one
    frame: str | None  # as in a `Description`

    def stated_up(self, default: np.ndarray | None = None) -> np.ndarray:
        """(3,) the file's up, or else `default`, or else z."""
        stated = (None if self.axes is None else self.axes[2], self.up, default, AXES["z"])
        return next(axis for axis in stated if axis is not None)

    def model_frame(self, default_up: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The model's axes (3, 3) as rows in the file's frame, and the boxes' sizes (K, 3) along them.

        A box that is turned against the walls becomes the axis-aligned box around it.
        Sizes stay in the file's units. `default_up` serves if the file names no up axis, and after it z.
        """
        up, yaw = self.stated_up(default_up), self.wall_yaw
        if self.axes is None:
            level = np.eye(3)[int(abs(up[0]) > 0.7)]
            x = _unit(level - (level @ up) * up)
            axes = _turn(yaw) @ np.array([x, np.cross(up, x), up])
        else:
            axes = self.axes
            cos, sin, _ = Frame.along(up).axes @ axes[0]
            yaw = math.atan2(sin, cos)
        unturned = np.abs(_turn(-yaw) @ axes)
        order = max(permutations(range(3)), key=lambda order: unturned[range(3), order].sum())
        turns = np.array([_turn(own - yaw) for own in self.yaw]).reshape(-1, 3, 3)
        return axes, np.einsum("kij,kj->ki", np.abs(turns), self.size[:, order])


class _Object(NamedTuple):
    label: str
    captions: list[str]
    center: np.ndarray
    size: np.ndarray
    yaw: float | None


def read_labels(path: Path, *names: str) -> Labels:
    """Read `{"objects": [{"label", "center", "size", "captions"}]}`, or the JSON of `describe`.

    Args:
        path: The file.
        *names: What the scan may be called, if the file describes several.

    Example:
        >>> read_labels(Path("kitchen.json")).labels
        ['table', 'chair', 'chair']
    """
    name, scan = _scan_entry(path, read_json(path), names)
    if scan.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"{path}: format_version {scan['format_version']!r:.20} needs a newer densecap3d")
    check_count(path, len(scan["objects"]), MAX_OBJECTS, "objects")
    rows = [_object(f"{path}, object {index}", _fields(found)) for index, found in enumerate(scan["objects"])]
    yaws = [row.yaw for row in rows if row.yaw is not None]
    wall_yaw, described = mode(yaws or [0.0]), "format_version" in scan
    if not described and yaws.count(wall_yaw) < len(rows):
        wall_yaw = 0.0
    return Labels(
        [row.label for row in rows],
        [row.captions for row in rows],
        np.array([row.center for row in rows]).reshape(-1, 3),
        np.array([row.size for row in rows]).reshape(-1, 3),
        np.array([wall_yaw if row.yaw is None else row.yaw for row in rows]),
        wall_yaw,
        *_frame(path, scan),
        name,
        scan.get("frame"),
    )


def names_its_scans(path: Path) -> bool:
    """Whether the file says which scan its objects belong to."""
    return not _has_objects(read_json(path))


def _has_objects(entry: Any) -> bool:
    return isinstance(_fields(entry).get("objects"), list)


def _fields(entry: Any) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}


def _scan_entry(path: Path, content: Any, names: tuple[str, ...]) -> tuple[str | None, dict[str, Any]]:
    if _has_objects(content):
        return None, _fields(content)
    if not (isinstance(content, dict) and content and all(map(_has_objects, content.values()))):
        raise InputError(f'{path}: expected {{"objects": [...]}}, or what `densecap3d describe --out` writes')
    name = next((name for name in names if name in content), next(iter(content)))
    if len(content) > 1 and name not in names:
        called = " or ".join(map(repr, dict.fromkeys(names)))
        raise InputError(f"{path}: describes {len(content):,} scans, and none of them is called {called}")
    return name, _fields(content[name])


def _frame(path: Path, scan: dict[str, Any]) -> tuple[np.ndarray | None, float | None, np.ndarray | None]:
    up, scale, axes = (scan.get(key) for key in ("up", "scale", "axes"))
    if up is not None:
        up = _numbers(path, "up", AXES.get(up, up) if isinstance(up, str) else up, (3,))
        if not up.any():
            raise InputError(f"{path}: up has no direction")
        up = _unit(up)
    if scale is not None and not (scale := float(_numbers(path, "scale", scale, ()))) > 0:
        raise InputError(f"{path}: scale must be a positive number of metres per unit, not {scale}")
    if axes is not None:
        axes = _numbers(path, "axes", axes, (3, 3))
        if not np.allclose(axes @ axes.T, np.eye(3), atol=1e-2) or np.linalg.det(axes) < 0:
            raise InputError(f"{path}: axes must be three right-handed unit vectors at right angles")
    return up, scale, axes


def _object(where: str, found: dict[str, Any]) -> _Object:
    if not isinstance(label := found.get("label"), str) or not label.strip():
        raise InputError(f'{where}: expected a label, as in {{"label": "chair", "center": ..., "size": ...}}')
    if re.search(r"[\x00-\x1f\x7f-\x9f]", label := " ".join(label.split())):
        raise InputError(f"{where}: the label {label!r:.60} holds a control character")
    center, size = (_numbers(where, key, found.get(key), (3,)) for key in ("center", "size"))
    if (size < 0).any():
        raise InputError(f"{where}: its size is negative")
    yaw = None if found.get("yaw") is None else float(_numbers(where, "yaw", found["yaw"], ()))
    if yaw is not None and abs(yaw) > math.tau:
        raise InputError(f"{where}: yaw is in radians, so it cannot be {yaw:g}")
    captions: list[Any] = []
    for given in (found.get("caption"), found.get("captions")):
        captions += given if isinstance(given, list) else [] if given is None else [given]
    if not all(isinstance(text, str) for text in captions):
        raise InputError(f"{where}: each caption must be one text in quotes")
    check_count(where, max(map(len, captions), default=0), MAX_CAPTION_CHARACTERS, "characters in a caption")
    return _Object(label, [text for text in captions if text.strip()], center, size, yaw)


def _numbers(where: Path | str, key: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    try:
        numbers = np.array(value, float)
        if numbers.shape == shape and np.isfinite(numbers).all():
            return numbers
    except (ValueError, TypeError, OverflowError):
        pass
    expected = f"{' x '.join(map(str, shape))} numbers" if shape else "a number"
    raise InputError(f"{where}: {key} must be {expected}, not {value!r:.60}")


def _turn(yaw: float) -> np.ndarray:
    cos, sin = math.cos(yaw), math.sin(yaw)
    return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)
