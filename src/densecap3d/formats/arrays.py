"""The `scannet_data` arrays that Scan2Cap, SpaCap3D and Vote2Cap-DETR export."""

import re
from pathlib import Path
from tokenize import TokenError

import numpy as np

from densecap3d.formats.limits import (
    MAX_ID,
    MAX_OBJECTS,
    MAX_SCAN_BYTES,
    MAX_SCAN_POINTS,
    check_count,
    check_size,
)
from densecap3d.structures.classes import CLASS_OF_NYU40
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Objects, Scan

POINTS, UNALIGNED = "_aligned_vert.npy", "_vert.npy"
INSTANCES, BOXES = "_ins_label.npy", "_aligned_bbox.npy"
ARRAY_NAME = re.compile(r"(.+?)_(?:(?:aligned_)?(?:vert|bbox)|(?:ins|sem)_label)\.npy")
"""Matches any of a scan's six files, with the scan's name as group 1."""

TOLERANCE = 0.01
"""Metres by which the files of one export may disagree."""


def read_arrays(folder: Path, name: str) -> Scan:
    """One aligned scan, with normals if `_vert.npy` is there and objects if its labels are."""
    path, unaligned, instances, boxes = (
        folder / (name + end) for end in (POINTS, UNALIGNED, INSTANCES, BOXES)
    )
    vertices = _load_vertices(path)
    xyz, rgb = vertices[:, :3].astype(np.float32), vertices[:, 3:6]
    if rgb.min() < 0 or rgb.max() > 255 or (rgb.max() <= 1 and (rgb % 1).any()):
        raise InputError(f"{path}: colours must run from 0 to 255, not from {rgb.min():g} to {rgb.max():g}")
    normals = _aligned_normals(unaligned, xyz) if unaligned.exists() else None
    labels = _read_labels(instances, boxes, xyz) if instances.exists() and boxes.exists() else (None, None)
    return Scan(name, xyz, np.rint(rgb).astype(np.uint8), normals, None, *labels, aligned=True)


def read_boxes(path: Path) -> Objects:
    """The objects of an `_aligned_bbox.npy` file."""
    boxes = _load(path, MAX_OBJECTS)
    try:
        return objects_from_boxes(boxes)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def objects_from_boxes(boxes: np.ndarray) -> Objects:
    """Objects from (K, 8) rows of centre, size, NYU40 id and object id, without walls, floor and ceiling."""
    if boxes.size == 0:
        boxes = np.empty((0, 8))
    if boxes.ndim != 2 or boxes.shape[1] != 8:
        raise InputError(f"boxes need 8 columns (centre, size, NYU40 id, object id), not shape {boxes.shape}")
    ids = boxes[:, 6:]
    if (boxes[:, 3:] < 0).any() or (ids % 1).any() or (ids > (len(CLASS_OF_NYU40) - 1, MAX_ID)).any():
        raise InputError("a box has a negative size, an unknown NYU40 id or an invalid object id")
    label = CLASS_OF_NYU40[ids[:, 0].astype(np.int64)]
    boxes, label = boxes[label >= 0], label[label >= 0]
    if len(np.unique(boxes[:, 7])) < len(boxes):
        raise InputError("two boxes have the same object id")
    center, size = boxes[:, :3].astype(np.float32), boxes[:, 3:6].astype(np.float32)
    return Objects(center, size, label, boxes[:, 7].astype(np.int64))


def _load(path: Path, max_rows: int) -> np.ndarray:
    check_size(path, MAX_SCAN_BYTES)
    try:
        mapped = np.lib.format.open_memmap(path, mode="r")  # reads the header alone, and never a pickle
    except (ValueError, OverflowError, SyntaxError, TypeError, TokenError) as error:
        raise InputError(f"{path}: cut short or not a NumPy array of numbers ({error})") from None
    if mapped.dtype.kind not in "fiu" or mapped.ndim == 0:
        raise InputError(f"{path}: not an array of numbers")
    check_count(path, len(mapped), max_rows, "rows")
    array = np.array(mapped)
    if not np.isfinite(array).all():
        raise InputError(f"{path}: some values are not finite")
    return array


def _load_vertices(path: Path) -> np.ndarray:
    vertices = _load(path, MAX_SCAN_POINTS)
    if vertices.shape[1:] not in ((6,), (9,)) or len(vertices) == 0:
        raise InputError(f"{path}: expected rows of xyz, colour and normal, not shape {vertices.shape}")
    return vertices


def _aligned_normals(path: Path, xyz: np.ndarray) -> np.ndarray | None:
    """The exports align the points but not their normals, so find the rotation and apply it."""
    vertices = _load_vertices(path)
    if len(vertices) == len(xyz):
        before, after = (
            points - points.mean(0) for points in (vertices[:, :3].astype(float), xyz.astype(float))
        )
        u, _, vt = np.linalg.svd(before.T @ after)
        rotation = u * (1, 1, np.linalg.det(u @ vt)) @ vt
        if np.abs(before @ rotation - after).max() < TOLERANCE:
            return (vertices[:, 6:] @ rotation).astype(np.float32) if vertices.shape[1] == 9 else None
    raise InputError(f"{path}: its rows are not those of {POINTS}; export the scan again")


def _read_labels(instances: Path, boxes: Path, xyz: np.ndarray) -> tuple[Objects | None, np.ndarray | None]:
    labels, objects = _load(instances, MAX_SCAN_POINTS), read_boxes(boxes)
    if labels.shape != (len(xyz),):
        raise InputError(f"{instances}: shape {labels.shape} does not label {len(xyz):,} points")
    if labels.min() < 0 or labels.max() > MAX_ID + 1:
        raise InputError(f"{instances}: labels must be an object's id plus 1, or 0")
    if not labels.any() and not len(objects):  # how test scans are exported
        return None, None
    point_object_id = labels.astype(np.int32) - 1
    slots = box_slots(objects, point_object_id)
    points, slots = xyz[slots >= 0], slots[slots >= 0]
    if (np.abs(points - objects.center[slots]) > objects.size[slots] / 2 + TOLERANCE).any():
        raise InputError(
            f"{boxes}: the boxes do not enclose their objects' points. They are unaligned, or the scan's "
            "files come from different exports; export it again with batch_load_scannet_data.py"
        )
    return objects, point_object_id


def box_slots(objects: Objects, object_ids: np.ndarray) -> np.ndarray:
    """The row in `objects` of each id, or -1 if it has no box."""
    table = np.full(objects.object_id.max(initial=-1) + 3, -1)
    table[objects.object_id + 1] = np.arange(len(objects))
    return table.take(object_ids + 1, mode="clip")
