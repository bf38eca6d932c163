"""The chosen object is seen on both pages, whatever stands around it."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import KDTree
from tests.viz.samples import page_data, patch_centers
from tests.viz.screen import SMALL

from densecap3d import viz
from densecap3d.formats.evidence import ObjectEvidence
from densecap3d.formats.scans import read_scan
from densecap3d.structures.classes import CLASSES
from densecap3d.structures.detections import DescribedObject, Description
from densecap3d.structures.scan import Objects, Scan
from densecap3d.viz.review import write_review
from densecap3d.viz.view import View

REAL_SCANS = (
    "scannet/scans/scene0000_00",
    "scannet/scans/scene0470_00",
    "frames_scan/scene0378_00_aligned_vert.npy",
    "rooms/scene0002_00_aligned_vert.npy",
)
COUNT_PIXELS = Path(__file__).with_name("count_pixels.js").read_text()


def write_description(path, scan):
    boxes = zip(scan.objects.label, scan.objects.center, scan.objects.size, strict=True)
    objects = [
        DescribedObject(CLASSES[label], 1.0, tuple(center), tuple(size), 0.0, "a thing")
        for label, center, size in boxes
    ]
    viz.write_page(path, [Description(scan, objects, np.array([0, 0, 1.0]))])
    return page_data(path)[0]


def write_validation(path, scan):
    boxes = np.c_[scan.objects.center, scan.objects.size].tolist()
    rows = [
        ObjectEvidence(0, scan.name, object_id, "found", "a thing", ["a thing"], {}, box=box, iou=1.0)
        for object_id, box in zip(scan.objects.object_id.tolist(), boxes, strict=True)
    ]
    write_review(path, {"run": rows}, lambda _: scan, CLASSES)
    return page_data(path)["scans"][0]


@pytest.fixture(params=[write_description, write_validation])
def seen_shares(request, visit, tmp_path):
    """For each object, chosen in turn: the pixels that it shows, over those that it would show alone."""

    def seen_shares(scan, cut=None):
        shown = request.param(path := tmp_path / f"{scan.name}.html", scan)
        nearest = KDTree(View.around(scan).place(scan.xyz)).query(patch_centers(shown))[1]
        page = visit(path, SMALL)
        if cut:
            page.fill("#cut", cut)
        objects = {"ids": scan.objects.object_id.tolist(), "owners": scan.point_object_id[nearest].tolist()}
        seen, alone = np.transpose(page.evaluate(COUNT_PIXELS, objects))
        page.close()
        return seen / alone.clip(min=1)

    return seen_shares


def flat(seed):
    """Four rooms of 3 x 3 m under one ceiling, between walls with two faces.

    Each has a cupboard in a corner, a picture high on a wall, and a stool half under a table.
    """
    rng = np.random.default_rng(seed)
    boxes, shells = [], []
    for middle in np.array([[x, y, 0] for x in (-1.55, 1.55) for y in (-1.55, 1.55)]):
        shells.append((np.add(middle, (0, 0, 1.3)), (3, 3, 2.6)))
        mirror = np.append(rng.choice([-1, 1], 2), 1)
        for center, size in (
            ((1.2, 1.1, 0.6), (0.5, 0.7, 1.2)),
            ((-1.46, rng.uniform(-1, 1), 2.1), (0.04, 0.6, 0.4)),
            ((0, -1, 0.72), (1.2, 0.8, 0.06)),
            ((rng.uniform(-0.3, 0.3), -0.65, 0.22), (0.35, 0.35, 0.44)),
        ):
            boxes.append((middle + mirror * center, size))
    counts = [250] * len(boxes) + [1500] * len(shells)
    center, size = (np.array(column) for column in zip(*boxes, *shells, strict=True))
    owner = np.repeat(np.arange(len(counts)), counts)
    areas = size.prod(1, keepdims=True) / size  # of the faces across each axis
    across = np.concatenate(
        [rng.choice(3, n, p=own / own.sum()) for n, own in zip(counts, areas, strict=True)]
    )
    normals = np.eye(3)[across] * rng.choice([-1, 1], (len(owner), 1))
    on_cube = np.where(normals == 0, rng.uniform(-1, 1, normals.shape), normals)
    ids = np.arange(len(boxes))
    objects = Objects(center[ids], size[ids], ids % 4, ids)
    xyz = center[owner] + on_cube * size[owner] / 2
    return Scan(f"flat{seed}", xyz, normals=normals, objects=objects, point_object_id=owner)


@pytest.mark.parametrize(("seed", "cut"), [(0, "1"), (1, "0.2")])
def test_objects_are_seen_behind_inner_walls_under_a_ceiling_and_above_the_cut(seen_shares, seed, cut):
    assert seen_shares(flat(seed), cut).min() > 0.5


def test_the_objects_of_real_scans_are_seen(seen_shares, real_data):
    scans = [read_scan(real_data / path) for path in REAL_SCANS]
    shares = np.concatenate([seen_shares(scan) for scan in scans])
    print(f"{np.sum(shares > 0.5)} of {len(shares)} objects show most of their pixels")
    assert len(shares) > 100 and np.mean(shares > 0.5) >= 0.95
