"""The CUDA back end. Each Triton program writes only its own rows, so none needs atomics."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

EXACT = {"enable_fp_fusion": False}
"""A fused multiply-add rounds once where the CPU rounds twice, which would change the picks."""


@triton.jit
def _load_block(planes: tl.tensor, rows: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Coordinates from a (3, n) array. Rows past its end are NaN, which fails every comparison."""
    x = tl.load(planes + rows, rows < n, float("nan"))
    y = tl.load(planes + n + rows, rows < n, float("nan"))
    z = tl.load(planes + 2 * n + rows, rows < n, float("nan"))
    return x, y, z


@triton.jit
def _load_point(x: tl.tensor, stride: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.load(x), tl.load(x + stride), tl.load(x + 2 * stride)


@triton.jit
def _squared(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return x * x + y * y + z * z


@triton.jit
def sample_kernel(
    picks: tl.tensor,
    planes: tl.tensor,
    nearest: tl.tensor,
    n: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program per scene. Each lane keeps the farthest of its rows, so a pick takes one pass."""
    scene = tl.program_id(0).to(tl.int64)
    picks += scene * count
    planes += scene * 3 * n
    nearest += scene * n
    pick = 0
    for step in range(1, count):
        last_x, last_y, last_z = _load_point(planes + pick, n)
        best = tl.zeros([BLOCK], tl.float32)
        best_row = tl.zeros([BLOCK], tl.int32)
        for start in range(0, n, BLOCK):
            rows = start + tl.arange(0, BLOCK)
            x, y, z = _load_block(planes, rows, n)
            distance = _squared(x - last_x, y - last_y, z - last_z)
            before = tl.load(nearest + rows, rows < n, 0.0)
            after = tl.where(distance < before, distance, before)
            tl.store(nearest + rows, after, distance < before)
            best_row = tl.where(after > best, rows, best_row)
            best = tl.maximum(after, best)
        pick = tl.min(tl.where(best == tl.max(best), best_row, n))
        tl.store(picks + step, pick)
        tl.debug_barrier()  # the next pass must see this one's stores, whichever thread made them


@triton.jit
def ball_kernel(
    balls: tl.tensor,
    planes: tl.tensor,
    centers: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    count: tl.tensor,
    squared_radius: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program per ball. Every slot is written exactly once, by a hit or by the padding."""
    ball = tl.program_id(0).to(tl.int64)
    balls += ball * count
    planes += ball // m * 3 * n
    center_x, center_y, center_z = _load_point(centers + 3 * ball, 1)
    start, found, first = 0, 0, 2**31 - 1
    while (start < n) & (found < count):
        rows = start + tl.arange(0, BLOCK)
        x, y, z = _load_block(planes, rows, n)
        hit = _squared(x - center_x, y - center_y, z - center_z) < squared_radius
        hits = tl.sum(hit.to(tl.int32))
        if hits > 0:
            slots = found + tl.cumsum(hit.to(tl.int32), 0) - 1
            tl.store(balls + slots, rows, hit & (slots < count))
            first = tl.minimum(first, tl.min(tl.where(hit, rows, n)))
        found += hits
        start += BLOCK
    for offset in range(found, count, BLOCK):
        spare = offset + tl.arange(0, BLOCK)
        tl.store(balls + spare, tl.where(found > 0, first, 0), spare < count)


@triton.jit
def holds_kernel(
    holds: tl.tensor,
    planes: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    n: tl.tensor,
    p: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program per box."""
    box = tl.program_id(0).to(tl.int64)
    planes += box // p * 3 * n
    x0, y0, z0 = _load_point(low + 3 * box, 1)
    x1, y1, z1 = _load_point(high + 3 * box, 1)
    start, found = 0, 0
    while (start < n) & (found < count):
        x, y, z = _load_block(planes, start + tl.arange(0, BLOCK), n)
        inside = (x0 <= x) & (x <= x1) & (y0 <= y) & (y <= y1) & (z0 <= z) & (z <= z1)
        found += tl.sum(inside.to(tl.int32))
        start += BLOCK
    tl.store(holds + box, found >= count)


@triton.jit
def survivors_kernel(
    left: tl.tensor, alive: tl.tensor, beats: tl.tensor, p: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One program per scene, whose p <= BLOCK flags stay in registers."""
    scene = tl.program_id(0).to(tl.int64)
    boxes = tl.arange(0, BLOCK)
    flags = tl.load(alive + scene * p + boxes, boxes < p, 0).to(tl.int32)
    for winner in range(p):
        wins = tl.max(tl.where(boxes == winner, flags, 0))
        beaten = tl.load(beats + (scene * p + winner) * p + boxes, boxes < p, 0).to(tl.int32)
        flags = flags * (1 - wins * beaten)
    tl.store(left + scene * p + boxes, flags > 0, boxes < p)


@triton.jit
def _at(values: tl.tensor, columns: tl.tensor, column: tl.tensor) -> tl.tensor:
    """`values[column]` of a vector in registers, or 0 for column -1."""
    return tl.sum(tl.where(columns == column, values, 0))


@triton.jit
def assignment_kernel(
    paired: tl.tensor, cost: tl.tensor, k: tl.tensor, p: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One program per (k, p) matrix: shortest augmenting paths (Jonker and Volgenant, 1987), in float64.

    If there are more rows than columns, spare columns of cost 0 take the rows that are left over.
    """
    matrix = tl.program_id(0).to(tl.int64)
    paired += matrix * k
    cost += matrix * k * p
    columns = tl.arange(0, BLOCK)
    real_rows = tl.abs(tl.load(cost + columns * p, columns < k, float("inf"))) < float("inf")
    usable = columns < tl.maximum(tl.sum(real_rows.to(tl.int32)), p)
    owner = tl.full([BLOCK], -1, tl.int32)  # the row that each column is paired with
    price = tl.zeros([BLOCK], tl.float64)  # each column's dual variable

    for new_row in range(k):
        if tl.abs(tl.load(cost + new_row * p)) < float("inf"):
            # Dijkstra's search, from the new row to the nearest column that has no owner.
            distance = tl.full([BLOCK], float("inf"), tl.float64)
            previous = tl.full([BLOCK], -1, tl.int32)
            unvisited = usable
            nearest = tl.zeros([], tl.float64)
            column = tl.full([], -1, tl.int32)
            row = tl.zeros([], tl.int32) + new_row
            while row >= 0:
                reduced = tl.load(cost + row * p + columns, columns < p, 0.0).to(tl.float64) - price
                through_row = nearest + reduced - _at(reduced, columns, column)
                shorter = unvisited & (through_row < distance)
                distance = tl.where(shorter, through_row, distance)
                previous = tl.where(shorter, column, previous)
                nearest = tl.min(tl.where(unvisited, distance, float("inf")))
                column = tl.min(tl.where(unvisited & (distance == nearest), columns, BLOCK))
                unvisited = unvisited & (columns != column)
                row = _at(owner, columns, column)
            price = tl.where(usable & ~unvisited, price + distance - nearest, price)

            # Each column on the path takes the owner of the one before it.
            while column >= 0:
                before = _at(previous, columns, column)
                heir = tl.where(before >= 0, _at(owner, columns, before), new_row)
                owner = tl.where(columns == column, heir, owner)
                column = before
    tl.store(paired + owner, columns, (owner >= 0) & (columns < p))


def _planes(xyz: Tensor) -> Tensor:
    """(B, N, 3) -> (B, 3, N), so that neighbouring threads read neighbouring addresses."""
    return xyz.mT.contiguous()


def _launch(kernel: Any, programs: int, out: Tensor, *args: Tensor | float, **options: int) -> Tensor:
    with torch.cuda.device_of(out):
        kernel[(programs,)](out, *args, **options, **EXACT)
    return out


def farthest_point_sample(xyz: Tensor, count: int) -> Tensor:
    scenes, n, _ = xyz.shape
    picks = xyz.new_zeros(scenes, count, dtype=torch.int64)
    nearest = xyz.new_zeros(scenes, n).masked_fill_(xyz.isfinite().all(-1), torch.inf)
    block, warps = (1024, 4) if n <= 2048 else (4096, 16)
    return _launch(
        sample_kernel, scenes, picks, _planes(xyz), nearest, n, count, BLOCK=block, num_warps=warps
    )


def ball_query(xyz: Tensor, centers: Tensor, squared_radius: float, count: int) -> Tensor:
    (scenes, m, _), n = centers.shape, xyz.shape[1]
    balls = xyz.new_empty(scenes, m, count, dtype=torch.int64)
    return _launch(
        ball_kernel, scenes * m, balls, _planes(xyz), centers, n, m, count, squared_radius, BLOCK=1024
    )


def holds_points(xyz: Tensor, low: Tensor, high: Tensor, count: int) -> Tensor:
    (scenes, p, _), n = low.shape, xyz.shape[1]
    holds = xyz.new_empty(scenes, p, dtype=torch.bool)
    return _launch(holds_kernel, scenes * p, holds, _planes(xyz), low, high, n, p, count, BLOCK=1024)


def survivors(alive: Tensor, beats: Tensor) -> Tensor:
    scenes, p = alive.shape
    block = max(32, triton.next_power_of_2(p))
    return _launch(
        survivors_kernel, scenes, torch.empty_like(alive), alive, beats, p, BLOCK=block, num_warps=1
    )


def linear_assignment(cost: Tensor) -> Tensor:
    matrices, k, p = cost.shape
    paired = cost.new_full((matrices, k), -1, dtype=torch.int64)
    block = max(32, triton.next_power_of_2(max(k, p)))
    return _launch(assignment_kernel, matrices, paired, cost, k, p, BLOCK=block, num_warps=1)
