"""Changeable copies of the generated rooms, and datamodules on them."""

import json
import shutil
from dataclasses import fields

import numpy as np
import pytest
import torch

from densecap3d.data.datamodule import ScanDataModule
from densecap3d.formats.mesh import read_mesh, vertex_normals
from densecap3d.formats.scans import read_scan
from densecap3d.structures.classes import CLASS_OF_NYU40
from densecap3d.structures.errors import InputError
from densecap3d.structures.inputs import Features, Inputs

INPUTS = Inputs(512, Features())
SCENE, VAL_SCENE = "scene0000_00", "scene0001_00"


def copy_rooms(rooms, tmp_path):
    return shutil.copytree(rooms, tmp_path / "mes données [1]")


def scan_file(root, ending, scene=SCENE):
    return root / "scannet" / "scans" / scene / (scene + ending)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def export_arrays(root, out, scenes="*"):
    """Write the arrays as the references do, with normals that were never aligned."""
    out.mkdir(parents=True, exist_ok=True)
    for folder in (root / "scannet" / "scans").glob(scenes):
        scan, (xyz, rgb, faces) = (
            read_scan(folder),
            read_mesh(scan_file(root, "_vh_clean_2.ply", folder.name)),
        )
        objects, rest = scan.objects, np.c_[rgb, vertex_normals(xyz, faces)]
        nyu40_ids = [CLASS_OF_NYU40.tolist().index(label) for label in objects.label]
        arrays = {
            "vert": np.c_[xyz, rest],
            "aligned_vert": np.c_[scan.xyz, rest],
            "ins_label": (scan.point_object_id + 1).astype(np.uint32),
            "aligned_bbox": np.c_[objects.center, objects.size, nyu40_ids, objects.object_id],
        }
        for ending, array in arrays.items():
            np.save(out / f"{scan.name}_{ending}.npy", array)
    return out


def opened(
    root,
    cache,
    *,
    inputs=INPUTS,
    splits=("train", "val"),
    described=True,
    undescribed=True,
    seed=0,
    trained=None,
    **options,
):
    options = {"scans": root / "scannet", "annotations": root / "scanrefer", "workers": 0} | options
    data = ScanDataModule(cache=cache, **options)
    data.open(inputs, splits, undescribed=undescribed, described=described, seed=seed, classes=trained)
    return data


def refusal(*args, **options):
    """The message with which `opened` fails."""
    with pytest.raises(InputError) as error:
        opened(*args, **options)
    return str(error.value)


def assert_same_scan(scan, expected, atol=0):
    for name in ("xyz", "rgb", "normals", "point_object_id"):
        np.testing.assert_allclose(getattr(scan, name), getattr(expected, name), rtol=0, atol=atol)
    for name, values in vars(expected.objects).items():
        np.testing.assert_allclose(getattr(scan.objects, name), values, rtol=0, atol=atol)


def assert_same_batches(batches, expected):
    for batch, other in zip(batches, expected, strict=True):
        for field in fields(batch):
            a, b = getattr(batch, field.name), getattr(other, field.name)
            assert torch.equal(a, b) if torch.is_tensor(a) else a == b, field.name
