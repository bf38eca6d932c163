"""Farthest point sampling and ball query on one scene, beside the libraries that are installed."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from scipy.spatial import cKDTree

from densecap3d import ops

SIZES = {"small": (3_000, 512), "paper": (40_000, 2_048), "large": (400_000, 2_048)}
"""Points and centres."""

RADIUS, NEIGHBORS = 0.2, 64


def cases(size: str, scan_xyz: np.ndarray) -> dict[str, Callable[[], object]]:
    """Jobs named `operation/library` on a resampled (N, 3) cloud. Each builds its own index."""
    points, count = SIZES[size]
    xyz = _resample(scan_xyz, points)
    cloud = torch.from_numpy(xyz)
    centers = cloud[ops.farthest_point_sample(cloud[None], count)[0]]
    jobs: dict[str, Callable[[], object]] = {
        "fps/densecap3d": partial(ops.farthest_point_sample, cloud[None], count),
        "ball_query/densecap3d": partial(ops.ball_query, cloud[None], centers[None], RADIUS, NEIGHBORS),
        "ball_query/scipy": partial(_scipy_balls, xyz, centers.numpy()),
    }
    if find_spec("fpsample"):
        import fpsample

        height = 5 if size == "small" else 7
        jobs["fps/fpsample"] = partial(fpsample.bucket_fps_kdline_sampling, xyz, count, height, start_idx=0)
    if find_spec("torch_cluster"):
        from torch_cluster import fps, radius

        jobs["fps/torch-cluster"] = partial(fps, cloud, ratio=count / points, random_start=False)
        jobs["ball_query/torch-cluster"] = partial(
            radius, cloud, centers, RADIUS, max_num_neighbors=NEIGHBORS
        )
    if torch.cuda.is_available():
        cloud, centers = cloud[None].cuda(), centers[None].cuda()
        jobs["fps/densecap3d-cuda"] = partial(_waited, ops.farthest_point_sample, cloud, count)
        jobs["ball_query/densecap3d-cuda"] = partial(
            _waited, ops.ball_query, cloud, centers, RADIUS, NEIGHBORS
        )
    return dict(sorted(jobs.items()))


def _resample(xyz: np.ndarray, points: int) -> np.ndarray:
    """Shuffled rows. If the scan has too few, its repeats are moved by about 5 mm to keep them distinct."""
    random, repeat = np.random.default_rng(0), points > len(xyz)
    chosen = random.choice(xyz, points, replace=repeat)
    return (chosen + random.normal(0, 0.005 * repeat, chosen.shape)).astype(np.float32)


def _scipy_balls(xyz: np.ndarray, centers: np.ndarray) -> np.ndarray:
    rows = np.empty((len(centers), NEIGHBORS), np.int64)
    for row, ball in zip(
        rows, cKDTree(xyz).query_ball_point(centers, RADIUS, return_sorted=True), strict=True
    ):
        row[:] = ball[0]
        row[: len(ball)] = ball[:NEIGHBORS]
    return rows


def _waited(operation: Callable[..., object], *args: object) -> None:
    operation(*args)
    torch.cuda.synchronize()
