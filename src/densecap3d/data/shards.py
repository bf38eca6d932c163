"""One prepared scan as an HDF5 file that carries its own checksum."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from xxhash import xxh3_128_hexdigest

from densecap3d.formats.atomic import atomic_path
from densecap3d.formats.limits import MAX_SCAN_BYTES, check_size
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Objects, Scan

FORMAT = 1
"""Raise it when the layout changes, or when the same sources would now give other values."""

CHECKSUM_BYTES = 32


class Shard(NamedTuple):
    """The kept points of a scan with all its boxes, and what is known of the whole scan."""

    scan: Scan
    rows: np.ndarray  # (N,) ascending: each point's row in the source
    source_points: int
    points_xxh3: str | None = None  # `hash_points` of the whole scan, if it was stored
    dropped: Sequence[int] = ()  # ids of the objects that have no box since their class is not used


def hash_points(xyz: np.ndarray) -> str:
    """A hash of (N, 3) positions as float32."""
    return xxh3_128_hexdigest(np.ascontiguousarray(xyz, np.float32).data)


def write_shard(path: Path, shard: Shard) -> None:
    """Store a shard."""
    scan = shard.scan
    per_point = {
        "xyz": scan.xyz,
        "rgb": scan.rgb,
        "normals": scan.normals,
        "point_object_id": scan.point_object_id,
    }
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        file.attrs.update(format=FORMAT, name=scan.name, source_points=shard.source_points)
        if shard.points_xxh3:
            file.attrs["points_xxh3"] = shard.points_xxh3
        if shard.dropped:
            file["dropped"] = shard.dropped
        file["rows"] = shard.rows.astype(np.int32)
        for name, values in per_point.items():
            if values is not None:
                file[name] = values
        if (objects := scan.objects) is not None:
            file["boxes"] = np.column_stack([objects.center, objects.size, objects.label, objects.object_id])
    write_checked(path, image.getvalue())


def read_shard(path: Path) -> Shard:
    """Read a whole shard. No file stays open."""
    with h5py.File(io.BytesIO(read_checked(path))) as file:
        if (version := file.attrs["format"]) > FORMAT:
            raise InputError(f"{path}: shard format {version} needs a newer densecap3d")
        name, source_points = file.attrs["name"], int(file.attrs["source_points"])
        points_xxh3 = file.attrs.get("points_xxh3")
        data: dict[str, Any] = {key: _read_dataset(file, key) for key in file}
    objects = None
    if (boxes := data.pop("boxes", None)) is not None:
        center, size = boxes[:, :3].astype(np.float32), boxes[:, 3:6].astype(np.float32)
        objects = Objects(center, size, boxes[:, 6].astype(np.int64), boxes[:, 7].astype(np.int64))
    rows, dropped = data.pop("rows"), [int(object_id) for object_id in data.pop("dropped", ())]
    scan = Scan(name, objects=objects, aligned=objects is not None, **data)
    return Shard(scan, rows, source_points, points_xxh3, dropped)


def _read_dataset(file: h5py.File, name: str) -> np.ndarray:
    """`file[name][()]` without h5py's wrappers, which take longer than the data."""
    dataset = h5py.h5d.open(file.id, name.encode())
    values = np.empty(dataset.shape, dataset.dtype)
    dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
    return values


def write_checked(path: Path, content: bytes) -> None:
    """Write atomically, with a checksum at the end, where HDF5 tools ignore it."""
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        file.writelines([content, xxh3_128_hexdigest(content).encode()])


def read_checked(path: Path) -> bytes:
    """The content of a file from `write_checked`, if it is whole."""
    check_size(path, MAX_SCAN_BYTES)
    with path.open("rb") as file:
        content, checksum = file.read(max(path.stat().st_size - CHECKSUM_BYTES, 0)), file.read()
    if xxh3_128_hexdigest(content).encode() != checksum:
        remedy = "Run again to rebuild it"
        try:
            os.utime(path)  # a new time makes the next start check the file, and not trust the index
        except OSError:
            remedy = "Delete it and run again to rebuild it"
        raise InputError(f"{path}: this cache file is damaged. {remedy}")
    return content
