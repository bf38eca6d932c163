"""The CPU back end: serial numba kernels, run scene by scene."""

from collections.abc import Callable

import torch
from torch import Tensor

from densecap3d.ops import numba_kernels as kernels
from densecap3d.ops.jit import starmap


def _per_scene(kernel: Callable[..., None], out: Tensor, inputs: list[Tensor], *settings: float) -> Tensor:
    """Fill `out` by `kernel(out[b], *inputs[b], *settings)`, on as many threads as torch uses."""
    calls = [(*arrays, *settings) for arrays in zip(*(t.numpy() for t in (out, *inputs)), strict=True)]
    starmap(kernel, calls)
    return out


def farthest_point_sample(xyz: Tensor, count: int) -> Tensor:
    picks = xyz.new_zeros(len(xyz), count, dtype=torch.int64)
    return _per_scene(kernels.farthest_point_sample, picks, [xyz])


def ball_query(xyz: Tensor, centers: Tensor, squared_radius: float, count: int) -> Tensor:
    rows = xyz.new_empty(*centers.shape[:2], count, dtype=torch.int64)
    return _per_scene(kernels.ball_query, rows, [xyz, centers], squared_radius)


def holds_points(xyz: Tensor, low: Tensor, high: Tensor, count: int) -> Tensor:
    holds = xyz.new_empty(low.shape[:2], dtype=torch.bool)
    return _per_scene(kernels.holds_points, holds, [xyz, low, high], count)


def survivors(alive: Tensor, beats: Tensor) -> Tensor:
    return _per_scene(kernels.survivors, alive.clone(), [beats])
