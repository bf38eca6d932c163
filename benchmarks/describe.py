"""The figures of docs/describe.md: how well `describe` finds poses and objects in labelled real scans.

python -m benchmarks.describe objects --ckpt votenet_xyz.pth SCAN...

Each SCAN is a ScanNet folder or an `_aligned_vert.npy`, with its labels. Times are CPU seconds.
"""

import argparse
import resource
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from densecap3d import InputError, load, read_scan
from densecap3d.geometry.frame import Frame
from densecap3d.geometry.pose import UNITS
from densecap3d.inference.model import Model
from densecap3d.ops import box_iou
from densecap3d.structures.detections import Description
from densecap3d.structures.scan import Objects, Scan

RIGHT_DEGREES = 10
"""A pose is right if it has the true unit, and its up is this near to the normal of the labelled floor."""


def objects(model: Model, scans: Sequence[Scan], rng: np.random.Generator, count: int) -> None:
    """Precision, recall and F1 at IoU 0.25, over `count` samplings of each aligned scan."""
    totals = Counter[str]()
    for scan in scans * count:
        seed = int(rng.integers(2**31))
        prepared = model.prepare(scan, seed=seed)
        scored = model.description(prepared, *model.describe_points(prepared.points))
        for name, found in (("describe", model.describe(scan, seed=seed)), ("scoring's rules", scored)):
            totals[name] += len(found)
            totals[f"{name}, any class"] += _hits(found, scan.objects)
            totals[f"{name}, right class"] += _hits(found, scan.objects, model.classes)
    true = count * sum(len(scan.objects) for scan in scans)
    for name, hits in totals.items():
        if shown := totals.get(name.partition(",")[0]) if "," in name else None:
            print(f"{name}: P {hits / shown:.3f}, R {hits / true:.3f}, F1 {2 * hits / (shown + true):.3f}")


def rooms(model: Model, scans: Sequence[Scan], rng: np.random.Generator, count: int) -> None:
    """True objects found, `count` times: in each scan as aligned, bare, and in a random pose and unit."""
    totals = Counter[str]()
    for scan in scans * count:
        seed = int(rng.integers(2**31))
        totals["aligned"] += _hits(model.describe(scan, seed=seed), scan.objects)
        level = model.describe(_bare(scan), seed=seed)
        totals["level"] += _hits(level, scan.objects)
        outcome, found, back = _posed(model, _bare(scan), _floor_normal(scan), rng)
        totals[outcome] += 1
        totals["turned"] += _hits(found, scan.objects, back=back) if outcome == "right" else 0
        boxes = Objects(*_boxes(level), np.empty(0), np.empty(0))
        totals["boxes when level"] += len(level)
        totals["again when turned"] += _hits(found, boxes, back=back) if outcome == "right" else 0
        totals["again with another seed"] += _hits(model.describe(_bare(scan), seed=seed + 1), boxes)
    print(dict(totals))


def crops(model: Model, scans: Sequence[Scan], rng: np.random.Generator, count: int) -> None:
    """The outcomes for `count` squares of 3 m around random points, each in a random pose and unit."""
    outcomes = Counter[str]()
    while outcomes.total() < count:
        scan = scans[rng.integers(len(scans))]
        rows = (np.abs(scan.xyz - rng.choice(scan.xyz))[:, :2] < 1.5).all(1)
        if rows.sum() >= 2000:
            crop = Scan(scan.name, scan.xyz[rows], scan.rgb[rows])
            outcomes[_posed(model, crop, _floor_normal(scan), rng)[0]] += 1
    print(dict(outcomes))


def scales(model: Model, scans: Sequence[Scan], rng: np.random.Generator, count: int) -> None:
    """The error of `scale="auto"`, for each scan at `count` random scales."""
    errors = []
    for scan in scans * count:
        true = 10 ** rng.uniform(-2, 2)
        estimate = model.prepare(replace(_bare(scan), xyz=scan.xyz / true), scale="auto").frame.scale
        errors.append(estimate / true - 1)
    print(f"median error {np.median(np.abs(errors)):.0%}, from {min(errors):+.0%} to {max(errors):+.0%}")


def floor(model: Model, scans: Sequence[Scan], rng: np.random.Generator, count: int) -> None:
    """True objects and time for the scans one by one, and for `count` copies of them as one floor."""
    laid = list(_laid_out([scans[index] for index in rng.permutation(len(scans))] * count))
    whole = _joined(laid)
    model.describe(_bare(laid[0]))  # compiles and loads what is needed
    for name, jobs in (("one by one", laid[: len(scans)]), ("floor", [whole])):
        start = time.process_time()
        found = [model.describe(_bare(scan)) for scan in jobs]
        seconds = time.process_time() - start
        hits = sum(_hits(one, scan.objects) for one, scan in zip(found, jobs, strict=True))
        print(f"{name}: {hits} true objects among {sum(map(len, found))} boxes, {seconds:.1f} s")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{len(whole.xyz):,} points, peak {peak:.2f} GiB")


