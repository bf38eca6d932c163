"""Generated rooms and captions in the file formats of ScanNet, ScanRefer and Nr3D."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from densecap3d.data.rooms.mesh import SHELL_NAMES, Mesh
from densecap3d.data.rooms.room import NAMES, Item, Room
from densecap3d.formats.mesh import GENERATED
from densecap3d.formats.scannet import GROUPS, INFO, MESH, SEGMENTS

PLY_HEADER = f"""\
ply
format binary_little_endian 1.0
{GENERATED}
element vertex {{}}
property float x
property float y
property float z
property uchar red
property uchar green
property uchar blue
property uchar alpha
element face {{}}
property list uchar int vertex_indices
end_header
"""
LABEL_COLUMNS = (
    "id raw_category category count nyu40id eigen13id nyuClass nyu40class eigen13class ModelNet40 ModelNet10 "
    "ShapeNetCore55 synsetoffset wnsynsetid wnsynsetkey mpcat40 mpcat40index"
)


class Caption(NamedTuple):
    """One sentence about one item."""

    room: Room
    item: Item
    ann_id: int
    text: str


def scan_files(room: Room, mesh: Mesh, yaw: float) -> dict[str, bytes]:
    """The raw files of a scan by name. They hold the room turned by `yaw`, with the origin at a corner."""
    alignment = np.eye(4)
    alignment[:2, :2] = [[np.cos(yaw), np.sin(yaw)], [-np.sin(yaw), np.cos(yaw)]]
    rotation = alignment[:3, :3]
    turned = mesh.xyz @ rotation
    origin = turned.min(axis=0)
    alignment[:3, 3] = rotation @ origin

    vertices = np.empty(len(turned), [("xyz", "<f4", 3), ("rgb", "u1", 3), ("alpha", "u1")])
    vertices["xyz"], vertices["rgb"], vertices["alpha"] = turned - origin, mesh.rgb, 255
    faces = np.empty(len(mesh.faces), [("count", "u1"), ("corners", "<i4", 3)])
    faces["count"], faces["corners"] = 3, mesh.faces
    header = PLY_HEADER.format(len(vertices), len(faces)).encode()

    # As in ScanNet, a segment goes by the index of one of its vertices.
    segment_ids = np.searchsorted(mesh.segment, np.arange(len(mesh.owner)))
    labels = [(item.object_id, item.name) for item in room.items]
    labels += enumerate(SHELL_NAMES, max(labels)[0] + 1)
    groups = [
        {
            "id": object_id,
            "objectId": object_id,
            "segments": segment_ids[mesh.owner == row].tolist(),
            "label": name,
        }
        for row, (object_id, name) in enumerate(labels)
    ]
    scan = room.scene_id
    segs_name = scan + SEGMENTS
    segs = {"params": {}, "sceneId": scan, "segIndices": segment_ids[mesh.segment].tolist()}
    aggregation = {
        "sceneId": f"scannet.{scan}",
        "appId": "densecap3d synth",
        "segGroups": groups,
        "segmentsFile": f"scannet.{segs_name}",
    }
    matrix = " ".join(f"{value:.8f}" for value in alignment.flat)
    return {
        scan + MESH: header + vertices.tobytes() + faces.tobytes(),
        segs_name: json.dumps(segs, separators=(",", ":")).encode(),
        scan + GROUPS: json.dumps(aggregation).encode(),
        scan + INFO: f"axisAlignment = {matrix}\nsceneType = Generated\n".encode(),
    }


def label_map(rooms: Iterable[Room]) -> Iterator[str]:
    """The lines of `scannetv2-labels.combined.tsv` for the labels that the rooms use."""
    used = {name for room in rooms for name in room.named}
    ids = {"wall": 1, "floor": 2} | {name: nyu40id for name, nyu40id in NAMES.items() if name in used}
    columns = LABEL_COLUMNS.split()
    yield "\t".join(columns) + "\n"
    for number, (name, nyu40id) in enumerate(ids.items(), 1):
        row = {"id": number, "raw_category": name, "category": name, "nyu40id": nyu40id, "nyu40class": name}
        yield "\t".join(str(row.get(column, "")) for column in columns) + "\n"


def scanrefer(captions: Iterable[Caption]) -> Iterator[str]:
    """The text of a ScanRefer file, in pieces."""
    yield "["
    for number, (room, item, ann_id, text) in enumerate(captions):
        record = {
            "scene_id": room.scene_id,
            "object_id": str(item.object_id),
            "object_name": item.name.replace(" ", "_"),
            "ann_id": str(ann_id),
            "description": text.replace(" .", "."),
            "token": text.split(),
        }
        yield (",\n" if number else "\n") + json.dumps(record)
    yield "\n]\n"


def nr3d(captions: Iterable[Caption]) -> Iterator[str]:
    """The lines of `nr3d.csv`, whose tokens have no punctuation. No field needs escaping."""
    yield "assignmentid,stimulus_id,utterance,correct_guess,scan_id,instance_type,target_id,tokens,dataset\n"
    for number, (room, item, _, text) in enumerate(captions):
        namesakes = room.named[item.name]
        ids = [item.object_id] + [other.object_id for other in namesakes if other is not item]
        stimulus = "-".join([room.scene_id, item.name.replace(" ", "_"), *map(str, [len(ids), *ids])])
        utterance = " ".join(f"{sentence.strip().capitalize()}." for sentence in text.split(" .")[:-1])
        tokens = text.replace(" .", "").split()
        yield f'{number},{stimulus},{utterance},True,{room.scene_id},{item.name},{ids[0]},"{tokens}",nr3d\n'
