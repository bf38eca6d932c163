"""One scan of ScanNet's raw release, and its label map."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from densecap3d.formats.limits import MAX_OBJECTS, check_count
from densecap3d.formats.mesh import read_mesh, vertex_normals
from densecap3d.formats.textfiles import parse_id, read_json, read_table, read_text
from densecap3d.structures.classes import CLASS_OF_NYU40, OTHERS, SCANNET200
from densecap3d.structures.errors import InputError
from densecap3d.structures.scan import Objects, Scan

MESH, INFO = "_vh_clean_2.ply", ".txt"
SEGMENTS, GROUPS = "_vh_clean_2.0.010000.segs.json", ".aggregation.json"
LABEL_MAP = "scannetv2-labels.combined.tsv"


class LabelMap(NamedTuple):
    """What each lower-case raw category stands for."""

    nyu40: dict[str, int]
    label: dict[str, int]  # its class index, or -1 if it gets no box


def read_label_map(path: Path, *, scannet200: bool = False) -> LabelMap:
    """The label map for ScanRefer's classes, or for ScanNet200.

    It reads NYU40 ids and not their names, which copies of the table spell differently.
    """
    nyu40: dict[str, int] = {}
    rows = {}
    for where, row in read_table(path, ("raw_category", "nyu40id", *(("id", "category") * scannet200))):
        if not (raw := row["raw_category"].lower()):
            continue
        nyu40_id = parse_id(row["nyu40id"], where, "nyu40id")
        if nyu40_id >= len(CLASS_OF_NYU40):
            raise InputError(f"{where}: {nyu40_id} is not an NYU40 id")
        if nyu40.setdefault(raw, nyu40_id) != nyu40_id:
            raise InputError(f"{where}: {row['raw_category']!r} is listed twice, with different ids")
        rows[raw] = row
    if not nyu40:
        raise InputError(f"{path}: holds no labels")
    label = {raw: int(CLASS_OF_NYU40[nyu40_id]) for raw, nyu40_id in nyu40.items()}
    if scannet200:  # a class is all the rows that share the id of its category
        index = {name: number for number, name in enumerate(SCANNET200)}
        of_id = {
            row["id"]: index[name] for row in rows.values() if (name := row["category"].lower()) in index
        }
        label = {raw: of_id.get(rows[raw]["id"], -1 if label[raw] < 0 else index[OTHERS]) for raw in rows}
    return LabelMap(nyu40, label)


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
        return Scan(name, xyz, rgb, directions, aligned=matrix is not None)
    segments = _read_segments(folder / (name + SEGMENTS), len(xyz))
    point_object_id, names = _read_groups(folder / (name + GROUPS), segments, label_map)
    labels = {object_id: label_map.label[category] for object_id, category in names.items()}
    objects = _enclose(xyz, point_object_id, labels)
    return Scan(name, xyz, rgb, directions, None, objects, point_object_id, aligned=True, object_names=names)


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


def _read_groups(path: Path, segments: np.ndarray, label_map: LabelMap) -> tuple[np.ndarray, dict[int, str]]:
    """Each vertex's object id (N,) and each object's raw category. A later group takes shared segments."""
    content = read_json(path)
    try:
        groups = [
            (group["objectId"], group["label"].strip().lower(), [int(index) for index in group["segments"]])
            for group in content["segGroups"]
        ]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise InputError(f"{path}: expected segGroups, each with objectId, label and segments") from None
    check_count(path, len(groups), MAX_OBJECTS, "objects")
    if unknown := sorted({label for _, label, _ in groups} - label_map.label.keys()):
        raise InputError(f"{path}: unknown label {', '.join(map(repr, unknown))}; add it to {LABEL_MAP}")
    owners, names = {}, {}
    for value, label, members in groups:
        object_id = parse_id(value, path, "objectId")
        owners.update(dict.fromkeys(members, object_id))
        names[object_id] = label
    used, inverse = np.unique(segments, return_inverse=True)
    if strays := owners.keys() - set(used.tolist()):
        raise InputError(
            f"{path}: segment {min(strays)} is not in {SEGMENTS}; the files do not belong together"
        )
    return np.array([owners.get(index, -1) for index in used.tolist()], np.int32)[inverse], names


def _enclose(xyz: np.ndarray, point_object_id: np.ndarray, labels: dict[int, int]) -> Objects:
    """The box around each object that has vertices and a class."""
    order = point_object_id.argsort(kind="stable")
    ids, starts = np.unique(point_object_id[order], return_index=True)
    points = xyz.take(order, axis=0)
    low, high = np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)
    label = np.array([labels.get(object_id, -1) for object_id in ids.tolist()], np.int64)
    boxed = label >= 0
    return Objects(((low + high) / 2)[boxed], (high - low)[boxed], label[boxed], ids[boxed].astype(np.int64))
