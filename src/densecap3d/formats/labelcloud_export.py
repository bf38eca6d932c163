"""Writing a described scan as a folder in which labelCloud opens it, and from which we train."""

import colorsys
import json
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured

from densecap3d.formats.atomic import atomic_path
from densecap3d.formats.descriptions import FORMAT_VERSION, object_entry
from densecap3d.formats.labelcloud import (
    CAPTIONS,
    CLASSES_FILE,
    CLOUD_ENDINGS,
    CLOUDS,
    DEGREES,
    LABELS,
    LEVELLED,
    MAX_RADIANS,
)
from densecap3d.formats.mesh import GENERATED
from densecap3d.formats.textfiles import read_json
from densecap3d.geometry.frame import Frame
from densecap3d.geometry.parts import floor_middle
from densecap3d.geometry.thinning import usable_rows
from densecap3d.structures.detections import DescribedObject, Description
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Scan

FAR = 1000
"""Metres from the origin beyond which a scan is moved there, as single precision would blur it."""


def write_labelcloud(folder: Path, source: Path, description: Description, classes: Iterable[str]) -> None:
    """Add the scan that was read from `source`, and its boxes, to the folder. No file of a scan is replaced.

    labelCloud turns boxes about z and moves them in steps of 0.03, so its copy of the scan is level, with z
    up and in metres. A scan that is so already keeps its frame.
    """
    scan = description.scan
    in_place = source.parent.resolve() == (folder / CLOUDS).resolve()
    cloud_path = source if in_place else folder / CLOUDS / f"{scan.name}.ply"
    label_path = folder / LABELS / f"{scan.name}.json"
    captions_path = folder / CAPTIONS / f"{scan.name}.json"
    for path in (label_path, captions_path, cloud_path):
        if path.exists() and not (in_place and path == source):
            raise InputError(f"{path}: exists, and may hold corrections. Remove it, or choose another --out")

    rows = usable_rows(scan.xyz, math.inf)
    frame = replace(Frame.along(description.up), scale=description.scale)
    middle = floor_middle(frame.to_model(scan.xyz[rows]))
    if np.abs(middle).max() > FAR:
        frame = replace(frame, origin=frame.to_file(middle))
    unmoved = np.allclose(frame.axes * frame.scale, np.eye(3)) and not frame.origin.any()
    if in_place and not (unmoved and source.suffix in CLOUD_ENDINGS):
        raise InputError(f"{source}: labelCloud needs a level PLY copy of it in metres. Choose another --out")
    objects = [_in_frame(found, frame) for found in description]

    labels = {
        "folder": CLOUDS,
        "filename": cloud_path.name,
        "path": f"{CLOUDS}/{cloud_path.name}",
        "objects": [_box(found) for found in objects],
    }
    captions = {
        "format_version": FORMAT_VERSION,
        "frame": None if unmoved else LEVELLED,
        "scale": 1.0,
        "objects": [object_entry(found) for found in objects],
    }
    classes_path = folder / LABELS / CLASSES_FILE
    settings = _with_classes(classes_path, [*classes, *(found.label for found in objects)])
    if not in_place:
        with atomic_path(cloud_path) as scratch:
            scratch.write_bytes(_ply(scan, rows, frame))
    for path, content in ((classes_path, settings), (captions_path, captions), (label_path, labels)):
        with atomic_path(path) as scratch:
            # labelCloud's files stay ASCII, so that they read alike under any system's encoding.
            text = json.dumps(content, indent=2, ensure_ascii=path != captions_path)
            scratch.write_text(text + "\n", encoding="utf-8")


def _in_frame(found: DescribedObject, frame: Frame) -> DescribedObject:
    """The object in a frame that is level but not turned, so that its yaw stays the same."""
    size = np.abs(Frame(frame.up).axes) @ found.size * frame.scale
    center = frame.to_model(found.center)
    return replace(found, center=tuple(center.tolist()), size=tuple(size.tolist()), corners=())


def _box(found: DescribedObject) -> dict[str, Any]:
    degrees = math.degrees(found.yaw) % 360
    if 0 < degrees <= MAX_RADIANS:
        degrees += 180  # the same box, at an angle that cannot be taken for radians
    return {
        "name": found.label,
        "centroid": dict(zip("xyz", found.center, strict=True)),
        "dimensions": dict(zip(("length", "width", "height"), found.size, strict=True)),
        "rotations": {"x": 0, "y": 0, "z": degrees},
    }


def _with_classes(path: Path, names: Iterable[str]) -> dict[str, Any]:
    """labelCloud's settings, as the folder has them or new, with a class for each name."""
    new: Any = {"classes": [], "default": 0, "type": "object_detection", "format": DEGREES}
    settings = read_json(path) if path.exists() else new
    try:
        known = {one["name"] for one in settings["classes"]}
        first_id = max((one["id"] for one in settings["classes"]), default=-1) + 1
        label_format = settings["format"]
    except (KeyError, TypeError):
        raise InputError(f"{path}: is not labelCloud's list of classes") from None
    if label_format != DEGREES:
        raise InputError(f"{path}: its format is not {DEGREES}, which we write. Choose another --out")
    missing = [name for name in dict.fromkeys(names) if name not in known]
    for class_id, name in enumerate(missing, first_id):
        rgb = colorsys.hsv_to_rgb(class_id * 0.618 % 1, 0.7, 0.95)  # the golden ratio keeps hues apart
        color = "#" + bytes(int(255 * value) for value in rgb).hex()
        settings["classes"].append({"name": name, "id": class_id, "color": color})
    return settings


def _ply(scan: Scan, rows: np.ndarray, frame: Frame) -> bytes:
    """These points of the scan in the frame, with their normals and colours, as a binary PLY file."""
    columns = [frame.to_model(scan.xyz[rows])]
    properties = dict.fromkeys("xyz", "float")
    if scan.normals is not None:
        columns.append(scan.normals[rows] @ frame.axes.T)
        properties |= dict.fromkeys(("nx", "ny", "nz"), "float")
    if scan.rgb is not None:
        columns.append(scan.rgb[rows])
        properties |= dict.fromkeys(("red", "green", "blue"), "uchar")
    header = ["ply", "format binary_little_endian 1.0"]
    if scan.generated:
        header.append(GENERATED)
    header += [
        f"element vertex {len(rows)}",
        *(f"property {kind} {name}" for name, kind in properties.items()),
    ]
    row_type = np.dtype([(name, "<f4" if kind == "float" else "u1") for name, kind in properties.items()])
    body = unstructured_to_structured(np.hstack(columns, dtype=np.float32), row_type).tobytes()
    return "\n".join([*header, "end_header\n"]).encode() + body
