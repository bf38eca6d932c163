"""Plain folders of scans with JSON labels."""

import json

import numpy as np
import trimesh

from densecap3d.formats.annotations import read_annotations, references
from densecap3d.formats.scans import read_scan
from densecap3d.structures.classes import CLASSES

GROUPS = {
    "seat": ("chair", "sofa", "bed", "toilet"),
    "surface": ("table", "desk", "counter"),
    "storage": ("cabinet", "bookshelf", "refrigerator"),
    "opening": ("door", "window", "curtain", "shower curtain"),
}
"""Labels of our own for ScanRefer's classes. All the rest is "clutter"."""


def write_folder(out, scans, annotations, val):
    """Save labelled scans as bare PLY clouds with five labels. The last `val` of them are for validation."""
    out.mkdir(parents=True, exist_ok=True)
    captions = references(read_annotations(annotations))
    label_of = {name: label for label, names in GROUPS.items() for name in names}
    for scan in scans:
        trimesh.PointCloud(scan.xyz, scan.rgb).export(out / f"{scan.name}.ply")
        objects = [
            {
                "label": label_of.get(CLASSES[label], "clutter"),
                "center": center.tolist(),
                "size": size.tolist(),
                "captions": [" ".join(tokens) for tokens in captions.get((scan.name, object_id), [])],
            }
            for center, size, label, object_id in zip(*vars(scan.objects).values(), strict=True)
        ]
        (out / f"{scan.name}.json").write_text(json.dumps({"objects": objects}))
    for split, members in zip(("train", "val"), np.split([s.name for s in scans], [-val]), strict=True):
        (out / f"{split}.txt").write_text("\n".join(members))
    return out


def write_real_folder(real_data, out):
    """The ten real rooms with their human captions: eight for training and two for validation."""
    scans = [read_scan(path) for path in sorted(real_data.glob("rooms/*_aligned_vert.npy"))]
    return write_folder(out, scans, real_data / "captions/corpus_train.json", val=2)


def write_generated_folder(rooms, out, count=3):
    """The first generated rooms, the last of them for validation."""
    scans = [read_scan(path) for path in sorted(rooms.glob("scannet/scans/*"))[:count]]
    return write_folder(out, scans, rooms / "scanrefer", val=1)
