"""From a source's scan to its shard: check it, keep some points, and fill in what it lacks."""

import logging
from typing import Any

import numpy as np

from densecap3d.data.checks import MARGIN, check_boxes
from densecap3d.data.classes import relabel
from densecap3d.data.sampling import generator
from densecap3d.data.shards import Shard, hash_points
from densecap3d.data.source import Source, blame
from densecap3d.formats.limits import MAX_ID, MAX_OBJECTS, MAX_SCAN_POINTS, check_count
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import FLOOR_QUANTILE, Objects, Scan

log = logging.getLogger(__name__)


def read_checked_scan(source: Source, name: str) -> Scan:
    """A source's scan in the cache's types, if it keeps the contract."""

    def checked(field: str, values: Any, shape: tuple[int, ...], kind: type, *limits: int) -> Any:
        """`limits` are the least and the greatest of whole numbers."""
        if values is None:
            return None
        values = np.asarray(values)
        if values.shape != shape and (values.size or shape[0]):
            raise InputError(f"{name}: {field} has shape {values.shape}, not {shape}")
        if not np.isfinite(values).all():
            raise InputError(f"{name}: some of {field} is not finite")
        if limits and values.size:
            fractions = values.dtype.kind == "f" and (values % 1).any()
            if fractions or values.min() < limits[0] or values.max() > limits[1]:
                raise InputError(f"{name}: {field} must be whole numbers from {limits[0]} to {limits[1]:,}")
        return values.astype(kind, copy=False).reshape(shape)

    with blame(name):
        scan = source.read(name)
        if not (points := len(scan.xyz)):
            raise InputError(f"{name}: has no points")
        check_count(name, points, MAX_SCAN_POINTS, "points")
        if scan.multiview is not None:
            raise InputError(
                f"{name}: multiview features are not cached; give their file as --data.multiview"
            )
        if (objects := scan.objects) is not None:
            check_count(name, count := len(objects), MAX_OBJECTS, "objects")
            objects = Objects(
                checked("center", objects.center, (count, 3), np.float32),
                checked("size", objects.size, (count, 3), np.float32),
                checked("label", objects.label, (count,), np.int64, 0, len(source.classes) - 1),
                checked("object_id", objects.object_id, (count,), np.int64, 0, MAX_ID),
            )
            if (objects.size < 0).any() or len(np.unique(objects.object_id)) < count:
                raise InputError(f"{name}: a box has a negative size, or two have the same object id")
        scan = Scan(
            name,
            checked("xyz", scan.xyz, (points, 3), np.float32),
            checked("rgb", scan.rgb, (points, 3), np.uint8, 0, 255),
            checked("normals", scan.normals, (points, 3), np.float32),
            objects=objects,
            point_object_id=checked("point_object_id", scan.point_object_id, (points,), np.int32, -1, MAX_ID),
        )
    if objects is not None and scan.point_object_id is None:  # so the boxes were not measured from the points
        pairs = zip(objects.object_id, objects.label, strict=True)
        names = [f"object {object_id} ({source.classes[label]})" for object_id, label in pairs]
        for warning in check_boxes(name, scan.xyz, objects.center, objects.size, names):
            log.warning("%s", warning)
    return scan


def prepare_shard(scan: Scan, source: Source, classes: tuple[str, ...], points: int) -> Shard:
    """At most so many points of a scan, always the same ones, and its boxes labelled by `classes`."""
    total = len(scan.xyz)
    rows = np.sort(
        generator("kept", scan.name).choice(total, min(total, points), replace=False, shuffle=False)
    )
    rgb, normals, owners = (
        None if values is None else values.take(rows, axis=0)
        for values in (scan.rgb, scan.normals, scan.point_object_id)
    )
    xyz, objects = scan.xyz.take(rows, axis=0), scan.objects
    dropped: list[int] = []
    if objects is not None:
        if owners is None:
            owners = smallest_boxes(xyz, objects)
        objects, dropped = relabel(objects, source.classes, classes)
    if source.estimates_normals:
        from densecap3d.geometry.normals import estimate_normals, face_the_room  # SciPy is slow to import

        floor = float(np.quantile(xyz[:, 2], FLOOR_QUANTILE))
        if normals is None or not face_the_room(xyz, normals, floor):
            normals = estimate_normals(xyz, floor)
    kept = Scan(scan.name, xyz, rgb, normals, objects=objects, point_object_id=owners)
    return Shard(kept, rows, total, hash_points(scan.xyz), dropped)


def smallest_boxes(xyz: np.ndarray, objects: Objects) -> np.ndarray:
    """(N,) the id of the smallest box around each point, or -1."""
    owners = np.full(len(xyz), -1, np.int32)
    columns, reach = np.ascontiguousarray(xyz.T), objects.size / 2 + MARGIN
    for row in np.argsort(-reach.prod(1), kind="stable"):
        inside = (np.abs(columns - objects.center[row, :, None]) <= reach[row, :, None]).all(0)
        owners[inside] = objects.object_id[row]
    return owners
