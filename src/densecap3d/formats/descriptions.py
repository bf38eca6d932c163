"""What `describe` found, as JSON for programs, CSV for spreadsheets and GLB for 3D editors."""

import csv
import io
import json
import struct
from collections.abc import Mapping
from dataclasses import asdict
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from densecap3d.formats.atomic import atomic_path
from densecap3d.formats.checksums import BLANK, with_checksum
from densecap3d.formats.labels import FORMAT_VERSION
from densecap3d.formats.tables import csv_cell
from densecap3d.geometry.frame import CORNERS
from densecap3d.structures.detections import DescribedObject, Description
from densecap3d.structures.errors import printable

Described = Mapping[Path, Description]
"""Each scan's file and description. No two of the scans have one name."""

COLUMNS = "scan,label,score,sentence,center_x,center_y,center_z,size_x,size_y,size_z,yaw,up_x,up_y,up_z"
Y_UP_ENDINGS = (".glb", ".gltf", ".obj")
"""Blender turns these files from y up to z up as it imports them, and leaves all others as they are."""


def write_descriptions(path: Path, described: Described) -> None:
    """Write the objects of all scans, in the format that the path's ending names."""
    content = {".json": _json, ".csv": _csv, ".glb": _glb}[path.suffix.lower() or path.name.lower()](
        described
    )
    with atomic_path(path) as scratch:
        scratch.write_bytes(with_checksum(content))


def object_entry(found: DescribedObject) -> dict[str, Any]:
    """An object as a label file holds it. An empty `caption` stays, as the place to write one."""
    entry = asdict(found)
    if not found.corners:
        del entry["corners"]
    return {key: value for key, value in entry.items() if value is not None or key == "caption"}


def _json(described: Described) -> bytes:
    content = {
        one.scan.name: {
            "format_version": FORMAT_VERSION,
            "file": str(file),
            "frame": one.frame,
            "assumed": one.assumed,
            "notes": list(one.notes),
            "hidden": one.hidden,
            "up": one.up.tolist(),
            "axes": np.asarray(one.axes).tolist(),
            "scale": one.scale,
            "objects": [object_entry(found) for found in one],
            "checksum": BLANK,
        }
        for file, one in described.items()
    }
    text = json.dumps(content, indent=2, allow_nan=False, ensure_ascii=False)  # people correct its captions
    # The backslash spells a file name's stray byte as JSON does.
    return (text + "\n").encode(errors="backslashreplace")


def _csv(described: Described) -> bytes:
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow([*COLUMNS.split(","), "checksum"])
    for one in described.values():
        for found in one:
            scan, label, sentence = map(csv_cell, (one.scan.name, found.label, found.sentence or ""))
            numbers = (*found.center, *found.size, found.yaw, *one.up.tolist())
            rounded = [round(number, 6) for number in numbers]
            writer.writerow([scan, label, round(found.score, 4), sentence, *rounded, BLANK])
    return table.getvalue().encode("utf-8-sig")  # without the mark, Excel assumes a legacy encoding


def _glb(described: Described) -> bytes:
    """A node for each scan, and under it the edges of one unit cube, placed once for each object."""
    edges = np.array([pair for pair in combinations(CORNERS, 2) if (pair[0] != pair[1]).sum() == 1], "<f4")
    nodes: list[dict[str, Any]] = []
    roots = []
    for file, one in described.items():
        root: dict[str, Any] = {"name": printable(one.scan.name)}
        if file.suffix.lower() not in Y_UP_ENDINGS:
            root["rotation"] = [-(0.5**0.5), 0, 0, 0.5**0.5]  # undoes Blender's turn
        if one:
            root["children"] = list(range(len(nodes), len(nodes) + len(one)))
        nodes += [*map(_box_node, one), root]
        roots.append(len(nodes) - 1)
    positions = {"componentType": 5126, "type": "VEC3", "count": 24, "min": [-0.5] * 3, "max": [0.5] * 3}
    tree = {
        "asset": {"version": "2.0", "generator": "densecap3d describe"},
        "scene": 0,
        "scenes": [{"nodes": roots, "extras": {"format_version": FORMAT_VERSION, "checksum": BLANK}}],
        "nodes": nodes,
        "meshes": [{"name": "box", "primitives": [{"attributes": {"POSITION": 0}, "mode": 1}]}],
        "accessors": [{"bufferView": 0} | positions],
        "bufferViews": [{"buffer": 0, "byteLength": edges.nbytes}],
        "buffers": [{"byteLength": edges.nbytes}],
    }
    text = json.dumps(tree, allow_nan=False).encode()
    chunks = {b"JSON": text + b" " * (-len(text) % 4), b"BIN\0": edges.tobytes()}
    body = b"".join(struct.pack("<I4s", len(data), kind) + data for kind, data in chunks.items())
    return struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body


def _box_node(found: DescribedObject) -> dict[str, Any]:
    corners = np.array(found.corners)
    columns = np.column_stack([[*(corners[[4, 2, 1]] - corners[0]), found.center], [0, 0, 0, 1]])
    return {
        "name": f"{found.label}: {found.sentence}" if found.sentence else found.label,
        "mesh": 0,
        "matrix": columns.ravel().tolist(),
        "extras": {"label": found.label, "score": found.score, "sentence": found.sentence or ""},
    }
