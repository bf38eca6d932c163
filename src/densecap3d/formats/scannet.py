"""One scan of ScanNet's raw release, and its label map."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from densecap3d.formats.arrays import objects_from_boxes
from densecap3d.formats.limits import MAX_OBJECTS, check_count
from densecap3d.formats.mesh import read_mesh, vertex_normals
from densecap3d.formats.textfiles import parse_id, read_json, read_table, read_text
from densecap3d.structures.classes import CLASS_OF_NYU40
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Objects, Scan

MESH, INFO = "_vh_clean_2.ply", ".txt"
SEGMENTS, GROUPS = "_vh_clean_2.0.010000.segs.json", ".aggregation.json"
LABEL_MAP = "scannetv2-labels.combined.tsv"

LabelMap = Mapping[str, int]
"""The NYU40 id of each lower-case raw category."""


def read_label_map(path: Path) -> LabelMap:
    """Read ids and not class names, which copies of the table spell differently."""
    label_map: dict[str, int] = {}
    for where, row in read_table(path, ("raw_category", "nyu40id")):
        if not row["raw_category"]:
            continue
        nyu40_id = parse_id(row["nyu40id"], where, "nyu40id")
        if nyu40_id >= len(CLASS_OF_NYU40):
            raise InputError(f"{where}: {nyu40_id} is not an NYU40 id")
        if label_map.setdefault(row["raw_category"].lower(), nyu40_id) != nyu40_id:
            raise InputError(f"{where}: {row['raw_category']!r} is listed twice, with different ids")
    if not label_map:
        raise InputError(f"{path}: holds no labels")
    return label_map


def read_raw(folder: Path, name: str, label_map: LabelMap | None, *, normals: bool = True) -> Scan:
    """The aligned mesh vertices of a scan, with its objects if a label map is given."""
    xyz, rgb, faces = read_mesh(folder / (name + MESH))
    info = folder / (name + INFO)
    matrix = _read_alignment(info) if label_map is not None or info.exists() else None
    if matrix is not None:
        xyz = (xyz @ matrix[:3, :3].T + matrix[:3, 3]).astype(np.float32)
    elif label_map is not None:
        raise InputError(f"{info}: has no axisAlignment line, which the boxes of a labelled scan depend on")
    directions = vertex_normals(xyz, faces) if normals and len(faces) else None
    if label_map is None:
        return Scan(name, xyz, rgb, directions)
    segments = _read_segments(folder / (name + SEGMENTS), len(xyz))
    point_object_id, nyu40_ids = _read_groups(folder / (name + GROUPS), segments, label_map)
    return Scan(name, xyz, rgb, directions, None, _enclose(xyz, point_object_id, nyu40_ids), point_object_id)


def _read_alignment(path: Path) -> np.ndarray | None:
    line = re.search(r"^\s*axisAlignment\s*=(.*)", read_text(path), re.MULTILINE | re.IGNORECASE)
    if not line:
        return None
    try:
        matrix = np.array(line[1].split(), float).reshape(4, 4)
    except ValueError:
        raise InputError(f"{path}: axisAlignment is not 16 numbers") from None
    rotation = matrix[:3, :3]
    rigid = np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-2) and np.allclose(matrix[3], (0, 0, 0, 1))
    if not (rigid and np.isfinite(matrix).all()):
        raise InputError(f"{path}: axisAlignment is not a rotation and a translation, row by row")
    return matrix


def _read_segments(path: Path, vertices: int) -> np.ndarray:
    content = read_json(path)
    try:
        segments = np.array(content["segIndices"], np.int64)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise InputError(f"{path}: has no segIndices list of whole numbers") from None
    if segments.shape != (vertices,):
        raise InputError(f"{path}: {segments.size:,} segment ids for a mesh of {vertices:,} vertices")
    return segments


def _read_groups(path: Path, segments: np.ndarray, label_map: LabelMap) -> tuple[np.ndarray, dict[int, int]]:
    """Each vertex's object id (N,) and each object's NYU40 id. A later group takes shared segments."""
    content = read_json(path)
    try:
        groups = [
            (group["objectId"], group["label"].strip().lower(), [int(index) for index in group["segments"]])
            for group in content["segGroups"]
        ]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise InputError(f"{path}: expected segGroups, each with objectId, label and segments") from None
    check_count(path, len(groups), MAX_OBJECTS, "objects")
    if unknown := sorted({label for _, label, _ in groups} - label_map.keys()):
        raise InputError(f"{path}: unknown label {', '.join(map(repr, unknown))}; add it to {LABEL_MAP}")
    owners, nyu40_ids = {}, {}
    for value, label, members in groups:
        object_id = parse_id(value, path, "objectId")
        owners.update(dict.fromkeys(members, object_id))
        nyu40_ids[object_id] = label_map[label]
    used, inverse = np.unique(segments, return_inverse=True)
    if strays := owners.keys() - set(used.tolist()):
        raise InputError(
            f"{path}: segment {min(strays)} is not in {SEGMENTS}; the files do not belong together"
        )
    return np.array([owners.get(index, -1) for index in used.tolist()], np.int32)[inverse], nyu40_ids


def _enclose(xyz: np.ndarray, point_object_id: np.ndarray, nyu40_ids: dict[int, int]) -> Objects:
    """The box around each object that has vertices."""
    order = point_object_id.argsort(kind="stable")
    ids, starts = np.unique(point_object_id[order], return_index=True)
    points = xyz.take(order, axis=0)
    low, high = np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)
    classes = [nyu40_ids.get(object_id, 0) for object_id in ids.tolist()]
    return objects_from_boxes(np.column_stack([(low + high) / 2, high - low, classes, ids])[ids >= 0])