def storeys(model: Model, scans: Sequence[Scan], rng: np.random.Generator, count: int) -> None:
    """True objects in `count` houses of 2 or 3 storeys of up to 4 rooms, and in each storey alone."""
    totals = Counter[str]()
    for _ in range(count):
        rooms, height, stacked, apart = rng.choice([1, 2, 4]), 0.0, [], 0
        for rows in rng.permutation(len(scans))[: 3 * rooms].reshape(3, -1)[: rng.integers(2, 4)]:
            storey = _joined(list(_laid_out([scans[row] for row in rows])))
            apart += _hits(model.describe(_bare(storey), up="z", scale=1), storey.objects)
            stacked.append(_shifted(storey, np.array([0, 0, height])))
            height += max(storey.xyz[:, 2].max(), 2.3) + rng.uniform(0.15, 0.5)
        house = _joined(stacked)
        totals["one by one"] += apart
        totals["stated"] += _hits(stated := model.describe(_bare(house), up="z", scale=1), house.objects)
        try:
            found = model.describe(_bare(house))
            totals["right" if found.scale == 1 and found.up @ stated.up > 0.98 else "silently wrong"] += 1
        except InputError:
            totals["asked"] += 1
    print(dict(totals))


def _joined(scans: Sequence[Scan]) -> Scan:
    truth = Objects(*map(np.concatenate, zip(*(vars(one.objects).values() for one in scans), strict=True)))
    xyz, rgb = np.vstack([one.xyz for one in scans]), np.vstack([one.rgb for one in scans])
    return Scan("joined", xyz, rgb, objects=truth)


def _shifted(scan: Scan, shift: np.ndarray) -> Scan:
    return replace(
        scan, xyz=scan.xyz + shift, objects=replace(scan.objects, center=scan.objects.center + shift)
    )


def _bare(scan: Scan) -> Scan:
    return Scan(scan.name, scan.xyz, scan.rgb)


def _posed(
    model: Model, scan: Scan, up: np.ndarray, rng: np.random.Generator
) -> tuple[str, Description, np.ndarray]:
    """In a random pose and unit: the outcome, the objects, and the matrix that undoes both."""
    turn, unit = Rotation.random(None, rng).as_matrix(), rng.choice(list(UNITS))
    moved, outcomes = replace(scan, xyz=scan.xyz @ turn.T / unit), ("right", "silently wrong")
    try:
        found = model.describe(moved)
    except InputError:
        found = model.describe(moved, up=Frame.along(turn @ up).up, scale=unit)
        outcomes = ("asked, then right", "asked, then wrong")
    right = found.scale == unit and found.up @ turn @ up > np.cos(np.radians(RIGHT_DEGREES))
    return outcomes[not right], found, turn * unit


def _floor_normal(scan: Scan) -> np.ndarray:
    """That of the largest low, level instance without a box. An aligned scan can be 15 degrees off."""
    for object_id, _ in Counter(scan.point_object_id.tolist()).most_common():
        xyz = scan.xyz[scan.point_object_id == object_id]
        if object_id in (-1, *scan.objects.object_id) or xyz[:, 2].mean() > np.median(scan.xyz[:, 2]):
            continue
        if abs((normal := np.linalg.eigh(np.cov(xyz.T))[1][:, 0])[2]) > 0.9:
            return normal * np.sign(normal[2])
    return np.array([0, 0, 1.0])


def _laid_out(scans: Sequence[Scan]) -> Iterator[Scan]:
    """The scans in rows, 0.2 m apart, with their floors at one height."""
    x = y = depth = 0.0
    for scan in scans:
        low, high = np.quantile(scan.xyz, [0.005, 0.995], axis=0)
        if x > 4.5 * len(scans) ** 0.5:
            x, y, depth = 0.0, y + depth + 0.2, 0.0
        yield _shifted(scan, np.array([x, y, 0]) - low)
        x, depth = x + high[0] - low[0] + 0.2, max(depth, high[1] - low[1])


def _boxes(found: Description, back: np.ndarray = np.eye(3)) -> tuple[np.ndarray, np.ndarray]:
    """The centres and sizes of the axis-aligned boxes around the objects, once `back` has moved them."""
    corners = np.reshape([one.corners for one in found], (-1, 8, 3)) @ back
    return corners.mean(1), np.ptp(corners, axis=1)


def _hits(
    found: Description, truth: Objects, classes: Sequence[str] = (), back: np.ndarray = np.eye(3)
) -> int:
    """How many boxes, best first, each take a true one at IoU 0.25; with `classes`, one of their own."""
    center, size = _boxes(found, back)
    iou = box_iou(*map(torch.tensor, (center[:, None], size[:, None], truth.center, truth.size))).numpy()
    for one, row in zip(found, iou, strict=True):
        if classes:
            row *= truth.label == classes.index(one.label)
    hits = 0
    for row in iou:
        if row.max(initial=0) > 0.25:
            hits += 1
            iou[:, row.argmax()] = 0
    return hits


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (objects, rooms, crops, scales, floor, storeys)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("scans", type=Path, nargs="+")
    parser.add_argument("--ckpt", type=Path, required=True)
    parser.add_argument("--count", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    read = [read_scan(path) for path in options.scans]
    jobs[options.job](load(options.ckpt), read, np.random.default_rng(options.seed), options.count)
